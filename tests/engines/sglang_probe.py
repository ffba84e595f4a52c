"""A second SGLang plug-in, for the benchmark. It puts SGLang's own sampler beside ours, and times the one in use.

The benchmark and the scheduler share a working directory, and talk through a mapped file in it.
"""

import dataclasses
import time

import numpy as np
import torch

SIDES = ("stock", "ours")
LOGITS_FILE = "logits.pt"
MOST_STEPS = 4096
_REPLAYS = 10
_CYCLES_A_SECOND = 2e9
_BOARD = np.dtype(
    [
        ("side", "i8"),  # an index into SIDES
        ("batch", "i8"),  # only steps of this size are timed
        ("wants_replay", "i8"),  # the next such step measures the device's time, and clears this
        ("device_us", "f8"),
        ("device_waited", "i8"),  # for the host, so that `device_us` is too high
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
        if is_timed and board["wants_replay"]:
            board["device_us"], board["device_waited"] = self._replay(sampler, type(output), logits, info, *arguments)
            board["wants_replay"] = False

        # Dummy weights give flat logits, on which either sampler is far slower than it is in practice.
        output.next_token_logits.copy_(logits)
        start = time.perf_counter()
        tokens = sampler(output, info, *arguments)
        seconds = time.perf_counter() - start
        if is_timed and (step := board["steps"]) < MOST_STEPS:
            board["host_us"][step], board["steps"] = seconds * 1e6, step + 1
        return tokens

    def _replay(self, sampler, output_type, logits, *arguments):
        """The device's microseconds a call, with all calls queued ahead of it, and whether it waited all the same."""

        def fresh_outputs():  # SGLang's sampler overwrites its logits
            return [output_type(next_token_logits=logits.clone()) for _ in range(_REPLAYS)]

        def queue(outputs):
            start = time.perf_counter()
            for output in outputs:
                sampler(output, *arguments)
            return time.perf_counter() - start

        queue(fresh_outputs())  # compiles and allocates
        seconds = queue(fresh_outputs())
        if not self._on_gpu:
            return seconds * 1e6 / _REPLAYS, False
        outputs = fresh_outputs()
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        torch.cuda.synchronize()
        torch.cuda._sleep(int((0.005 + 3 * seconds) * _CYCLES_A_SECOND))
        start.record()
        queue(outputs)
        end.record()
        waited = start.query()
        end.synchronize()
        return start.elapsed_time(end) * 1e3 / _REPLAYS, waited
