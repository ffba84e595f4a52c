"""The deltas that a server streams, on a sampler and a tokenizer with no model."""

import tracemalloc

import pytest
import torch

from tests.executor.models import spell
from tests.executor.test_vocabulary import LLAMA, decoders, make_tokenizer
from tests.support import add, make_sampler, step, toy_model
from trt_sampler import FinishReason, Request, SamplingParams
from trt_sampler.text import Detokenizer, Vocabulary

TOKENS = ["a", "b", "ab", "▁", "<0xC3>", "<0xA9>", "E", "ND"]
VOCAB = 1 + len(TOKENS)
MODEL = toy_model(VOCAB, scale=0.5)


@pytest.fixture(scope="module")
def vocabulary():
    return Vocabulary(make_tokenizer(TOKENS, decoders.Sequence(LLAMA)), VOCAB)


def ids(*tokens):
    return [1 + TOKENS.index(token) for token in tokens]


def offer(sampler, request, *tokens):
    """One step, in which a greedy request gets these tokens: all but the last as drafts."""
    request.draft_ids = ids(*tokens[:-1])
    step(sampler, [request], torch.eye(VOCAB)[ids(*tokens)])


def shown(detokenizer):
    return [(delta.text, delta.token_ids, delta.finish_reason) for delta in detokenizer.deltas()]


def test_deltas_hold_back_text_but_not_tokens_and_end_once(vocabulary):
    sampler = make_sampler(VOCAB, max_draft_len=3)
    request = add(sampler, logprobs=1)
    detokenizer = Detokenizer(request, vocabulary, stop="END")
    assert shown(detokenizer) == []
    for tokens, text in ((["a", "<0xC3>"], "a"), (["<0xA9>", "E"], "é"), (["b"], "Eb"), (["E"], "")):
        offer(sampler, request, *tokens)
        assert shown(detokenizer) == [(text, ids(*tokens), None)]
    offer(sampler, request, "ND", "a", "b")
    assert detokenizer.update() == [0]
    (last,) = detokenizer.deltas()
    assert (last.text, last.token_ids, last.finish_reason) == ("", ids("ND"), FinishReason.STOP_WORDS)
    assert (len(last.top_logprobs), [last.cumulative_logprob]) == (1, pytest.approx(last.logprobs))
    sampler.stop(request, 0)
    assert (shown(detokenizer), detokenizer.update(), detokenizer.texts()) == ([], [], ["aéEb"])


def test_cancel_releases_the_text_that_was_held_back(vocabulary):
    sampler = make_sampler(VOCAB)
    request = add(sampler)
    detokenizer = Detokenizer(request, vocabulary, stop=["END"])
    offer(sampler, request, "E")
    assert shown(detokenizer) == [("", ids("E"), None)]
    sampler.cancel(request)
    assert shown(detokenizer) == [("E", [], FinishReason.CANCELLED)]


def test_only_the_token_that_ends_a_sample_is_left_out_as_its_end_id(vocabulary):
    sampler = make_sampler(VOCAB)
    request = add(sampler)
    detokenizer = Detokenizer(request, vocabulary)
    offer(sampler, request, "b")
    sampler.update_params(request, SamplingParams(end_id=ids("b")))
    offer(sampler, request, "b")
    assert shown(detokenizer) == [("b", ids("b", "b"), FinishReason.END_ID)]


