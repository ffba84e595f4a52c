"""A request that is rebuilt through `output_ids` is the one that generated them."""

import pickle
from dataclasses import replace

import numpy as np
import pytest

from tests.support import decode, make_sampler, toy_model
from trt_sampler import FinishReason, Request, SamplingParams

VOCAB, PROMPT = 4, [0]
MODEL = toy_model(VOCAB, scale=0.5)
LOOPS = {"repetition_detection": {"max_pattern_size": 2, "min_count": 2}}
THINKING = {"thinking_token_budget": 9, "thinking_start_ids": [0], "thinking_end_ids": [3]}


def finished(request, device="cpu"):
    sampler = make_sampler(VOCAB, device)
    sampler.add_request(request)
    decode(sampler, [request], MODEL)
    assert sampler.num_free_slots == sampler.args.max_num_sequences
    return [(output.token_ids, output.finish_reason) for output in request.outputs]


@pytest.mark.parametrize(
    "stops",
    [
        {},
        {"end_id": 3},
        {"end_id": 3, "ignore_eos": True},
        {"stop_token_ids": [[0, 1], [2, 2, 3]], "end_id": 1, "min_tokens": 2},
        {"stop_token_ids": [[0, 1]]},
        LOOPS,
        {**LOOPS, "min_tokens": 4},
        {**LOOPS, **THINKING},
        {**LOOPS, **THINKING, "thinking_exit_ids": [2]},
    ],
    ids=str,
)
def test_each_sample_goes_on_as_itself_or_has_ended(device, stops):
    params = SamplingParams(temperature=1.0, n=6, seed=1, max_tokens=10, **stops)
    expected = finished(Request(PROMPT, params))
    assert len({tuple(tokens) for tokens, _ in expected}) > 2
    for length in (1, 2, 4, 6, 9):
        rebuilt = Request(PROMPT, params, output_ids=[tokens[:length] for tokens, _ in expected])
        assert finished(pickle.loads(pickle.dumps(rebuilt)), device) == expected


@pytest.mark.parametrize(
    ("stops", "reason"),
    [
        ({"end_id": 1}, FinishReason.END_ID),
        ({"end_id": 1, "max_tokens": 2}, FinishReason.END_ID),
        ({"stop_token_ids": [[1, 1]]}, FinishReason.STOP_WORDS),
        (LOOPS, FinishReason.REPETITION),
    ],
    ids=str,
)
def test_a_request_whose_output_has_ended_takes_no_slot(stops, reason):
    sampler, request = make_sampler(VOCAB), Request(PROMPT, SamplingParams(**stops), output_ids=[1, 1])
    sampler.add_request(request)
    assert (request.finished, request.slots, request.num_rows) == (True, (), 0)
    assert [(output.token_ids, output.finish_reason) for output in request.outputs] == [([1, 1], reason)]


@pytest.mark.parametrize(("first", "reason"), [(1, None), (2, FinishReason.REPETITION)])
def test_a_long_output_is_searched_for_loops_of_every_size(first, reason):
    """Nearly every size matches for long, so comparing each size's blocks by itself would take minutes."""
    params = SamplingParams(
        repetition_detection={"min_pattern_size": 30_000, "max_pattern_size": 2**20, "min_count": 2}
    )
    block = [2] + [0] * 59_999
    request = Request(PROMPT, params, output_ids=[first, *block[1:], *block])
    assert request.outputs[0].finish_reason is reason


def test_the_samples_may_come_as_one_array():
    request = Request(PROMPT, SamplingParams(temperature=1.0, n=2), output_ids=np.array([[1, 2], [3, 0]]))
    assert request.row_prefixes() == [[0, 1, 2], [0, 3, 0]]


@pytest.mark.parametrize(
    ("settings", "output_ids", "message"),
    [
        ({}, [1, 2], "n=2 lists of ids"),
        ({}, [[1]], "n=2 lists of ids"),
        ({"best_of": 3}, [[1], [2], [3]], "no logprobs"),
        ({"use_beam_search": True}, [[1], [2]], "no logprobs"),
    ],
)
def test_tokens_that_cannot_be_given_to_their_samples_are_refused(settings, output_ids, message):
    with pytest.raises(ValueError, match=message):
        Request(PROMPT, replace(SamplingParams(temperature=1.0, n=2), **settings), output_ids=output_ids)
