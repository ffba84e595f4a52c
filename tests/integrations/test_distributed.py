import math
from functools import partial

import pytest
import torch
import torch.distributed as dist

from tests.integrations.sharding import (
    BY_CANDIDATES,
    GATHERED,
    PROMPT,
    SCORES,
    VOCAB,
    WIDTHS,
    assert_same_reports,
    columns,
    generate,
    make_args,
    on_threads,
    report,
    run_gloo_rank,
    sharded,
    tied_model,
    whole,
)
from tests.support import add, forkserver, no_sync, step
from trt_sampler import StepInputs, StepOutputs, TorchSampler
from trt_sampler.integrations.distributed import ShardedSampler, broadcast_seed
from trt_sampler.layout import RowError


def assert_sharding_changes_nothing(run, args, widths=WIDTHS[4]):
    expected = whole(run, args)
    for actual, _ in sharded(run, args, widths):
        assert_same_reports(actual, expected)


def on_device(values, sampler):
    return torch.tensor(values, dtype=torch.int32, device=sampler.device)


@pytest.fixture(scope="module")
def gloo_results(tmp_path_factory):
    folder, context = tmp_path_factory.mktemp("gloo"), forkserver()
    ranks = [context.Process(target=run_gloo_rank, args=(rank, folder), daemon=True) for rank in range(4)]
    for rank in ranks:
        rank.start()
    try:
        for rank in ranks:
            rank.join(300)
            assert rank.exitcode == 0
    finally:
        for rank in ranks:
            rank.kill()
    return [torch.load(folder / f"{rank}.pt") for rank in range(4)]


@pytest.mark.parametrize("size", [2, 4])
def test_gloo_processes_give_the_unsharded_run(gloo_results, size):
    expected = whole(partial(generate, processor=True), make_args())
    for results in gloo_results:
        assert_same_reports(results[size]["sharded"], expected)


@pytest.mark.parametrize("size", [2, 4])
def test_gloo_processes_with_replicated_logits_agree(gloo_results, size):
    first, *others = (results[size] for results in gloo_results[-size:])
    assert {other["seed"] for other in others} == {first["seed"]}
    assert all(other["replicated"] == first["replicated"] for other in others)
    assert gloo_results[0][2]["seed"] != gloo_results[2][2]["seed"]


@pytest.mark.parametrize("seed", [0, -(2**63), 2**64 - 1])
def test_the_first_ranks_seed_arrives_whole(device, seed):
    ranks = on_threads(2, lambda rank: broadcast_seed(make_args(device, seed=5 if rank.rank else seed), rank))
    assert [args.seed for args in ranks] == [seed, seed]


@pytest.mark.parametrize("names", [BY_CANDIDATES, GATHERED], ids=["candidates", "gathered"])
def test_a_batch_of_one_kind_gives_the_unsharded_run(device, names):
    assert_sharding_changes_nothing(partial(generate, names=names), make_args(device))


@pytest.mark.parametrize("size", [2, 4])
def test_a_mixed_batch_gives_the_unsharded_run(device, size):
    assert_sharding_changes_nothing(partial(generate, processor=True), make_args(device), WIDTHS[size])


@pytest.mark.parametrize("acceptance", ["strict", "auto", "block", "relaxed"])
def test_drafts_give_the_unsharded_run(device, acceptance):
    def draft(request):
        """The target's two best tokens as a tree, or its best and a stray one as a chain."""
        logits = tied_model(request.row_prefixes())[0].float()
        best = logits.sort(descending=True, stable=True).indices[:2].tolist()
        if request.params.top_k == 5:
            request.draft_ids, request.draft_parents = best[::-1], [-1, -1]
        else:
            request.draft_ids = [best[0], 9, 10][: 1 + request.outputs[0].num_tokens % 3]
            request.draft_probs = logits.softmax(0).expand(len(request.draft_ids), -1).to(device)

    run = partial(generate, names=["greedy", "temperature", "history", "top_p", "filters"], drafter=draft)
    assert_sharding_changes_nothing(run, make_args(device, acceptance=acceptance))