@pytest.mark.parametrize("every", [1, 3])
def test_the_deltas_of_each_sample_add_up_to_its_text_up_to_the_stop(device, vocabulary, every):
    sampler = make_sampler(VOCAB, device)
    settings = {"temperature": 1.0, "n": 6, "seed": 0, "max_tokens": 12, "logprobs": 0}
    request, free = (add(sampler, allowed_token_ids=ids("a", "b", "ab", "▁"), **settings) for _ in range(2))
    detokenizer, deltas = Detokenizer(request, vocabulary, stop=["b a", "aab"]), []
    for number in range(1, 13):
        step(sampler, [request, free], MODEL(request.row_prefixes() + free.row_prefixes()))
        if number % every == 0:
            deltas += detokenizer.deltas()
            for index in detokenizer.update():
                sampler.stop(request, index)
    for index, (whole, completion) in enumerate(zip(free.outputs, detokenizer.completions(), strict=True)):
        own, text = [delta for delta in deltas if delta.index == index], spell(vocabulary, whole.token_ids).decode()
        end = min((text.find(stop) for stop in ("b a", "aab") if stop in text), default=None)
        assert "".join(delta.text for delta in own) == completion.text == text[:end]
        assert [value for delta in own for value in delta.logprobs] == completion.logprobs
        reason = FinishReason.LENGTH if end is None else FinishReason.STOP_WORDS
        assert [delta.finish_reason for delta in own] == [None] * (len(own) - 1) + [reason]
    assert len({len(completion.token_ids) for completion in detokenizer.completions()}) > 2


@pytest.mark.parametrize("ranking", [{"use_beam_search": True}, {"temperature": 1.0}], ids=["beams", "best_of"])
def test_a_ranked_request_gives_its_deltas_at_the_end_best_first(vocabulary, ranking):
    sampler = make_sampler(VOCAB, max_beam_width=4)
    request = add(sampler, n=2, best_of=4, max_tokens=3, allowed_token_ids=ids("a", "b", "E"), **ranking)
    detokenizer = Detokenizer(request, vocabulary)
    while not request.finished:
        assert (detokenizer.deltas(), detokenizer.texts()) == ([], [])
        assert detokenizer.completions()[0].token_ids == request.outputs[0].token_ids
        step(sampler, [request], MODEL(request.row_prefixes()))
    texts = [spell(vocabulary, output.token_ids).decode() for output in request.outputs]
    assert [(delta.index, delta.text) for delta in detokenizer.deltas()] == list(enumerate(texts))
    assert detokenizer.deltas() == []
    with pytest.raises(ValueError, match="stop strings cannot be used with beams or best_of"):
        Detokenizer(request, vocabulary, stop="a")


@pytest.mark.parametrize(("stop", "message"), [("", "empty string"), ([1], r"stop\[0\] must be a string"), (3, "list")])
def test_a_wrong_stop_is_named(vocabulary, stop, message):
    with pytest.raises(ValueError, match=message):
        Detokenizer(Request([0]), vocabulary, stop=stop)


def test_a_vocabulary_that_is_smaller_than_the_samplers_is_named(vocabulary):
    with pytest.raises(ValueError, match="holds id 50, outside the vocabulary of 9 tokens"):
        Detokenizer(Request([0], output_ids=[50]), vocabulary).deltas()


@pytest.mark.parametrize(
    ("tags", "named"), [(["[THINK]", "[/THINK]"], False), (["<|muse|>", "<|speak|>"], True)], ids=["known", "its own"]
)
def test_thinking_tags_that_are_special_tokens_stay_in_the_text(tags, named):
    tokenizer = make_tokenizer(["a"], decoders.Fuse())
    tokenizer.add_tokens(tags, special_tokens=True)
    budget = {"thinking_token_budget": 9, "thinking_start_ids": [2], "thinking_end_ids": [3]} if named else {}
    request = Request([1], SamplingParams(**budget), output_ids=[2, 1, 3, 0, 1])
    assert Detokenizer(request, Vocabulary(tokenizer, 4)).texts() == ["a".join(tags) + "a"]


def test_a_delta_costs_no_copy_of_the_text_before_it():
    sampler, piece = make_sampler(2), "a" * 10_000
    request = Request([1], output_ids=[1] * 100)
    sampler.add_request(request)
    detokenizer = Detokenizer(request, Vocabulary(make_tokenizer([piece], decoders.Fuse()), 2))
    detokenizer.deltas()
    step(sampler, [request], [[0, 1]])
    tracemalloc.start()
    try:
        (delta,), (_, peak) = detokenizer.deltas(), tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert (delta.text, peak < 10 * len(piece)) == (piece, True)
