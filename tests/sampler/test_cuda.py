"""What only a GPU can show: graphs, no syncs, no large allocations, and streams."""

import gc
import weakref

import pytest
import torch

from tests.sampler.helpers import MIXED_SETTINGS, allow, capture, ints, random_logits, run_alone, step_inputs, tokens_of
from tests.support import add, make_sampler, no_sync
from trt_sampler import Request, StepInputs

pytestmark = pytest.mark.gpu

VOCAB = 1000
SINGLE = [params for params in MIXED_SETTINGS.values() if "n" not in params]
BUSY_CYCLES = 20_000_000  # long enough for the host to run far ahead of the stream


def reference_tokens(row, params):
    return tokens_of(run_alone("cpu", lambda prefixes: row[None], len(row), **params))


def test_one_graph_serves_changing_requests_and_settings():
    """Seven requests pass through three slots, and the graph is captured before any exists."""
    sampler = make_sampler(VOCAB, "cuda", max_num_sequences=3)
    rows = random_logits(len(SINGLE), VOCAB)
    mixes = [{"seed": index, "max_tokens": 6 + index, **params} for index, params in enumerate(SINGLE)]
    batch = StepInputs(logits=torch.zeros(4, VOCAB, device="cuda"), slots=ints([-1] * 4, "cuda"))
    out = sampler.make_outputs(4)
    graph = capture(sampler, batch, out)

    waiting, running, tokens = list(range(len(mixes))), {}, [[] for _ in mixes]
    while waiting or running:
        if waiting and sampler.num_free_slots:
            index = waiting.pop()
            running[index] = add(sampler, **mixes[index])
        order, size = list(running), len(running)
        batch.slots.copy_(ints([running[index].slots[0] for index in order] + [-1] * (4 - size), "cpu"))
        batch.logits[:size] = rows[order].cuda()
        graph.replay()
        assert out.counts.tolist() == [1] * size + [0] * (4 - size)
        for index, token, reason in zip(order, out.new_tokens.tolist(), out.finish_reasons.tolist(), strict=False):
            tokens[index].append(token)
            if reason:
                sampler.cancel(running.pop(index))
    assert tokens == [reference_tokens(row, params) for row, params in zip(rows, mixes, strict=True)]


def test_graph_reads_the_bitmask_and_rows_of_each_replay():
    sampler = make_sampler(8, "cuda")
    logits = torch.tensor([[0.0, 1, 2, 3, 4, 5, 6, 7], [7, 6, 5, 4, 3, 2, 1, 0]], device="cuda")
    batch = step_inputs(
        sampler, [add(sampler)], logits, logits_rows=ints([0], "cuda"), bitmask=ints([[-1], [-1]], "cuda")
    )
    out = sampler.make_outputs(1)
    graph = capture(sampler, batch, out)
    graph.replay()
    assert out.new_tokens.tolist() == [7]
    batch.logits_rows.fill_(1)
    batch.bitmask.copy_(allow([[1], [3, 5]], 8))
    graph.replay()
    assert out.new_tokens.tolist() == [3]


@pytest.mark.parametrize(
    "mixes",
    [[*MIXED_SETTINGS.values(), {"top_p": 0.9}], [{"top_k": 50, "top_p": 0.9}]],
    ids=["mixed", "plain"],
)
def test_nothing_but_update_requests_waits_for_the_device(backend, mixes):
    sampler = make_sampler(VOCAB, "cuda", backend=backend, max_seq_len=4096)
    rows = sum(params.get("best_of", 1) for params in mixes)
    logits, bitmask = random_logits(rows, VOCAB).cuda().bfloat16(), allow([range(1024)] * rows, VOCAB)
    slots, out, bias = (
        ints([-1] * rows, "cuda"),
        sampler.make_outputs(rows),
        torch.zeros(VOCAB, device="cuda"),
    )
    with no_sync():
        requests = [add(sampler, [7] * 2000, **{**params, "end_id": None}) for params in mixes]
        states = [
            sampler.sample_async(requests, logits),
            sampler.sample_async(requests, logits, bitmask=bitmask),
        ]
        other = add(sampler, [1, 2], embedding_bias=bias, prompt_logprobs=2)
        sampler.score_prompt(other, logits[:1])
        sampler.preempt(other)
        sampler.add_request(other)
        slots[:1].fill_(other.slots[0])
        sampler.step(StepInputs(logits=logits, slots=slots, host_slots=[*other.slots, *[-1] * (rows - 1)]), out)
        sampler.cancel(other)
    for state in states:
        sampler.update_requests(state)
    assert [len(tokens_of(request)) for request in requests] == [2] * len(mixes)
    assert out.counts.tolist() == [1] + [0] * (rows - 1)


def peak_bytes(call):
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    call()
    return torch.cuda.max_memory_allocated() - before


def test_step_allocates_nothing_and_sample_async_less_than_one_row():
    sampler = make_sampler(128_256, "cuda")
    requests = [add(sampler, **params) for params in SINGLE * 8]
    logits = torch.randn(len(requests), 128_256, dtype=torch.bfloat16, device="cuda")
    batch, out = step_inputs(sampler, requests, logits), sampler.make_outputs(len(requests))
    assert peak_bytes(lambda: sampler.step(batch, out)) == 0
    assert peak_bytes(lambda: sampler.sample_async(requests, logits)) < logits[0].nbytes


def test_state_for_1024_slots_of_8192_tokens_takes_at_most_150_mb_and_the_tables_of_counts():
    vocab, slots, tokens = 128_256, 1024, 8192
    table_of_counts = vocab // 8 + min(8 * tokens, 2 * vocab)
    taken = peak_bytes(lambda: make_sampler(vocab, "cuda", max_num_sequences=slots, max_seq_len=tokens))
    assert taken <= 150e6 + slots * table_of_counts


