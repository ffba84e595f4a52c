import pytest
import torch

from tests.sampler.helpers import INF, NAN, assert_probs, final_probs, resume, tokens_of
from tests.support import add, make_sampler, step
from trt_sampler import FinishReason


def test_processor_gets_its_own_rows_prefix_and_an_fp32_copy(device, backend):
    calls = []

    def reverse(token_ids, row):
        calls.append((token_ids.copy(), row.tolist(), row.dtype, row.device.type))
        token_ids.clear()
        return row.neg_()

    sampler = make_sampler(3, device, backend=backend)
    requests = [
        add(sampler, temperature=0.01),
        resume(sampler, [2, 1], processors=[reverse], temperature=0.01),
    ]
    logits = torch.tensor([[1, 2, 3, 9], [4, 5, 6, 9]], dtype=torch.bfloat16, device=device)
    for _ in range(2):
        step(sampler, requests, logits)
    assert calls == [(prefix, [4, 5, 6], torch.float32, device) for prefix in ([2, 1], [2, 1, 0])]
    assert [tokens_of(request) for request in requests] == [[2, 2], [0, 0]]


def test_processor_cannot_write_fp32_logits(device):
    sampler, logits = make_sampler(2, device), torch.ones(1, 2, device=device)
    step(sampler, [resume(sampler, processors=[lambda ids, row: row.zero_()])], logits)
    assert logits.tolist() == [[1, 1]]


def test_processors_run_in_order_before_bias_penalties_and_bans(device):
    processors = [lambda ids, row: row + 1, lambda ids, row: row * 2]
    probs = final_probs(
        device,
        [1, 0, 0, 5],
        processors=processors,
        logit_bias={1: 1},
        repetition_penalty=4,
        bad_token_ids=[3],
    )
    assert_probs(probs, torch.tensor([1, 3, 2, -INF]).softmax(0))


def test_raw_logprobs_come_before_processors(device):
    sampler = make_sampler(4, device)
    request = resume(sampler, processors=[lambda ids, row: -row], logprobs=1)
    step(sampler, [request], [[2, 1, 0, -1]])
    assert request.outputs[0].top_logprobs == [pytest.approx({0: -0.4402, 3: -3.4402}, abs=1e-4)]
    assert request.outputs[0].ranks == [4]


def test_processor_sees_the_token_that_is_still_in_flight(device):
    def next_id(token_ids, row):
        row[token_ids[-1] + 1] = 1
        return row

    sampler = make_sampler(5, device)
    request = resume(sampler, processors=[next_id])
    states = [sampler.sample_async([request], torch.zeros(1, 5, device=device)) for _ in range(2)]
    for state in states:
        sampler.update_requests(state)
    assert tokens_of(request) == [1, 2]


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda row: {}["key"], "a logits processor raised KeyError: 'key'"),
        (lambda row: None, "but returned NoneType"),
        (lambda row: row[None], "but returned [1, 3]"),
        (lambda row: row * NAN, "NaN or +inf after processors"),
        (lambda row: row - INF, "nothing is left"),
    ],
    ids=["raises", "returns None", "wrong shape", "NaN", "bans all"],
)
def test_faulty_processor_ends_its_own_request_alone(device, backend, fault, message):
    sampler = make_sampler(3, device, backend=backend, max_num_sequences=3)
    bad = resume(sampler, processors=[lambda ids, row: fault(row) if len(ids) > 1 else row])
    requests = [add(sampler, temperature=0.01), bad, resume(sampler, processors=[lambda ids, row: -row])]
    for _ in range(2):
        step(sampler, requests, [[0, 1, 2]] * 3)
    assert [tokens_of(request) for request in requests] == [[2, 2], [2], [0, 0]]
    assert [request.outputs[0].finish_reason for request in requests] == [None, FinishReason.ERROR, None]
    assert message in bad.error
    assert sampler.num_free_slots == 1


def test_exception_for_one_sample_ends_the_whole_request(device):
    def only_after_0(token_ids, row):
        return {0: row}[token_ids[-1]]

    sampler = make_sampler(2, device)
    request = resume(sampler, processors=[only_after_0], temperature=0, n=2)
    step(sampler, [request], [[1, 0], [0, 1]])
    step(sampler, [request], [[1, 0], [0, 1]])
    assert [output.finish_reason for output in request.outputs] == [FinishReason.ERROR] * 2
    assert (request.finished, sampler.num_free_slots) == (True, 64)


def test_exception_on_the_row_of_a_sequence_that_finished_in_flight_is_ignored(device):
    sampler = make_sampler(2, device)
    request = resume(sampler, processors=[lambda ids, row: {0: row}[ids[-1]]], end_id=1)
    states = [sampler.sample_async([request], torch.tensor([[0.0, 1]], device=device)) for _ in range(2)]
    for state in states:
        sampler.update_requests(state)
    assert (tokens_of(request), request.outputs[0].finish_reason, request.error) == (
        [1],
        FinishReason.END_ID,
        None,
    )


def test_keyboard_interrupt_in_a_processor_passes_through_and_the_step_can_be_repeated(device, mocker):
    processor = mocker.Mock(side_effect=[KeyboardInterrupt, torch.tensor([0.0, 1], device=device)])
    sampler = make_sampler(2, device, max_steps_in_flight=1)
    request = resume(sampler, processors=[processor])
    with pytest.raises(KeyboardInterrupt):
        step(sampler, [request], [[1, 0]])
    step(sampler, [request], [[1, 0]])
    assert tokens_of(request) == [1]