def test_a_bad_row_or_a_bitmask_acts_on_every_rank(device):
    logits = tied_model([[row] for row in range(6)]).to(device)
    logits[0, 71], logits[1], logits[2, :100], logits[3, 200] = math.nan, -math.inf, -math.inf, math.inf
    bitmask = torch.full((6, 7), -1, dtype=torch.int32)
    bitmask[4, 1:], bitmask[5, :6] = 0, 0

    def run(sampler, view):
        requests = [add(sampler, top_p=0.9 if row in (3, 5) else 1, **SCORES) for row in range(6)]
        step(sampler, requests, view(logits), bitmask=bitmask)
        assert [request.error is None for request in requests] == [False, False, True, False, True, True]
        return [report(request) for request in requests]

    assert_sharding_changes_nothing(run, make_args(device))


def test_a_prompt_is_scored_as_if_whole(device):
    def run(sampler, view):
        request = add(sampler, PROMPT, prompt_logprobs=2)
        sampler.score_prompt(request, view(tied_model([[row] for row in range(4)]).to(device)))
        return request.prompt_top_logprobs[1:]

    expected = whole(run, make_args(device))
    assert [actual for actual, _ in sharded(run, make_args(device))] == [expected] * 4


def test_a_step_without_host_slots_serves_candidates_and_fails_the_rest(device):
    logits = tied_model([[row] for row in range(12)]).to(device)

    def run(sampler, view):
        settings = [
            BY_CANDIDATES["filters"],
            {"logprobs": 4},
            *(GATHERED[n] for n in ("top_p", "processed", "kept_ids")),
        ]
        slots = [add(sampler, **each).slots[0] for each in settings]
        drafts = logits[::2].argmax(1, keepdim=True).int()
        full = sampler.make_outputs(6, num_drafts=1)
        out = StepOutputs(new_tokens=full.new_tokens, status=full.status, scores=full.scores, num_top=full.num_top)
        sampler.step(StepInputs(logits=view(logits), slots=on_device([*slots, -1], sampler), draft_ids=drafts), out)
        emitted = [0, 2, 3]
        served = (out.new_tokens[:2], out.logprobs[emitted], out.ranks[emitted], out.top_ids[emitted, :4])
        return served, out.errors.tolist(), out.counts.tolist()

    expected, _, _ = whole(run, make_args(device))
    for (served, errors, counts), _ in sharded(run, make_args(device)):
        torch.testing.assert_close(served, expected, atol=1e-4, rtol=0)
        assert errors == [0, 0, *[RowError.NEEDS_GATHER] * 3, 0]
        assert counts[1:] == [2, 0, 0, 0, 0]


@pytest.mark.parametrize(
    ("settings", "bytes_a_row"),
    [
        ({}, [24]),
        ({"temperature": 0.8}, [24]),
        ({"top_k": 50, "top_p": 0.9}, [408]),
        ({"top_k": 50, "top_p": 0.9, "logprobs": 5}, [408, 60, 4]),
        ({"top_p": 0.9}, [32_064]),
    ],
    ids=["greedy", "temperature", "top_k", "logprobs", "gathered"],
)
def test_bytes_that_a_rank_sends(device, settings, bytes_a_row):
    """The figures of docs/tensor-parallel.md. An all-gather would send the shard itself."""
    logits = torch.randn(2, 128_256, generator=torch.Generator().manual_seed(0)).to(device, torch.bfloat16)

    def run(sampler, view):
        step(sampler, [add(sampler, **settings) for _ in logits], view(logits))
        return view(logits).nbytes

    for shard_bytes, sent in sharded(run, make_args(device, vocab_size=128_256), [16_032] * 8):
        assert (sent, shard_bytes) == ([2 * size for size in bytes_a_row], 2 * 32_064)