@pytest.mark.parametrize("num_streams", [1, 2])
def test_each_sampler_works_on_the_current_stream(backend, num_streams):
    """The logits are NaN until their own stream, kept busy, fills them: a launch on any other would fail."""
    rows = random_logits(len(SINGLE) + 1, VOCAB)
    plain = {"temperature": 0.001, "max_tokens": 2}
    source, lanes = rows.cuda(), []
    rows[-1, 5] = source[-1, 5] = 50
    for lane in range(num_streams):
        stream = torch.cuda.Stream()
        stream.wait_stream(torch.cuda.default_stream())
        mixes = [*({"seed": lane, **params, "min_tokens": 2, "max_tokens": 2} for params in SINGLE), plain]
        with torch.cuda.stream(stream):
            sampler = make_sampler(VOCAB, "cuda", backend=backend)
            lanes.append((stream, sampler, mixes, torch.full_like(source, torch.nan)))
    torch.cuda.synchronize()

    launched = []
    for stream, sampler, mixes, logits in lanes:
        with torch.cuda.stream(stream):
            torch.cuda._sleep(BUSY_CYCLES)
            logits.copy_(source)
            requests = [add(sampler, **params) for params in mixes]
            launched.append((requests, [sampler.sample_async(requests, logits) for _ in range(2)]))
    for (_, sampler, mixes, _), (requests, states) in zip(lanes, launched, strict=True):
        for state in states:
            sampler.update_requests(state)
        assert list(map(tokens_of, requests)) == [reference_tokens(*pair) for pair in zip(rows, mixes, strict=True)]


def test_update_requests_waits_for_its_own_step_alone():
    sampler = make_sampler(4, "cuda")
    request, logits = add(sampler), torch.eye(4, device="cuda")
    state = sampler.sample_async([request], logits[2:3])
    torch.cuda._sleep(50 * BUSY_CYCLES)
    later_work = torch.cuda.current_stream().record_event()
    sampler.update_requests(state)
    assert not later_work.query()
    assert tokens_of(request) == [2]


@pytest.mark.parametrize("prompt_length", [2000, 16_000, 17_000])  # on both sides of the size that gets pinned
def test_adding_and_launching_return_while_the_stream_is_busy(prompt_length):
    """torch's sync check cannot see a wait inside the driver, so this one watches the stream itself."""
    sampler = make_sampler(VOCAB, "cuda", max_seq_len=20_000)
    logits = random_logits(2, VOCAB).cuda()
    first = add(sampler, [1] * prompt_length)
    sampler.update_requests(sampler.sample_async([first], logits[:1]))
    second = Request([1] * prompt_length)
    torch.cuda._sleep(50 * BUSY_CYCLES)
    idle = torch.cuda.Event()
    idle.record()
    sampler.add_request(second)
    state = sampler.sample_async([first, second], logits)
    assert not idle.query()
    sampler.update_requests(state)
    assert tokens_of(second) == [logits[1].argmax().item()]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_pinned_bias_and_bitmask_count_as_they_were_at_the_call(dtype):
    sampler = make_sampler(VOCAB, "cuda")
    bias, bitmask = torch.zeros(VOCAB, dtype=dtype).pin_memory(), allow([[5, 7]], VOCAB).pin_memory()
    bias[7], logits = 1, torch.zeros(1, VOCAB, device="cuda")
    torch.cuda._sleep(10 * BUSY_CYCLES)
    request = add(sampler, embedding_bias=bias)
    state = sampler.sample_async([request], logits, bitmask=bitmask)
    bias[5] = 2
    bitmask.copy_(allow([[9]], VOCAB))
    sampler.update_requests(state)
    assert tokens_of(request) == [7]


def test_a_dropped_samplers_memory_outlives_its_steps_on_another_stream():
    torch.cuda.empty_cache()
    sampler, side = make_sampler(VOCAB, "cuda"), torch.cuda.Stream()
    request = add(sampler, logit_bias={7: 1.0})
    batch, out = step_inputs(sampler, [request], torch.zeros(1, VOCAB, device="cuda")), sampler.make_outputs(1)
    size = sampler.core.table.records.numel()
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        torch.cuda._sleep(30 * BUSY_CYCLES)
        sampler.step(batch, out)
    del sampler, request
    gc.collect()
    reused = [torch.zeros(size, dtype=torch.int32, device="cuda") for _ in range(4)]
    torch.cuda.synchronize()
    assert out.new_tokens.tolist() == [7]
    assert not any(map(torch.any, reused))


def test_collecting_a_sampler_with_a_step_in_flight_spoils_no_capture():
    sampler, logits = make_sampler(VOCAB, "cuda"), torch.zeros(1, VOCAB, device="cuda")
    sampler.sample_async([add(sampler)], logits)
    graph, gone = torch.cuda.CUDAGraph(), weakref.ref(sampler.core)
    with torch.cuda.graph(graph):
        del sampler
        gc.collect()
        logits += 1
    graph.replay()
    assert gone() is None
    assert (logits == 1).all()


def test_a_dropped_steps_results_overwrite_no_later_pinned_tensor():
    sampler = make_sampler(VOCAB, "cuda", max_num_sequences=1)
    request, logits = add(sampler), torch.zeros(1, VOCAB, device="cuda")
    torch.cuda._sleep(30 * BUSY_CYCLES)
    sampler.sample_async([request], logits)
    del sampler, request
    gc.collect()
    later = [
        torch.full((1 << bits,), -7, dtype=torch.int32, pin_memory=True) for bits in range(4, 14) for _ in range(4)
    ]
    torch.cuda.synchronize()
    assert all((tensor == -7).all() for tensor in later)
