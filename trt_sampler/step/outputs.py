"""A step's outputs as parts of one buffer, so that one allocation makes them and one copy brings them to the host."""

import math
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Generic, TypeVar

import numpy as np
import torch
from torch import Tensor

from trt_sampler.layout import BeamColumn, ScoreColumn, StatusRow
from trt_sampler.step.tensors import StepOutputs

Outputs = TypeVar("Outputs")
Shapes = dict[str, tuple[int, ...]]

_MOST_STEPS, _MOST_INTS = 64, 1 << 18  # of one allocation for several steps


class OutputLayout(Generic[Outputs]):
    """Where each output lies in a buffer of `size` int32.

    make:      takes the outputs by name.
    shapes:    vectors and tables.
    dtypes:    of the outputs that are not int32.
    alignment: of each output, in int32.
    """

    def __init__(
        self,
        make: Callable[..., Outputs],
        shapes: Shapes,
        dtypes: dict[str, torch.dtype] | None = None,
        alignment: int = 1,
    ) -> None:
        self._make, self.size = make, 0
        self._parts = []  # each one's name, dtype, shape, strides and start, the last two in its own elements
        for name, shape in shapes.items():
            dtype = (dtypes or {}).get(name, torch.int32)
            strides = (max(shape[1], 1), 1) if len(shape) == 2 else (1,)
            self._parts.append((name, dtype, shape, strides, 4 * self.size // dtype.itemsize))
            self.size += (math.prod(shape) * dtype.itemsize + 4 * alignment - 1) // (4 * alignment) * alignment

    def allocate(self, device: torch.device) -> tuple[Tensor, Outputs]:
        buffer = torch.empty(self.size, dtype=torch.int32, device=device)
        return buffer, self.view(buffer)

    def allocate_several(self, device: torch.device, steps: int) -> list[Outputs]:
        """For this many steps, or for fewer if they are large, at a fraction of the cost of each alone."""
        steps = min(steps, _MOST_STEPS, _MOST_INTS // max(self.size, 1))
        if steps <= 1:
            return [self.allocate(device)[1]]
        with torch.inference_mode(False):  # a later step may be outside it
            buffer = torch.empty(steps * self.size, dtype=torch.int32, device=device)
            series = {
                name: buffer.view(dtype)
                .as_strided((steps, *shape), (4 * self.size // dtype.itemsize, *strides), start)
                .unbind()
                for name, dtype, shape, strides, start in self._parts
            }
        return [self._make(**{name: each[step] for name, each in series.items()}) for step in range(steps)]

    def view(self, buffer: Tensor) -> Outputs:
        parts = {}
        for name, dtype, shape, strides, start in self._parts:
            parts[name] = (buffer if dtype is torch.int32 else buffer.view(dtype)).as_strided(shape, strides, start)
        return self._make(**parts)

    def split(self, host: np.ndarray) -> dict[str, np.ndarray]:
        """The outputs in a copy of the buffer, if all are int32."""
        return {name: host[start : start + math.prod(shape)].reshape(shape) for name, _, shape, _, start in self._parts}


def new_step_layout(
    size: int, nodes: int, scores: bool, num_top: int, num_named: int, num_kept: int, beams: bool
) -> OutputLayout[StepOutputs]:
    shapes: Shapes = {"new_tokens": (size,), "status": (len(StatusRow), size)}
    if nodes > 1:
        shapes["accepted_tokens"] = shapes["accepted_nodes"] = (size, nodes)
    if scores:
        shapes["scores"] = (size * nodes, int(ScoreColumn.TOP) + 2 * num_top + num_named)
    if num_kept:
        shapes["kept_ids"] = (size * nodes, num_kept)
    if beams:
        shapes["beams"] = (size, len(BeamColumn))
    return OutputLayout(partial(StepOutputs, num_top=num_top), shapes)


step_layout = lru_cache(maxsize=4096)(new_step_layout)
