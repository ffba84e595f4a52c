"""A step's outputs as parts of one buffer, so that one copy brings all of them to the host."""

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
        shapes: dict[str, tuple[int, int]] = {"status": (len(StatusRow), size)}
        if nodes > 1:
            shapes["accepted_tokens"] = shapes["accepted_nodes"] = (size, nodes)
        if scores:
            shapes["scores"] = (size * nodes, ScoreColumn.TOP + 2 * num_top + num_named)
        if num_kept:
            shapes["kept_ids"] = (size * nodes, num_kept)
        if beams:
            shapes["beams"] = (size, len(BeamColumn))
        self._num_top, self._num_entries = num_top, size
        self._tables = []  # they follow `new_tokens`
        self.size = size
        for name, (height, width) in shapes.items():
            self._tables.append((name, (height, width), (max(width, 1), 1), self.size, self.size + height * width))
            self.size += height * width

    def allocate(self, device: torch.device) -> tuple[Tensor, StepOutputs]:
        buffer = torch.empty(self.size, dtype=torch.int32, device=device)
        out = StepOutputs(new_tokens=buffer.as_strided((self._num_entries,), (1,)), num_top=self._num_top)
        for name, shape, strides, start, _ in self._tables:
            setattr(out, name, buffer.as_strided(shape, strides, start))
        return buffer, out

    def split(self, host: np.ndarray) -> dict[str, np.ndarray]:
        parts = {"new_tokens": host[: self._num_entries]}
        for name, shape, _, start, end in self._tables:
            parts[name] = host[start:end].reshape(shape)
        return parts


output_buffer = lru_cache(maxsize=4096)(OutputBuffer)