def test_only_the_rows_that_need_it_are_gathered():
    def run(sampler, view):
        requests = [add(sampler, top_p=top_p) for top_p in (1, 0.9, 1, 1)]
        step(sampler, requests, view(torch.zeros(4, VOCAB)))

    assert sharded(run, make_args(), WIDTHS[2])[0][1] == [4 * 24, 102 * 4]


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda rank: (make_args(), 100, {}), "less than vocab_size=203"),
        (lambda rank: (make_args(max_seq_len=32 + rank), 102, {}), r"ranks \[1\] have other Args"),
        (lambda rank: (make_args(), 102, {"max_top_k": 1025}), r"max_top_k must be in \[2, 1024\]"),
        (lambda rank: (make_args(backend="flashinfer"), 102, {}), "backend"),
    ],
)
def test_a_wrong_set_up_raises_on_every_rank(build, message):
    def work(collective):
        args, width, options = build(collective.rank)
        with pytest.raises(ValueError, match=message):
            ShardedSampler(args, width, group=collective, **options)

    on_threads(2, work)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"logits": torch.zeros(1, 50)}, "this rank's 10[12] columns"),
        ({"vocab_offset": 7}, "vocab_offset"),
        ({"host_slots": [0, 1]}, "host_slots must list the 1 slots"),
        (
            {
                "logits": torch.zeros(2, 107),
                "draft_ids": torch.zeros(1, 1, dtype=torch.int32),
                "draft_probs": torch.ones(1, 1, VOCAB),
            },
            "give StepInputs.host_slots",
        ),
    ],
)
def test_a_wrong_step_raises_before_any_exchange(fields, message):
    def run(sampler, view):
        batch = StepInputs(**{"logits": torch.zeros(1, 107), "slots": on_device([0], sampler), **fields})
        with pytest.raises(ValueError, match=message):
            sampler.step(batch, sampler.make_outputs(1, num_drafts=batch.num_nodes - 1))

    assert [sent for _, sent in sharded(run, make_args(), WIDTHS[2])] == [[], []]


@pytest.mark.gpu
def test_a_step_never_waits_for_the_device():
    logits = tied_model([[row] for row in range(3)]).cuda()
    samplers = on_threads(2, lambda rank: ShardedSampler(make_args("cuda"), WIDTHS[2][rank.rank], group=rank))

    def launch(rank):
        sampler = samplers[rank.rank]
        requests = [add(sampler, top_k=top_k, **SCORES) for top_k in (1, 5, 100)]
        return sampler.sample_async(requests, columns(logits, WIDTHS[2], rank.rank))

    with no_sync():
        first, second = on_threads(2, launch)
    assert first.new_tokens.equal(second.new_tokens)


@pytest.mark.gpu
def test_a_graph_with_nccl_gives_the_unsharded_run(monkeypatch):
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    logits = tied_model([[0], [1]]).cuda()

    def prepare(sampler):
        slots = [add(sampler, **BY_CANDIDATES[name]).slots[0] for name in ("temperature", "filters")]
        out = sampler.make_outputs(2)
        launch = partial(sampler.step, StepInputs(logits=logits, slots=on_device(slots, sampler)), out)
        launch()
        return launch, out

    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    graph = torch.cuda.CUDAGraph()
    try:
        launch, out = prepare(ShardedSampler(make_args("cuda"), VOCAB))
        launch_whole, expected = prepare(TorchSampler(make_args("cuda")))
        torch.cuda.synchronize()
        with torch.cuda.graph(graph, capture_error_mode="thread_local"):
            launch()
        for _ in range(3):
            graph.replay()
            launch_whole()
            assert out.new_tokens.equal(expected.new_tokens)
            torch.testing.assert_close(out.logprobs, expected.logprobs, atol=1e-4, rtol=0)
    finally:
        graph.reset()  # NCCL waits for the graphs that use it
        dist.destroy_process_group()
