"""Runs an engine's steps with as little Python as can be, since the forward pass has left the host's caches cold.

A step's form is its options, its stream, and its tensors' shapes, strides, dtypes and devices. Only the first step of
a form is checked, and has its launch and the layout of its outputs prepared.
"""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from trt_sampler.backends import Backend
from trt_sampler.step.columns import Columns
from trt_sampler.step.engine_tensors import EngineInputs, EngineOutputs
from trt_sampler.step.outputs import OutputLayout

_MOST_FORMS = 4096


@dataclass(slots=True)
class PreparedStep:
    """All that follows from a form.

    least_slots: how many the state must have.
    most_slots:  a slot from here on is padding.
    """

    launch: Callable[..., None]
    outputs: OutputLayout[EngineOutputs]
    copies_logits: bool
    least_slots: int
    most_slots: int


class PreparedSteps:
    """Steps of one kind. `prepare(inputs, *options)` checks the first of each form."""

    def __init__(self, backend: Backend, device: torch.device, prepare: Callable[..., PreparedStep]) -> None:
        self._form_of, self._device, self._prepare = backend.form_of, device, prepare
        self._by_form: dict[Hashable, PreparedStep] = {}
        self._latest: PreparedStep | None = None
        self._repeats = 0  # steps in a row that have had its form
        self._spare: list[tuple[EngineOutputs, tuple[Tensor, ...]]] = []

    def run(
        self,
        options: tuple[Any, ...],
        drafts: type,
        num_slots: int,
        columns: Columns,
        records: Tensor | None,
        seed: int | None,
        *tensors: Any,
    ) -> EngineOutputs:
        """The arguments after `options` are those of `EngineInputs.of`."""
        try:
            layouts, stream, is_captured = self._form_of(*tensors)
            prepared = self._by_form.get(form := (layouts, stream, is_captured, options))
        except Exception:  # the checks may say better what is wrong
            self._prepare(EngineInputs.of(drafts, num_slots, columns, records, seed, *tensors), *options)
            raise
        if prepared is None:
            if len(self._by_form) == _MOST_FORMS:
                self._by_form.clear()
            inputs = EngineInputs.of(drafts, num_slots, columns, records, seed, *tensors)
            prepared = self._by_form[form] = self._prepare(inputs, *options)

        if prepared.least_slots > num_slots:
            raise ValueError(
                f"the step has {prepared.least_slots} entries, and the state and max_slots allow {num_slots}"
            )
        if is_captured and seed is not None:
            raise ValueError("a graph would repeat its noise: give the state `seeds`")
        if prepared.most_slots < num_slots:
            num_slots = prepared.most_slots
        if prepared.copies_logits:
            tensors = tensors[0].contiguous(), *tensors[1:]

        # The longer a form has lasted, the more steps' outputs are allocated at once. A graph's must be its own.
        if prepared is not self._latest:
            self._latest, self._repeats, self._spare = prepared, 0, []
        self._repeats += not is_captured
        if not self._spare:
            self._spare = prepared.outputs.allocate_several(self._device, self._repeats if self._repeats > 3 else 1)
        out, outputs = self._spare.pop()
        prepared.launch(*outputs, num_slots, columns, records, seed, *tensors)
        return out
