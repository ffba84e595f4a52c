"""A launch starts while the kernel before it still runs, and may get only part of the GPU."""

import pytest
import torch

from tests.backends.twins import SPLIT_VOCAB, slots_of
from tests.cases import make_logits
from tests.support import add, make_sampler
from trt_sampler import StepInputs

pytestmark = pytest.mark.gpu

SETTINGS = {"top_k": 50, "frequency_penalty": 2.0, "no_repeat_ngram_size": 2}


def admit(device, size, **settings):
    sampler = make_sampler(SPLIT_VOCAB, device, max_num_sequences=size)
    return sampler, slots_of(sampler, [add(sampler, seed=seed, **settings) for seed in range(size)])


def run_together(device, calls):
    """On the GPU they go into one graph, so that nothing comes between them."""
    if device == "cpu":
        for call in calls:
            call()
        return
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for call in calls:
            call()
    graph.replay()


def step_call(sampler, logits, slots):
    batch, out = StepInputs(logits=logits.to(sampler.device), slots=slots), sampler.make_outputs(len(slots))
    return lambda: sampler.step(batch, out), out.new_tokens


@pytest.mark.parametrize(("size", "steps"), [(2, 100), (40, 20), (100, 8), (300, 4)])
def test_each_step_sees_the_tokens_of_the_step_before(size, steps):
    logits = make_logits("real", size, SPLIT_VOCAB, torch.bfloat16)

    def tokens(device):
        sampler, slots = admit(device, size, **SETTINGS)
        on_device = logits.to(sampler.device)
        calls, outputs = zip(*(step_call(sampler, on_device, slots) for _ in range(steps)), strict=True)
        run_together(device, calls)
        return torch.stack(outputs).tolist()

    assert tokens("cuda") == tokens("cpu")


def test_slots_may_come_from_the_kernel_before():
    """One sampler's tokens are another's slots. They are written as that launch ends, after the next has begun."""
    order, logits = torch.tensor([2, 0, 3, 1]), make_logits("flat", 4, SPLIT_VOCAB, torch.bfloat16)
    pointing = logits.scatter(1, order[:, None], 50.0)

    def tokens(device):
        (chooser, all_slots), (sampler, _) = admit(device, 4, top_k=1000), admit(device, 4, temperature=1.0)
        choose, slots = step_call(chooser, pointing, all_slots)
        slots.copy_(all_slots)
        draw, drawn = step_call(sampler, logits, slots)
        run_together(device, [choose, draw])
        assert slots.tolist() == order.tolist()
        return drawn.tolist()

    assert tokens("cuda") == tokens("cpu")


@pytest.mark.parametrize("size", [1, 40, 100])
def test_a_launch_shaped_for_the_whole_gpu_runs_on_a_stream_with_few_sms(size):
    contexts = pytest.importorskip("torch.cuda.green_contexts")
    logits = make_logits("real", size, SPLIT_VOCAB, torch.bfloat16)
    (on_gpu, found), (on_cpu, expected) = (
        step_call(sampler, logits, slots)
        for sampler, slots in (admit(name, size, **SETTINGS) for name in ("cuda", "cpu"))
    )
    torch.cuda.synchronize()
    context = contexts.GreenContext.create(num_sms=8, device_id=torch.cuda.current_device())
    with torch.cuda.stream(context.Stream()):
        on_gpu()
        torch.cuda.current_stream().synchronize()
    on_cpu()
    assert found.tolist() == expected.tolist()
