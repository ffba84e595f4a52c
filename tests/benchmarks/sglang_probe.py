"""A second SGLang plug-in, for the benchmark. It gives the models recorded logits, and times whoever samples from them.

The benchmark and the scheduler share a working directory, and talk through a mapped file in it.
"""

import copy
import dataclasses
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch

from tests.benchmarks.in_engine import CALLS, device_microseconds
from tests.benchmarks.pairs import Replay
from trt_sampler.common.transfer import upload

PAIRS = Path("pairs.pt")
MOST_STEPS = 4096
_BOARD = np.dtype(
    [
        ("batch", "i8"),  # only steps of this size are timed
        ("profiles", "i8"),  # the next such step measures the device's time, and clears this
        ("gpu_us", "f8"),
        ("steps", "i8"),
        ("host_us", "f8", MOST_STEPS),
    ]
)


def open_board(mode):
    return np.memmap("board", _BOARD, mode, shape=1)[0]


def register():
    """The logits are replaced before trt_sampler sees the models, and the clock is put around it afterwards."""
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    HookRegistry.register("sglang.srt.managers.scheduler.Scheduler.init_target_memory_pool", replay, HookType.AFTER)
    HookRegistry.register("sglang.srt.managers.scheduler.Scheduler.init_overlap", start_clock, HookType.AFTER)


def after(owner, name, action):
    original = getattr(owner, name)

    def extended(*args, **kwargs):
        result = original(*args, **kwargs)
        action(result, *args)
        return result

    setattr(owner, name, extended)


def replay(_, scheduler):
    """A prompt's first token is where its request starts in the recording."""
    runner = scheduler.tp_worker.model_runner
    pool, device = runner.sampling_params_pool, torch.device(runner.device)
    starts = torch.zeros(len(pool.top_ks_host), dtype=torch.int64, device=device)

    def admit(_, requests):
        rows = np.array([(request.kv.req_pool_idx, request.origin_input_ids[0]) for request in requests])
        slots, places = upload(rows.T, device, torch.int64)
        starts[slots] = places

    def replacer(role, ahead):
        """`ahead` leads from the position of a row to that of the token which it predicts."""
        recording = Replay(PAIRS, role, runner.model_config.vocab_size, device)

        def replace(output, batch, selected=None):
            logits, size = output.next_token_logits, len(batch.req_pool_indices)
            positions = batch.positions if selected is None else batch.positions[selected]
            positions = positions if len(positions) == len(logits) else batch.seq_lens - 1
            places = positions.view(size, -1) + (starts[batch.req_pool_indices, None] + ahead)
            logits.copy_(recording.at(places.flatten()))

        return replace

    after(pool, "write", admit)
    target = replacer("target", 1)
    after(runner, "forward", lambda result, batch: target(result.logits_output, batch))
    if scheduler.draft_worker is not None:
        from sglang.srt.speculative.eagle_draft_extend_cuda_graph_runner import EAGLEDraftExtendCudaGraphRunner

        drafter, head = replacer("drafter", 2), scheduler.draft_worker.draft_worker.draft_runner
        after(head, "forward", lambda result, batch: drafter(result.logits_output, batch))
        after(EAGLEDraftExtendCudaGraphRunner, "execute", lambda output, _, *args: drafter(output, *args))
    torch.cuda.empty_cache()  # other engines share the GPU


def start_clock(_, scheduler):
    runner = scheduler.tp_worker.model_runner
    runner.sampling_pipeline = Clock(runner.sampling_pipeline, scheduler.draft_worker is not None)


class Clock:
    """Stands before a sampling pipeline. It times the verifications if there are drafts, and else the plain steps."""

    def __init__(self, pipeline, has_drafts):
        self._pipeline, self._board, self._seconds = pipeline, open_board("r+"), 0
        if has_drafts:
            from sglang.srt.speculative import eagle_worker_common

            self.sample, self._accept_tree = pipeline.sample, eagle_worker_common.accept_draft_tree
            eagle_worker_common.accept_draft_tree = self._accept

    def sample(self, output, batch, **options):
        size, info = len(batch.seq_lens), batch.sampling_info

        def arguments():
            """SGLang's code overwrites the logits, and keeps the penalties that it has worked out."""
            other, penalties = copy.copy(batch), info.penalties and info.penalties.for_another_launch()
            other.sampling_info = dataclasses.replace(info, penalties=penalties)
            return type(output)(next_token_logits=output.next_token_logits.clone()), other

        if self._is_profiled(size) and batch.forward_mode.is_decode():
            calls = [arguments() for _ in range(1 + 2 * CALLS)]
            self._profile(lambda: self._pipeline.sample(*calls.pop(), **options))
        return self._timed(self._pipeline.sample, closes=size)(output, batch, **options)

    def bind_verify(self, batch, rows):
        step = self._timed(self._pipeline.bind_verify)(batch, rows)
        adjust, commit = self._timed(step.adjust), self._timed(step.commit, closes=len(batch.seq_lens))
        return SimpleNamespace(needs_host_tree=step.needs_host_tree, watermark=None, adjust=adjust, commit=commit)

    def _accept(self, batch, *args, **kwargs):
        if self._is_profiled(len(batch.seq_lens)):
            self._profile(lambda: self._accept_tree(batch, *args, **kwargs))
        return self._timed(self._accept_tree)(batch, *args, **kwargs)

    def _is_profiled(self, size):
        return self._board["profiles"] and size == self._board["batch"]

    def _profile(self, call):
        call()  # compiles
        self._board["gpu_us"], self._board["profiles"] = device_microseconds(call), False

    def _timed(self, function, closes=None):
        """`closes` is the size of the batch, for the last call of its step."""

        def timed(*args, **kwargs):
            start = time.perf_counter()
            result = function(*args, **kwargs)
            self._seconds += time.perf_counter() - start
            if closes is not None:
                board, seconds, self._seconds = self._board, self._seconds, 0
                if closes == board["batch"] and (step := board["steps"]) < MOST_STEPS:
                    board["host_us"][step], board["steps"] = seconds * 1e6, step + 1
            return result

        return timed
