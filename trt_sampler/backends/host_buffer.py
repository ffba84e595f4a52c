"""Brings a step's results from the GPU to the host, without waiting for later steps."""

import numpy as np
import torch
from torch import Tensor

from trt_sampler.backends.launcher import Launcher

# The memory of host buffers that were dropped with a copy on its way, by the event that follows the copy.
_ABANDONED: dict[torch.cuda.Event, Tensor] = {}


class CudaHostBuffer:
    """Pinned memory for one step's results, with the event that says they have arrived."""

    def __init__(self, size: int, device: torch.device) -> None:
        self._is_due = False
        for arrived in [arrived for arrived in list(_ABANDONED) if arrived.query()]:
            _ABANDONED.pop(arrived, None)
        self._memory = torch.zeros(size, dtype=torch.int32, device="cpu", pin_memory=True)
        self._array = self._memory.numpy()
        self._arrived = torch.cuda.Event()
        self._arrived.record(torch.cuda.current_stream(device))  # torch makes the event when it is first recorded
        launcher, self._address = Launcher(device.index), self._memory.data_ptr()
        self._post = launcher.bind(launcher.extension.post, self._arrived.cuda_event)

    def post(self, buffer: Tensor) -> None:
        self._is_due = True
        self._post(self._address, buffer)

    def collect(self) -> np.ndarray:
        self._arrived.synchronize()
        self._is_due = False
        return self._array

    def __del__(self) -> None:
        # torch does not know of the copy, and would hand the memory out again while it is still on its way.
        # Waiting for it would spoil any graph capture during which the garbage collector comes here.
        if self._is_due:
            _ABANDONED[self._arrived] = self._memory
