"""A worker for the benchmark. It keeps vLLM's samplers beside ours, and times the one in use."""

import time
from functools import cache

import torch
from vllm.v1.outputs import LogprobsTensors
from vllm.v1.worker import gpu_worker
from vllm.v1.worker.gpu.sample.output import SamplerOutput

from tests.benchmarks.in_engine import device_microseconds
from tests.engines.vllm_comparison import Calling
from trt_sampler.integrations.vllm import install


class Worker(gpu_worker.Worker):
    def load_model(self, **options):
        super().load_model(**options)
        runner = self.model_runner
        stock = runner.sampler, runner.rejection_sampler
        install(self)
        self.board = board = Board(stock, (runner.sampler, runner.rejection_sampler))
        runner.sampler = Calling(lambda *args: board.call(0, *args), runner.sampler)
        runner.sampler.add_request = lambda *args: board.admit("add_request", *args)
        runner.sampler.apply_staged_writes = lambda: board.admit("apply_staged_writes")
        if runner.rejection_sampler is not None:
            runner.rejection_sampler = Calling(lambda *args: board.call(1, *args), runner.rejection_sampler)


class Board:
    def __init__(self, stock, ours):
        self._states, self._device = stock[0].sampling_states, stock[0].req_states.device
        self.engine = ours[0].engine
        self._sides = {"stock": stock, "ours": ours, "free": (Calling(self._free, stock[0]), None)}
        self._ready, self._logits = cache(self._make_ready), None
        self.start("ours", 0, False)

    def prepare(self, logits):
        self._logits = logits.to(self._device)

    def start(self, side, rows, profiles):
        """Only steps of this many rows are timed."""
        self._samplers, self._rows, self._profiles, self._admitted = self._sides[side], rows, profiles, False
        self.host_us, self.gpu_us, self.admission_us, self.admitting_steps = [], None, 0, 0
        self.starts = []  # of the timed steps, in seconds

    def admit(self, method, *args):
        start = time.perf_counter()
        getattr(self._samplers[0], method)(*args)
        self.admission_us += (time.perf_counter() - start) * 1e6
        self._admitted = True

    def call(self, which, logits, *args):
        sampler, rows = self._samplers[which], len(logits)
        logits = logits if self._logits is None else self._logits[:rows]
        start = time.perf_counter()
        output = sampler(logits, *args)
        microseconds = (time.perf_counter() - start) * 1e6
        if self._admitted:
            self.admission_us += microseconds
            self.admitting_steps, self._admitted = self.admitting_steps + 1, False
        elif rows == self._rows:
            self.host_us.append(microseconds)
            self.starts.append(start)
            if self._profiles and self.gpu_us is None:
                self.gpu_us = device_microseconds(lambda: sampler(logits, *args))
        return output

    def _free(self, logits, batch):
        return self._ready(len(logits), int(self._states.num_logprobs[batch.idx_mapping_np[0]]))

    def _make_ready(self, rows, logprobs):
        ones = torch.ones(rows, dtype=torch.int32, device=self._device)
        ids = torch.arange(1 + logprobs, device=self._device).clamp(min=1).repeat(rows, 1)
        scores = LogprobsTensors(ids, -ids.float(), ones.long()) if logprobs >= 0 else None
        return SamplerOutput(ones.long()[:, None], scores, None, ones, torch.zeros_like(ones))
