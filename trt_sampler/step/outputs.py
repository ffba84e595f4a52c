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
        self._make, self.names, self.size = make, tuple(shapes), 0
        self._parts = []  # each one's name, dtype, shape, strides and start, the last two in its own elements
        for name, shape in shapes.items():
            dtype = (dtypes or {}).get(name, torch.int32)
            strides = (max(shape[1], 1), 1) if len(shape) == 2 else (1,)
            self._parts.append((name, dtype, shape, strides, 4 * self.size // dtype.itemsize))
            self.size += (math.prod(shape) * dtype.itemsize + 4 * alignment - 1) // (4 * alignment) * alignment

    def allocate(self, device: torch.device) -> tuple[Tensor, Outputs]:
        buffer = torch.empty(self.size, dtype=torch.int32, device=device)
        return buffer, self.view(buffer)

    def allocate_several(self, device: torch.device, steps: int) -> list[tuple[Outputs, tuple[Tensor, ...]]]:
        """The outputs of this many steps, or of fewer if they are large, each also as a tuple in the layout's order."""
        steps = min(steps, _MOST_STEPS, _MOST_INTS // max(self.size, 1))
        series: list[tuple[Tensor, ...]]
        if steps <= 1:  # views would take longer
            series = [(torch.empty(shape, dtype=dtype, device=device),) for _, dtype, shape, _, _ in self._parts]
        else:
            with torch.inference_mode(False):  # a later step may be outside it
                buffer = torch.empty(steps, self.size, dtype=torch.int32, device=device)
                series = [
                    typed.as_strided((steps, *shape), (typed.shape[1], *strides), start).unbind()
                    for _, dtype, shape, strides, start in self._parts
                    for typed in [buffer.view(dtype)]
                ]
        return [(self._make(**dict(zip(self.names, each))), each) for each in zip(*series)]  # noqa: B905

    def view(self, buffer: Tensor) -> Outputs:
        """The outputs in a buffer, if all are int32."""
        return self._make(
            **{name: buffer.as_strided(shape, strides, at) for name, _, shape, strides, at in self._parts}
        )

    def split(self, host: np.ndarray) -> dict[str, np.ndarray]:
        """The same in a copy of the buffer on the host."""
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
