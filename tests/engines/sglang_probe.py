"""A second SGLang plug-in, for the benchmark. It puts SGLang's own sampler beside ours, and times the one in use.

The benchmark and the scheduler share a working directory, and talk through a mapped file in it.
"""

import dataclasses
import time

import numpy as np
import torch

from tests.benchmarks.in_engine import CALLS, device_microseconds

SIDES = ("stock", "ours")
LOGITS_FILE = "logits.pt"
MOST_STEPS = 4096
_BOARD = np.dtype(
    [
        ("side", "i8"),  # an index into SIDES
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
    from sglang.srt.plugins.hook_registry import HookRegistry

    HookRegistry.register("sglang.srt.layers.sampler.create_sampler", lambda ours: BothSamplers(ours))


class BothSamplers:
    def __init__(self, ours):
        from sglang.srt.layers.sampler import Sampler
        from sglang.srt.runtime_context import get_context, get_device

        from trt_sampler.integrations.sglang.sampler import FusedSampler

        assert type(ours) is FusedSampler, f"--sampling-backend trt_sampler gave a {type(ours)}"
        device = get_device().device
        self._on_gpu = device == "cuda"
        # SGLang's sampler looks at the backend's name in every step, and ours never does.
        get_context().override("benchmark", sampling_backend="flashinfer" if self._on_gpu else "pytorch")
        self._samplers = {"stock": Sampler(), "ours": ours}
        self._logits = torch.load(LOGITS_FILE).to(device).float()
        self._board = open_board("r+")

    def __call__(self, output, info, *arguments):
        board, batch = self._board, len(output.next_token_logits)
        side = SIDES[board["side"]]
        sampler, logits, is_timed = self._samplers[side], self._logits[:batch], batch == board["batch"]
        if side == "stock" and not self._on_gpu:  # its seeded draw needs a compiled kernel that a dry run lacks
            info = dataclasses.replace(info, sampling_seeds=None)
        if is_timed and board["profiles"]:
            # SGLang's sampler overwrites its logits.
            outputs = [type(output)(next_token_logits=logits.clone()) for _ in range(1 + 2 * CALLS)]
            sampler(outputs.pop(), info, *arguments)  # compiles
            board["gpu_us"] = device_microseconds(lambda: sampler(outputs.pop(), info, *arguments))
            board["profiles"] = False

        output.next_token_logits.copy_(logits)
        start = time.perf_counter()
        tokens = sampler(output, info, *arguments)
        seconds = time.perf_counter() - start
        if is_timed and (step := board["steps"]) < MOST_STEPS:
            board["host_us"][step], board["steps"] = seconds * 1e6, step + 1
        return tokens
