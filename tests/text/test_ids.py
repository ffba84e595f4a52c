"""Settings that come from the tokenizer: DRY's breakers and the thinking tags."""

import pytest

from tests.executor import models
from tests.executor.models import spell
from tests.executor.test_vocabulary import LLAMA, decoders, make_tokenizer, tokenizers, transformers
from trt_sampler.text import Vocabulary, breaker_ids, thinking_tags

PIECES = ["a", "b", "c", ":", "a:", ":b:", "ab", "ca", "s"]


def vocabulary_of(tokenizer):
    return Vocabulary(tokenizer, len(tokenizer))


def spelled(vocabulary, strings):
    names = vocabulary.tokenizer.convert_ids_to_tokens
    return {
        names(word) if isinstance(word, int) else " ".join(names(word)) for word in breaker_ids(vocabulary, strings)
    }


@pytest.mark.parametrize(
    ("strings", "words"),
    [
        ([], set()),
        (":", {":", "a:", ":b:"}),
        ("ab", {"ab", "a b", "ca b"}),
        ("abc", {"a b c", "ca b c", "ab c"}),
        (["ab", "abc"], {"ab", "a b", "ca b", "a b c", "ca b c", "ab c"}),
        (["c:", ":"], {":", "a:", ":b:"}),
        ("az", set()),
        ("s", {"s"}),
        ("</s>", {"</s>"}),
        ("</s>a", {"</s> a"}),
    ],
    ids=lambda value: str(sorted(value) if isinstance(value, set) else value),
)
def test_the_tokens_that_hold_a_string_and_the_sequences_that_spell_it(strings, words):
    assert spelled(vocabulary_of(make_tokenizer(PIECES, decoders.Fuse())), strings) == words


def test_the_rest_of_a_string_gets_no_leading_space_and_may_begin_within_a_character():
    tokenizer = make_tokenizer(["<0x3A>", "<0xC3>", "<0xA9>", "▁", "Q", "▁Q", ":", "▁:"], decoders.Sequence(LLAMA))
    tokenizer.backend_tokenizer.normalizer = tokenizers.normalizers.Prepend("▁")
    assert spelled(vocabulary_of(tokenizer), ["Q:", "é"]) == {"Q :", "▁Q :", "<0xC3> <0xA9>"}


@pytest.mark.model
@pytest.mark.parametrize("string", ["\n", "User:", "\n\nQ:", "🙂"], ids=repr)
def test_a_real_tokenizers_breakers_spell_the_string_and_are_found_in_a_text(string):
    vocabulary = models.vocabulary()
    words = [[word] if isinstance(word, int) else list(word) for word in breaker_ids(vocabulary, string)]
    assert all(string.encode() in spell(vocabulary, word) for word in words)
    holders = [[id_] for id_, piece in enumerate(vocabulary.pieces) if string.encode() in piece]
    assert [word for word in words if len(word) == 1] == holders
    for text in (f"It ended.{string}", f"It ended {string}"):
        ids = vocabulary.encode(text)
        assert any(ids[-len(word) :] == word for word in words)


@pytest.mark.parametrize(("strings", "message"), [([""], "cannot hold an empty string"), ([3], "must be a string")])
def test_a_bad_breaker_is_named(strings, message):
    with pytest.raises(ValueError, match=f"dry_breaker.*{message}"):
        breaker_ids(vocabulary_of(make_tokenizer(PIECES, decoders.Fuse())), strings)


@pytest.mark.model
@pytest.mark.parametrize(
    ("strings", "message", "most_calls"),
    [
        pytest.param("e" * 100_000, "at most 1024 bytes", 0, id="too many bytes"),
        pytest.param("e7;" * 300, "at most 64 tokens", 1, id="too many tokens"),
        pytest.param(
            [f"e{number:09}" for number in range(1000)], "more than 65536 token sequences", 100, id="too many"
        ),
    ],
)
def test_breakers_past_a_limit_are_refused_before_the_work_is_done(mocker, strings, message, most_calls):
    encode = mocker.spy(models.tokenizer(), "encode")
    with pytest.raises(ValueError, match=message) as refusal:
        breaker_ids(models.vocabulary(), strings)
    assert (encode.call_count <= most_calls, len(str(refusal.value)) < 200) == (True, True)


@pytest.mark.parametrize("special", [False, True])
@pytest.mark.parametrize("tags", [["<think>", "</think>"], ["[THINK]", "[/THINK]"]], ids=str)
def test_tags_are_found_among_the_added_tokens(tags, special):
    tokenizer = make_tokenizer(["a"], decoders.Fuse())
    tokenizer.add_tokens(tags, special_tokens=special)
    assert thinking_tags(vocabulary_of(tokenizer)) == {"thinking_start_ids": [2], "thinking_end_ids": [3]}


@pytest.mark.parametrize("unknown", [None, "<unk>"])
@pytest.mark.parametrize("tokens", [[], ["<think>"], ["<think>", "[/THINK]"]], ids=str)
def test_a_tokenizer_without_a_pair_of_tags_says_so(tokens, unknown):
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({t: i for i, t in enumerate(["a", "<unk>", *tokens])}, []))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, unk_token=unknown)
    with pytest.raises(ValueError, match=r"has no tokens such as <think>.*give thinking_start_ids"):
        thinking_tags(vocabulary_of(tokenizer))
