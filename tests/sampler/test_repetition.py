"""Repetition detection."""

import pytest
import torch

from tests.sampler.helpers import emit, resume, tokens_of
from tests.support import add, make_sampler, step
from trt_sampler import FinishReason

VOCAB = 12
THINKING = {"thinking_token_budget": 100, "thinking_start_ids": [7], "thinking_end_ids": [9]}


def detection(longest=3, count=3, shortest=1):
    return {"repetition_detection": {"max_pattern_size": longest, "min_count": count, "min_pattern_size": shortest}}


def outcome(device, offered, prompt=(0,), **params):
    output = emit(device, offered, VOCAB, prompt, **params)
    return output.token_ids, output.finish_reason


@pytest.mark.parametrize(
    ("settings", "offered", "length"),
    [
        (detection(), [9, 1, 2, 1, 2, 1], None),
        (detection(), [9, 1, 2, 1, 2, 1, 2, 1], 7),
        (detection(), [1, 1, 1, 1], 3),
        (detection(), [1, 2, 3] * 4, 9),
        (detection(), [1, 2, 3, 4] * 4, None),
        (detection(), [1, 2, 3, 1, 2, 3, 1, 4, 3], None),
        (detection(count=2), [5, 1, 2, 1, 2, 1], 5),
        (detection(shortest=2), [1] * 8, 6),
        (detection(shortest=3), [1, 2] * 8, None),
        (detection(longest=2**31 - 1, count=2**31 - 1), [1] * 4, None),
        (detection(longest=2**16, shortest=2**16, count=2**16), [1] * 4, None),
    ],
    ids=str,
)
def test_where_a_loop_ends_the_sequence(device, settings, offered, length):
    assert outcome(device, offered, **settings) == (offered[:length], length and FinishReason.REPETITION)


@pytest.mark.parametrize(("size", "count"), [(33, 2), (600, 3), (2, 700)])
@pytest.mark.parametrize("draw", [{}, {"temperature": 0.01}, {"top_k": 1, "logprobs": 1}], ids=str)
def test_a_long_loop_is_found_and_one_wrong_token_hides_it(device, draw, size, count):
    sampler = make_sampler(1000, device, max_seq_len=2048)
    loop = list(range(size)) * count
    outputs = [loop[:-1], *([*loop[:at], 999, *loop[at + 1 : -1]] for at in (0, len(loop) // 2, len(loop) - 2))]
    requests = [resume(sampler, output=output, **detection(700, count), **draw) for output in outputs]
    step(sampler, requests, torch.eye(1000)[[size - 1] * 4])
    assert [request.outputs[0].finish_reason for request in requests] == [FinishReason.REPETITION, None, None, None]


def test_the_prompt_is_no_part_of_a_loop(device):
    assert outcome(device, [1] * 4, [1] * 5, **detection()) == ([1, 1, 1], FinishReason.REPETITION)


@pytest.mark.parametrize(
    ("settings", "length", "reason"),
    [
        ({"max_tokens": 3}, 3, FinishReason.LENGTH),
        ({"stop_token_ids": [[1, 1, 1]]}, 3, FinishReason.STOP_WORDS),
        ({"min_tokens": 5}, 5, FinishReason.REPETITION),
        ({"forced_token_ids": [1] * 6}, 3, FinishReason.REPETITION),
    ],
    ids=str,
)
def test_it_comes_after_the_other_stops_and_min_tokens(device, settings, length, reason):
    assert outcome(device, [1] * 8, **detection(), **settings) == ([1] * length, reason)


def test_a_loop_ends_its_own_sample_only(device):
    sampler = make_sampler(VOCAB, device)
    request = add(sampler, temperature=0.01, n=2, **detection(count=2))
    for offered in ([1, 1], [1, 2], [3]):
        step(sampler, [request], torch.eye(VOCAB)[offered])
    ends = [(output.token_ids, output.finish_reason) for output in request.outputs]
    assert ends == [([1, 1], FinishReason.REPETITION), ([1, 2, 3], None)]


def test_drafts_behind_the_end_of_a_loop_are_dropped(device):
    sampler = make_sampler(VOCAB, device, max_draft_len=5)
    request = resume(sampler, output=[1, 2, 1], **detection())
    request.draft_ids = [2, 1, 2, 1, 2]
    step(sampler, [request], torch.eye(VOCAB)[[2, 1, 2, 1, 2, 1]])
    assert (tokens_of(request), request.outputs[0].finish_reason) == ([1, 2] * 3, FinishReason.REPETITION)
    assert sampler.num_free_slots == 64


@pytest.mark.parametrize(
    ("forced", "offered", "tokens"),
    [
        pytest.param([9], [7, 1, 1, 1, 1, 2], [7, 1, 1, 1, 9, 2], id="one token"),
        pytest.param([4, 5, 9], [7, 1, 1, 1, 1, 1, 1, 2], [7, 1, 1, 1, 4, 5, 9, 2], id="several"),
        pytest.param([4, 5, 9], [7, 4, 4, 4, 4, 4, 2], [7, 4, 4, 4, 5, 9, 2], id="begun by the loop"),
        pytest.param([4, 4, 9], [7, 1, 1, 1, 1, 1, 1, 2], [7, 1, 1, 1, 4, 4, 9, 2], id="with a repeat of its own"),
        pytest.param([4, 5, 9], [7, 1, 1, 4, 1, 2], [7, 1, 1, 4, 1, 2], id="begun without a loop"),
    ],
)
@pytest.mark.parametrize("drafted", [False, True], ids=["plain", "drafted"])
def test_a_loop_in_a_thinking_block_ends_only_the_block(device, drafted, forced, offered, tokens):
    sampler = make_sampler(VOCAB, device, max_draft_len=7)
    request = add(sampler, **detection(), **THINKING, thinking_forced_ids=forced)
    request.draft_ids = tokens[:-1] if drafted else []
    for rows in torch.eye(VOCAB)[offered].split(request.num_rows):
        step(sampler, [request], rows)
    assert (tokens_of(request), request.finished) == (tokens, False)


def test_a_loop_after_the_block_ends_the_sequence(device):
    found = outcome(device, [1] * 9, [7], **detection(), **THINKING)
    assert found == ([1, 1, 1, 9, 1, 1, 1], FinishReason.REPETITION)


def test_a_loop_of_whole_blocks_ends_the_sequence(device):
    assert outcome(device, [7, 1, 9] * 4, **detection(), **THINKING) == ([7, 1, 9] * 3, FinishReason.REPETITION)


def test_a_block_is_not_ended_for_a_loop_before_min_tokens(device):
    assert outcome(device, [1] * 7, [7], min_tokens=5, **detection(), **THINKING) == ([1, 1, 1, 1, 1, 9, 1], None)
