"""Repetition detection and the thinking budget, against vLLM's own code on random tokens."""

import random
from types import SimpleNamespace

import pytest
import torch

from tests.sampler.helpers import resume, tokens_of
from tests.support import make_sampler, require_engine, step
from trt_sampler import FinishReason
from trt_sampler.integrations.plug_in import VLLM

require_engine(VLLM)

VOCAB = 6
FREE = VOCAB - 1  # the best token of every row, and part of no tag


@pytest.mark.parametrize("seed", range(3))
def test_a_loop_ends_a_sequence_where_vllms_scheduler_ends_it(device, seed):
    from vllm.sampling_params import RepetitionDetectionParams, SamplingParams
    from vllm.v1.core.sched.utils import check_stop
    from vllm.v1.request import Request

    rng, sampler, reasons = random.Random(seed), make_sampler(VOCAB, device), set()
    for _ in range(60):
        shortest = rng.randint(1, 3)
        sizes = {"min_pattern_size": shortest, "max_pattern_size": shortest + rng.randint(0, 3)}
        loops = {**sizes, "min_count": rng.randint(2, 4)}
        limits = {"min_tokens": rng.choice([0, 0, 6, 9]), "max_tokens": rng.randint(9, 20)}
        block = rng.choices(range(3), k=rng.randint(1, 5))
        prompt, offered = block * 2, [rng.randrange(3) if rng.random() < 0.1 else token for token in block * 20]

        settings = SamplingParams(repetition_detection=RepetitionDetectionParams(**loops), **limits)
        theirs, ours = (
            Request("0", prompt, settings, None),
            resume(sampler, prompt, repetition_detection=loops, **limits),
        )
        for token in offered:
            theirs.append_output_token_ids(token)
            step(sampler, [ours], torch.eye(VOCAB)[[token]])
            assert ours.finished == check_stop(theirs, max_model_len=128), (loops, limits, tokens_of(ours))
            if ours.finished:
                break
        reasons.add(reason := ours.outputs[0].finish_reason)
        assert reason.name.lower() == str(theirs.get_finished_reason())
    assert reasons == {FinishReason.REPETITION, FinishReason.LENGTH}


def forced_by_vllm(tags, budgets, histories):
    """The best token of each row after vLLM's kernels, which Triton interprets where there is no GPU."""
    from vllm.v1.worker.gpu.sample.thinking_budget import apply_thinking_budget

    device, size = "cuda" if torch.cuda.is_available() else "cpu", len(histories)

    def ints(values):
        return torch.tensor(values, dtype=torch.int32, device=device)

    logits, rows = torch.eye(VOCAB, device=device)[[FREE] * size], ints(range(size))
    apply_thinking_budget(
        logits,
        req_ids=rows,
        expanded_idx_mapping=rows,
        thinking_token_budget=ints(budgets),
        all_token_ids=ints([history + [0] * (32 - len(history)) for history in histories]),
        total_len=ints(list(map(len, histories))),
        input_ids=ints([history[-1] for history in histories]),
        expanded_local_pos=ints([0] * size),
        cached_last_start=ints([-1] * size),
        cached_last_end=ints([-1] * size),
        cached_scan_pos=ints([0] * size),
        reasoning_start_token_ids=ints(tags.start),
        natural_reasoning_end_token_ids=ints(tags.end),
        reasoning_end_token_ids=ints(tags.forced),
    )
    return logits.argmax(1).tolist()


@pytest.mark.parametrize(
    "tags",
    [
        SimpleNamespace(start=[0], end=[1], forced=[1]),
        SimpleNamespace(start=[0], end=[1], forced=[2, 3, 1]),
        SimpleNamespace(start=[0, 1], end=[2, 2, 1], forced=[2, 2, 1]),
        SimpleNamespace(start=[0, 1], end=[1, 2], forced=[2, 3, 2, 1, 2]),
    ],
    ids=lambda tags: str(list(vars(tags).values())),
)
def test_the_budget_forces_what_vllms_kernel_forces(device, tags):
    rng, sampler = random.Random(0), make_sampler(VOCAB, device)
    words = [tags.start, tags.start, tags.end, [4], [4], *(tags.forced[:size] for size in range(1, len(tags.forced)))]
    histories = [[token for word in rng.choices(words, k=rng.randint(1, 6)) for token in word] for _ in range(64)]
    budgets = [rng.randint(0, 3) for _ in histories]
    settings = {f"thinking_{name}_ids": ids for name, ids in vars(tags).items()}
    requests = [
        resume(sampler, history[:cut], history[cut:], thinking_token_budget=budget, **settings)
        for history, budget in zip(histories, budgets, strict=True)
        for cut in [rng.randint(0, len(history))]
    ]
    step(sampler, requests, torch.eye(VOCAB)[[FREE] * len(requests)])
    expected = forced_by_vllm(tags, budgets, histories)
    assert [tokens_of(request)[-1] for request in requests] == expected
    assert {FREE, tags.forced[0]} <= set(expected)
