import pytest

from tests.sampler.helpers import emit, resume, tokens_of
from tests.support import add, decode, make_sampler, step, toy_model
from trt_sampler import FinishReason

END, STOP, LENGTH = FinishReason.END_ID, FinishReason.STOP_WORDS, FinishReason.LENGTH


@pytest.mark.parametrize(
    ("params", "tokens", "reason"),
    [  # after the prompt [0], the logits favour 1, 2, 1, 3, 4 in turn, and else 7
        ({}, [1, 2, 1, 3, 4], None),
        ({"end_id": 2}, [1, 2], END),
        ({"end_id": 0}, [1, 2, 1, 3, 4], None),
        ({"end_id": [6, 3]}, [1, 2, 1, 3], END),
        ({"end_id": 2, "ignore_eos": True}, [1, 2, 1, 3, 4], None),
        ({"stop_token_ids": [3], "end_id": 2, "ignore_eos": True}, [1, 2, 1, 3], STOP),
        ({"stop_token_ids": [1, 3]}, [1], STOP),
        ({"stop_token_ids": [[1, 3]]}, [1, 2, 1, 3], STOP),
        ({"stop_token_ids": [[2, 3], [1, 2, 1, 3, 4]]}, [1, 2, 1, 3, 4], STOP),
        ({"stop_token_ids": [[0, 1]]}, [1, 2, 1, 3, 4], None),
        ({"max_tokens": 1}, [1], LENGTH),
        ({"max_tokens": 2, "end_id": 2}, [1, 2], END),
        ({"max_tokens": 2, "stop_token_ids": [2]}, [1, 2], STOP),
        ({"stop_token_ids": [[1, 2]], "end_id": 2}, [1, 2], END),
        ({"min_tokens": 2, "end_id": 1}, [7, 2, 1], END),
        ({"min_tokens": 3, "end_id": 1}, [7, 2, 7, 3, 4], None),
        ({"min_tokens": 3, "stop_token_ids": [[1, 2], [1, 3]]}, [1, 7, 1, 3], STOP),
        ({"min_tokens": 2, "max_tokens": 2, "end_id": 2}, [1, 7], LENGTH),
    ],
    ids=str,
)
def test_sequence_ends_at_its_first_stop(device, params, tokens, reason):
    output = emit(device, [1, 2, 1, 3, 4], **params)
    assert output.token_ids == tokens
    assert output.finish_reason is reason


@pytest.mark.parametrize("params", [{}, {"max_tokens": 2**62}, {"min_tokens": 1000}], ids=str)
def test_max_seq_len_clamps_the_output(device, backend, params):
    sampler = make_sampler(8, device, backend=backend, max_seq_len=6)
    (request,) = decode(sampler, [add(sampler, [0, 1], temperature=1, **params)], toy_model(8))
    assert (len(tokens_of(request)), request.outputs[0].finish_reason) == (4, LENGTH)


def test_plain_sampled_row_stops_under_either_backend(device, backend):
    sampler = make_sampler(3, device, backend=backend)
    request = add(sampler, temperature=0.01, stop_token_ids=[[1, 2]])
    for row in ([0, 0, 9], [0, 9, 0], [0, 0, 9]):
        step(sampler, [request], [row])
    assert (tokens_of(request), request.outputs[0].finish_reason) == ([2, 1, 2], STOP)


def test_stop_sequence_may_start_in_output_ids(device):
    sampler = make_sampler(3, device)
    request = resume(sampler, output=[1], stop_token_ids=[[1, 2]])
    step(sampler, [request], [[0, 0, 9]])
    assert (tokens_of(request), request.outputs[0].finish_reason) == ([1, 2], STOP)
