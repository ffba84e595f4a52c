"""Fills Triton's cache from several processes. On one core the peers' kernels take longer than the benchmark."""

import multiprocessing
import time
from contextlib import suppress

import torch

from tests.benchmarks import peers
from tests.benchmarks.rows import Rows
from tests.benchmarks.workloads import WORKLOADS

SAME_KERNELS = {"verify-strict": "top-k-50", "penalties-top-k": "penalties"}
BUILT_FOR_EACH_BATCH = ("top-k-1000",)  # by tokenspeed
LARGEST_BATCH = 128  # larger ones take the same kernels
TIMEOUT_SECONDS = 90


def precompile(cells, logits_path, processes):
    jobs = {}
    for cell in cells:
        name = SAME_KERNELS.get(cell.workload, cell.workload)
        if name in BUILT_FOR_EACH_BATCH:
            jobs.setdefault((name, cell.vocab, cell.batch), set()).add((cell.batch, cell.dtype))
        elif WORKLOADS[name].width == 1 and WORKLOADS[name].has_peers:
            jobs.setdefault((name, cell.vocab), set()).add((min(cell.batch, LARGEST_BATCH), cell.dtype))
    if len(jobs) < 2 or processes < 2 or peers.library("vllm") is None:
        return
    slowest_first = sorted(jobs, key=lambda job: not WORKLOADS[job[0]].uses("top_p"))
    with multiprocessing.get_context("spawn").Pool(min(processes, len(jobs))) as pool:
        deadline = time.monotonic() + TIMEOUT_SECONDS
        for job in [pool.apply_async(_launch_once, (logits_path, *job[:2], jobs[job])) for job in slowest_first]:
            job.wait(max(deadline - time.monotonic(), 0))


def _launch_once(logits_path, name, vocab, shapes):
    rows, workload = Rows(logits_path, vocab, "cuda"), WORKLOADS[name]
    for batch, dtype in sorted(shapes):
        found = peers.routes(workload, rows.inputs(workload, "real", batch, dtype), rows.histories())
        for name, call in found.items():
            if peers.family(name) in ("vllm", "tokenspeed"):
                with suppress(Exception):  # the run itself reports a peer that fails
                    call()
    torch.cuda.empty_cache()
