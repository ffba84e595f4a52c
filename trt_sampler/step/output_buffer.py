"""A step's outputs as parts of one buffer, so that one copy brings all of them to the host."""

import math
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from trt_sampler.layout import BeamColumn, ScoreColumn, StatusRow
from trt_sampler.step.tensors import StepOutputs


class OutputBuffer:
    """Where each wanted field of `StepOutputs` lies in the buffer."""

    def __init__(
        self, size: int, nodes: int, scores: bool, num_top: int, num_named: int, num_kept: int, beams: bool
    ) -> None:
        self._num_top = num_top
        self._shapes: dict[str, tuple[int, ...]] = {"new_tokens": (size,), "status": (len(StatusRow), size)}
        if nodes > 1:
            self._shapes["accepted_tokens"] = self._shapes["accepted_nodes"] = (size, nodes)
        if scores:
            self._shapes["scores"] = (size * nodes, ScoreColumn.TOP + 2 * num_top + num_named)
        if num_kept:
            self._shapes["kept_ids"] = (size * nodes, num_kept)
        if beams:
            self._shapes["beams"] = (size, len(BeamColumn))
        self._parts = []
        self.size = 0
        for name, shape in self._shapes.items():
            strides = (max(shape[1], 1), 1) if len(shape) == 2 else (1,)
            self._parts.append((name, shape, strides, self.size, self.size + math.prod(shape)))
            self.size += math.prod(shape)

    def allocate(self, device: torch.device) -> tuple[Tensor, StepOutputs]:
        buffer = torch.empty(self.size, dtype=torch.int32, device=device)
        views = {name: buffer.as_strided(shape, strides, start) for name, shape, strides, start, _ in self._parts}
        return buffer, StepOutputs(num_top=self._num_top, **views)

    def split(self, host: np.ndarray) -> dict[str, np.ndarray]:
        return {name: host[start:end].reshape(shape) for name, shape, _, start, end in self._parts}


output_buffer = lru_cache(maxsize=4096)(OutputBuffer)
