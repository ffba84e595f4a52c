"""Text, stop strings and bad strings, across token boundaries."""

import itertools

import numpy as np
import pytest

from tests.executor.models import PROMPTS, complete, make_executor
from trt_sampler import FinishReason
from trt_sampler.executor import Vocabulary
from trt_sampler.executor.constraints import BadStrings, build_bitmask
from trt_sampler.executor.text import TextStream


def texts(pieces, stops, last=False):
    stream, seen = TextStream(pieces, stops, ()), []
    for count in range(1, len(pieces) + 1):
        stream.advance(range(count), last=last and count == len(pieces))
        seen.append(stream.text)
    return seen, stream.num_tokens


@pytest.mark.parametrize(
    ("pieces", "stops", "last", "expected", "num_tokens"),
    [
        pytest.param([b"a E", b"N", b"D b", b"c"], [b"END"], False, ["a "] * 4, 3, id="over three tokens"),
        pytest.param([b"a E", b"N", b"T"], [b"END"], False, ["a ", "a ", "a ENT"], 3, id="false start"),
        pytest.param([b"a", b"a", b"a", b"b"], [b"aab"], False, ["", "", "a", "a"], 4, id="overlapping start"),
        pytest.param([b"xabc"], [b"c", b"ab"], False, ["x"], 1, id="earliest of two"),
        pytest.param([b"a", b"EN"], [b"END"], True, ["a", "aEN"], 2, id="released at the end"),
        pytest.param([b"E", b"", b"ND"], [b"END"], False, [""] * 3, 3, id="around a special token"),
        pytest.param([b"\xe6", b"\x97", b"\xa5!"], [], False, ["", "", "日!"], 3, id="split character"),
        pytest.param([b"a\xe6", b"\x97"], [], True, ["a", "a"], 2, id="unfinished character"),
        pytest.param([b"a\xe6", b"\x97\xa5"], ["日".encode()], False, ["a", "a"], 2, id="split stop"),
    ],
)
def test_a_stream_shows_only_settled_text(pieces, stops, last, expected, num_tokens):
    assert texts(pieces, stops, last) == (expected, num_tokens)


def test_an_end_id_adds_no_text():
    stream = TextStream([b"{}", b"<end>"], (), [1])
    stream.advance([0, 1], last=True)
    assert (stream.text, stream.num_tokens) == ("{}", 2)


class Pieces:
    pieces = (b"", b"a", b"b", b"ab", b"ba", b"aab", b"bab", b"c", b"\xc3", b"\xa9", b"\xa9a")
    spell = Vocabulary.spell


@pytest.mark.parametrize("bad", [[b"a"], [b"aba"], [b"aab", b"bb"], [b"ababa"], ["éa".encode()]], ids=repr)
def test_bad_strings_ban_exactly_the_tokens_that_would_complete_one(bad):
    vocabulary = Pieces()
    ids = range(len(vocabulary.pieces))

    def clean(output):
        return not any(string in vocabulary.spell(output) for string in bad)

    outputs = [o for length in range(4) for o in itertools.product(ids, repeat=length) if clean(o)]
    bitmask = build_bitmask([([BadStrings(vocabulary, bad)], output) for output in outputs], len(ids))
    allowed = np.unpackbits(bitmask.numpy().view(np.uint8), axis=1, bitorder="little")[:, : len(ids)]
    assert allowed.tolist() == [[clean((*output, token)) for token in ids] for output in outputs]


@pytest.fixture(scope="module")
def executor():
    return make_executor()


@pytest.mark.model
@pytest.mark.parametrize("n", [1, 3])
def test_a_stop_string_inside_and_across_tokens_cuts_each_sample(executor, n):
    settings = {"temperature": 1.0, "top_k": 5, "seed": 2, "n": n, "max_tokens": 14, "logprobs": 0}
    free = complete(executor, PROMPTS[4], **settings)
    seam = len(executor.vocabulary.spell(free[0].token_ids[:6]))
    stop = free[0].text[seam - 2 : seam + 2]
    stopped = complete(executor, PROMPTS[4], stop=stop, **settings)
    assert [c.text for c in stopped] == [c.text.partition(stop)[0] for c in free]
    assert [c.finish_reason is FinishReason.STOP_WORDS for c in stopped] == [stop in c.text for c in free]
    ids = stopped[0].token_ids
    assert stop.encode() in executor.vocabulary.spell(ids)
    assert stop.encode() not in executor.vocabulary.spell(ids[:-1])
    assert stopped[0].cumulative_logprob == pytest.approx(sum(free[0].logprobs[: len(ids)]), abs=1e-2)
    assert executor.sampler.num_free_slots == executor.sampler.args.max_num_sequences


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
