"""Runs that are made once whole and once in shards, and the program of a gloo rank."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import torch
import torch.distributed as dist

from tests.support import add, decode, toy_model
from trt_sampler import Request, SamplingParams, TorchSampler
from trt_sampler.integrations.distributed import ShardedSampler, broadcast_seed

VOCAB = 203
# Uneven and unaligned. In the second, one shard is narrower than top_k, and the last is all padding.
WIDTHS = {2: [101, 107], 4: [70, 3, 137, 6]}
PROMPT = [5, 150, 5, 71]
SCORES = {"logprobs": 4, "logprob_token_ids": [0, 71, 202], "return_entropy": True}

BY_CANDIDATES = {
    "greedy": {"logprobs_mode": "tempered", **SCORES},
    "temperature": {"temperature": 1.3, "logprobs_mode": "tempered", **SCORES},
    "filters": {"temperature": 0.9, "top_k": 12, "top_p": 0.9, "min_p": 0.02, "top_p_decay": 0.9, **SCORES},
    "top_k_off": {"top_k": VOCAB, "top_p": 1, "logprobs": 0},
    "history": {"top_k": 5, "repetition_penalty": 2.0, "no_repeat_ngram_size": 1, "logit_bias": {72: 9.0}},
    "one_shard_allowed": {"temperature": 1.0, "allowed_token_ids": [70, 72], "end_id": 72, "min_tokens": 2},
    "forced": {"temperature": 1.0, "forced_token_ids": [202, 71], "bad_token_ids": [71], **SCORES},
    "thinking": {"top_k": 3, "thinking_token_budget": 1, "thinking_start_ids": [71], "thinking_end_ids": [0, 150]},
    "loops": {"logit_bias": {5: 20.0}, "repetition_detection": {"max_pattern_size": 1, "min_count": 3}},
    "dry": {"logit_bias": {5: 20.0}, "dry_multiplier": 30.0, "dry_allowed_length": 1},
    "watermark": {"temperature": 1.0, "watermark_key": 7, "watermark_context": 1},
    "best_of": {"temperature": 2.0, "n": 2, "best_of": 3, "logprobs_mode": "tempered"},
}
GATHERED = {
    "top_p": {"top_p": 0.8, **SCORES},
    "min_p": {"min_p": 0.05},
    "decay": {"top_p": 1.0, "top_p_decay": 0.5},
    "top_n_sigma": {"top_k": 12, "top_n_sigma": 1.0},
    "band": {"top_k": 12, "typical_p": 0.7, "xtc_probability": 0.5},
    "large_k": {"top_k": 100, "temperature": 3.0},
    "processed": {"top_k": 5, "logprobs_mode": "processed", **SCORES},
    "kept_ids": {"top_k": 5, "return_kept_ids": True},
    "beams": {"use_beam_search": True, "n": 2, "beam_width_array": [2, 3], "logprobs": 2},
}
SETTINGS = {**BY_CANDIDATES, **GATHERED}


def make_args(device="cpu", **args):
    limits = {"max_num_sequences": 40, "max_seq_len": 32, "max_beam_width": 3, "max_draft_len": 3, "seed": 1}
    return TorchSampler.Args(**{"vocab_size": VOCAB, "device": device, **limits, **args})


def tied_model(prefixes):
    """Rounded to halves, so that ties cross the shards."""
    return (toy_model(VOCAB)(prefixes) * 2).round().div(2).bfloat16()


def columns(logits, widths, rank):
    """A rank's view of the logits. Padding is NaN, which fails any row that reads it."""
    padded = torch.nn.functional.pad(logits, (0, sum(widths) - logits.shape[1]), value=torch.nan)
    return padded.split(widths, 1)[rank]


def report(request):
    fields = ("token_ids", "finish_reason", "ranks", "kept_sets")
    numbers = ("logprobs", "top_logprobs", "named_logprobs", "entropies", "cumulative_logprob")
    exact = [[repr(getattr(output, name)) for name in fields] for output in request.outputs]
    order = [list(top) for output in request.outputs for top in output.top_logprobs or ()]
    close = [{name: getattr(output, name) for name in numbers} for output in request.outputs]
    return (request.error, exact, order), close


def assert_same_reports(actual, expected):
    assert [exact for exact, _ in actual] == [exact for exact, _ in expected]
    torch.testing.assert_close([close for _, close in actual], [close for _, close in expected], atol=1e-4, rtol=0)


def generate(sampler, view, names=tuple(SETTINGS), *, processor=False, drafter=None):
    """Reports on requests with these settings, in one batch. `view` cuts the logits down to the sampler's."""
    requests = [add(sampler, PROMPT, max_tokens=4 + at % 3, **SETTINGS[name]) for at, name in enumerate(names)]
    if processor:
        params = SamplingParams(top_k=8, max_tokens=4, **SCORES)
        requests.append(Request(PROMPT, params, logits_processors=[lambda ids, row: row.roll(ids[-1])]))
        sampler.add_request(requests[-1])
    decode(sampler, requests, lambda prefixes: view(tied_model(prefixes).to(sampler.device)), drafter)
    return [report(request) for request in requests]


class ThreadRank:
    """One of several ranks in a process. They share a stream, so the barrier orders their kernels too."""

    def __init__(self, rank, barrier, board):
        self.rank, self._barrier, self._board = rank, barrier, board
        self.sent = []

    def stack(self, tensor):
        self.sent.append(tensor.nbytes)
        self._board[self.rank] = tensor
        self._barrier.wait()
        stacked = torch.stack(self._board)
        self._barrier.wait()
        return stacked


def on_threads(size, work):
    """What `work(collective)` returns on each rank."""
    barrier, board = threading.Barrier(size, timeout=120), [None] * size

    def run(rank):
        try:
            return work(ThreadRank(rank, barrier, board))
        except BaseException:
            barrier.abort()
            raise

    with ThreadPoolExecutor(size) as threads:
        futures = [threads.submit(run, rank) for rank in range(size)]
    futures.sort(key=lambda future: isinstance(future.exception(), threading.BrokenBarrierError))
    return [future.result() for future in futures]


def whole(run, args):
    return run(TorchSampler(args), lambda logits: logits)


def sharded(run, args, widths=WIDTHS[4], **options):
    """For each rank, what `run(sampler, view)` returns and the sizes of what it sent."""

    def work(collective):
        sampler = ShardedSampler(args, widths[collective.rank], group=collective, **options)
        collective.sent.clear()
        return run(sampler, partial(columns, widths=widths, rank=collective.rank)), collective.sent

    return on_threads(len(widths), work)


def run_gloo_rank(rank, folder):
    """All four ranks run together, and then as two groups of two."""
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=(folder / "store").as_uri(), rank=rank, world_size=4)
    pairs = [dist.new_group([0, 1]), dist.new_group([2, 3])]
    results = {}
    for size, group in ((4, None), (2, pairs[rank // 2])):
        widths, place = WIDTHS[size], rank % size
        sharded = ShardedSampler(make_args(seed=1 + place), widths[place], group=group)
        replicated = TorchSampler(broadcast_seed(make_args(seed=None), group))
        results[size] = {
            "sharded": generate(sharded, lambda x, w=widths, p=place: columns(x, w, p), processor=True),
            "replicated": generate(replicated, lambda x: x, ["temperature"]),
            "seed": replicated.seed,
        }
    torch.save(results, folder / f"{rank}.pt")
    dist.destroy_process_group()
