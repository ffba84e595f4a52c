"""Text, stop strings and bad strings, across token boundaries."""

import itertools

import numpy as np
import pytest

from tests.executor import models
from tests.executor.models import PROMPTS, Script, complete, make_executor, spell
from trt_sampler import FinishReason, SamplingParams
from trt_sampler.text.constraints import build_bitmask, string_bans
from trt_sampler.text.stream import TextStream
from trt_sampler.text.strings import searches_for


class Pieces:
    """A vocabulary in which a piece given as a str is the name of a special token."""

    def __init__(self, *pieces):
        self.pieces = CountedReads(b"" if isinstance(piece, str) else piece for piece in pieces)
        self.special_tokens = {id_: piece.encode() for id_, piece in enumerate(pieces) if isinstance(piece, str)}

    def spell(self, token_ids):
        return b"".join(map(self.pieces.__getitem__, token_ids))


class CountedReads(list):
    reads = 0

    def __getitem__(self, index):
        self.reads += 1
        return super().__getitem__(index)

    def __iter__(self):
        self.reads += len(self)
        return super().__iter__()


def texts(pieces, stops, last=False):
    vocabulary = Pieces(*pieces)
    stream, seen = TextStream(vocabulary.pieces, searches_for(vocabulary, "stop", stops)), []
    for token in range(len(pieces)):
        stream.advance([token], FinishReason.LENGTH if last and token == len(pieces) - 1 else None)
        seen.append(stream.text)
    return seen, stream.num_tokens


def allowed(vocabulary, outputs, *, stop=(), bad=(), min_tokens=None):
    bans, size = list(string_bans(vocabulary, stop, bad, min_tokens).values()), len(vocabulary.pieces)
    bitmask = build_bitmask([(bans, output) for output in outputs], size)
    return np.unpackbits(bitmask.numpy().view(np.uint8), axis=1, bitorder="little")[:, :size].tolist()


@pytest.mark.parametrize(
    ("pieces", "stops", "last", "expected", "num_tokens"),
    [
        pytest.param([b"a E", b"N", b"D b", b"c"], ["END"], False, ["a "] * 4, 3, id="over three tokens"),
        pytest.param([b"a E", b"N", b"T"], ["END"], False, ["a ", "a ", "a ENT"], 3, id="false start"),
        pytest.param([b"a", b"a", b"a", b"b"], ["aab"], False, ["", "", "a", "a"], 4, id="overlapping start"),
        pytest.param([b"xabc"], ["c", "ab"], False, ["x"], 1, id="earliest of two"),
        pytest.param([b"a", b"EN"], ["END"], True, ["a", "aEN"], 2, id="released at the end"),
        pytest.param([b"E", "<s>", b"ND"], ["END"], False, [""] * 3, 3, id="around a special token"),
        pytest.param([b"\xe6", b"\x97", b"\xa5!"], [], False, ["", "", "日!"], 3, id="split character"),
        pytest.param([b"a\xe6", b"\x97"], [], True, ["a", "a"], 2, id="unfinished character"),
        pytest.param([b"a\xe6", b"\x97\xa5"], ["日"], False, ["a", "a"], 2, id="split stop"),
        pytest.param([b"ab", b"c"], ["abc", "ab", "abd"], False, ["", ""], 1, id="one begins another"),
        pytest.param([b"a", "<s>", b"b"], ["<s>"], False, ["a"] * 3, 2, id="a special token"),
        pytest.param([b"a<", b"s>"], ["<s>"], False, ["a"] * 2, 2, id="its name in plain tokens"),
        pytest.param([b"a:", "<s>", b"us"], [":<s>u"], False, ["a"] * 3, 3, id="text on both sides of it"),
        pytest.param([b"a:", "<s>", b"b"], [":<s>u"], False, ["a", "a", "a:b"], 3, id="false start with it"),
        pytest.param([b"a", "<s>", b"b"], ["s", "<"], False, ["a", "a", "ab"], 3, id="part of its name"),
    ],
)
def test_a_stream_shows_only_settled_text(pieces, stops, last, expected, num_tokens):
    assert texts(pieces, stops, last) == (expected, num_tokens)


def test_a_tag_that_is_shown_is_held_back_and_cut_like_text():
    vocabulary = Pieces(b"aE", "</t>", b"b", b"ND")
    for tokens, text in (([0, 1, 2], "aE</t>b"), ([2, 1, 0, 1, 3], "b</t>a")):
        stream = TextStream(vocabulary.pieces, searches_for(vocabulary, "stop", "END"), {1: b"</t>"})
        stream.advance(tokens, None)
        assert stream.text == text


@pytest.mark.parametrize("name", ["stop", "bad"])
def test_a_string_has_a_limit_and_its_refusal_is_short(name):
    assert searches_for(Pieces(b"-"), name, "-" * 1024)
    with pytest.raises(ValueError, match=f"^a string of {name} may have at most 1024 bytes, got 100000$"):
        searches_for(Pieces(b"-"), name, "-" * 100_000)


def test_an_end_id_adds_no_text():
    stream = TextStream([b"{}", b"<end>"], ())
    stream.advance([0, 1], FinishReason.END_ID)
    assert (stream.text, stream.num_tokens) == ("{}", 2)


@pytest.mark.parametrize(
    "bad", [["a"], ["aba"], ["aab", "bb"], ["ababa"], ["éa"], ["ab", "abc", "ca"], ["cabababab", "\0"]], ids=repr
)
def test_bad_strings_ban_exactly_the_tokens_that_would_complete_one(bad):
    short = ("<s>", b"a", b"b", b"ab", b"ba", b"aab", b"bab", b"c", b"\xc3", b"\xa9", b"\xa9a", b"\xff\0")
    vocabulary = Pieces(*short, b"ccababababc", b"cabababac")
    ids = range(len(vocabulary.pieces))

    def clean(output):
        return not any(string.encode() in spell(vocabulary, output) for string in bad)

    outputs = [o for length in range(4) for o in itertools.product(ids, repeat=length) if clean(o)]
    assert allowed(vocabulary, outputs, bad=bad) == [[clean((*output, token)) for token in ids] for output in outputs]


@pytest.mark.parametrize(
    ("bad", "output", "expected"),
    [("<s>", [], [0, 1, 1]), ("s", [], [1, 1, 1]), ("<s>a", [0], [1, 0, 1]), ("a<s>", [1], [0, 1, 1])],
)
def test_a_bad_string_reaches_a_special_token_by_its_whole_name(bad, output, expected):
    assert allowed(Pieces("<s>", b"a", b"b"), [output], bad=bad) == [expected]


def test_the_ban_on_early_stops_yields_where_nothing_else_is_allowed():
    vocabulary = Pieces(b"a", b"b")
    assert allowed(vocabulary, [[], [0]], stop="b", bad="aa", min_tokens=5) == [[1, 0], [0, 1]]


def test_thousands_of_bad_strings_do_not_each_cost_a_pass_over_the_vocabulary():
    vocabulary = Pieces(*(b"%d" % number for number in range(100)))
    bad = [f"{number}!" for number in range(4200)]
    for length in range(3):
        assert allowed(vocabulary, [[7] * length], bad=bad) == [[1] * 100]
    assert vocabulary.pieces.reads < 2000


def test_a_bad_string_reads_only_the_end_of_a_long_output():
    vocabulary = Pieces(b"a", b"b")
    assert allowed(vocabulary, [[0] * 5000], bad="aab") == [[1, 0]]
    assert vocabulary.pieces.reads < 50


@pytest.fixture(scope="module")
def executor():
    return make_executor()


@pytest.mark.model
@pytest.mark.parametrize("n", [1, 3])
def test_a_stop_string_inside_and_across_tokens_cuts_each_sample(executor, n):
    settings = {"temperature": 1.0, "top_k": 5, "seed": 2, "n": n, "max_tokens": 14, "logprobs": 0}
    free = complete(executor, PROMPTS[4], **settings)
    seam = len(spell(executor.vocabulary, free[0].token_ids[:6]))
    stop = free[0].text[seam - 2 : seam + 2]
    stopped = complete(executor, PROMPTS[4], stop=stop, **settings)
    assert [c.text for c in stopped] == [c.text.partition(stop)[0] for c in free]
    assert [c.finish_reason is FinishReason.STOP_WORDS for c in stopped] == [stop in c.text for c in free]
    ids = stopped[0].token_ids
    assert stop.encode() in spell(executor.vocabulary, ids)
    assert stop.encode() not in spell(executor.vocabulary, ids[:-1])
    assert stopped[0].cumulative_logprob == pytest.approx(sum(free[0].logprobs[: len(ids)]), abs=1e-2)
    assert executor.sampler.num_free_slots == executor.sampler.args.max_num_sequences


@pytest.mark.model
def test_a_sample_that_meets_a_stop_string_is_drawn_no_further(executor):
    letters = [executor.vocabulary.pieces.index(piece) for piece in (b"a", b"b", b"c", b"d")]
    params = SamplingParams(temperature=100.0, seed=0, n=3, max_tokens=40, allowed_token_ids=letters)
    generation = executor.submit("Once", params, stop="a")
    executor.finish()
    outputs = generation.request.outputs
    assert [output.token_ids for output in outputs] == [c.token_ids for c in generation.completions]
    assert {output.finish_reason for output in outputs} == {FinishReason.STOP_WORDS}
    assert len({output.num_tokens for output in outputs}) > 1


@pytest.mark.model
def test_a_stop_string_cannot_end_a_request_before_min_tokens(executor):
    (early,) = complete(executor, PROMPTS[3], stop="h th", max_tokens=12)
    (late,) = complete(executor, PROMPTS[3], stop="h th", min_tokens=6, max_tokens=12)
    assert len(early.token_ids) < 6 < len(late.token_ids)


@pytest.mark.model
@pytest.mark.parametrize(
    "settings",
    [{"temperature": 100.0, "seed": 0, "n": 4}, {"use_beam_search": True, "n": 4}],
    ids=["samples", "beams"],
)
def test_a_bad_string_never_appears_however_it_could_be_spelled(device, settings):
    executor = make_executor(device, max_beam_width=4)
    spellings = [executor.vocabulary.pieces.index(piece) for piece in (b"t", b"h", b"e", b"th", b"he", b"the")]
    settings = {"allowed_token_ids": spellings, "no_repeat_ngram_size": 2, "max_tokens": 12, **settings}
    assert any("the" in c.text for c in complete(executor, "Once", **settings))
    completions = complete(executor, "Once", bad="the", **settings)
    assert [(len(c.token_ids), "the" in c.text) for c in completions] == [(12, False)] * 4


@pytest.mark.model
def test_a_stop_string_that_names_a_special_token_stops_there(executor):
    script = [*models.tokenizer().encode(" one two"), models.tokenizer().convert_tokens_to_ids("<|padding|>"), 20, 21]
    (completion,) = complete(executor, "Once", stop="<|padding|>", constraints=[Script(script)], max_tokens=5)
    assert (completion.text, completion.token_ids) == (" one two", script[:3])
    assert completion.finish_reason is FinishReason.STOP_WORDS


@pytest.mark.model
def test_a_word_of_stop_token_ids_stays_in_the_text(executor):
    script = models.tokenizer().encode(" one two three")
    (completion,) = complete(executor, "Once", stop_token_ids=script[1:2], constraints=[Script(script)])
    assert completion.text == " one two"
