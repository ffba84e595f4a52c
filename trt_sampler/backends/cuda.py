"""The fused step on CUDA: each mode of the kernel is one call of a prepared launch."""

from collections.abc import Hashable
from contextlib import suppress
from ctypes import addressof
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from trt_sampler.backends.arguments import BY_ATTRIBUTE, fields_by_attribute, fields_by_keyword
from trt_sampler.backends.host_buffer import CudaHostBuffer
from trt_sampler.backends.launcher import Fields, Launcher, PreparedLaunch
from trt_sampler.backends.library import DTYPES
from trt_sampler.backends.protocol import BackendConfig, ForDraw
from trt_sampler.common.transfer import upload
from trt_sampler.layout import DraftKind, Mode, Ties
from trt_sampler.step import SlotTable, StepInputs, StepOutputs
from trt_sampler.step.columns import Columns
from trt_sampler.step.engine_tensors import ENGINE_ARGUMENTS, EngineForm, EngineInputs, EngineOutputs
from trt_sampler.step.tensors import VocabularyMap

_raw_stream: Any = getattr(torch._C, "_cuda_getCurrentRawStream", None)
_is_capturing: Any = getattr(torch._C, "_cuda_isCurrentStreamCapturing", None)

# Unless it is 0, a block takes no more bytes of shared memory than this, or than the least that it can work with.
# Tests set it, to take the paths of smaller GPUs.
SHARED_MEMORY_LIMIT = 0

# A launch, and what reads its arguments from each of the step's parts.
_Prepared = tuple[PreparedLaunch, list[attrgetter]]
_SAMPLE, _STATELESS, _FILTER = int(Mode.SAMPLE), int(Mode.STATELESS), int(Mode.FILTER)
# The signatures of the launches that skip `_launch`'s work. A row without a record is its own slot.
_USUAL_STEP = (StepInputs, StepOutputs, "overrides_tokens")
_ROWS = ("logits", "columns", "batch_size", "table_num_slots")
_SAMPLED_ROWS = (StepOutputs, *_ROWS, "overrides_tokens")
_FILTERED_ROWS = (*_ROWS, "filtered_rows", "filtered_ties", "filtered_as_probs", "filtered_is_bad", "first_numbers")
_NO_OVERRIDES = {"overrides_bitmask": 0, "overrides_processed_rows": 0}


class CudaBackend:
    """Allocates the workspace and proves the kernels by launching them. After that, launches allocate nothing."""

    def __init__(self, config: BackendConfig, device: torch.device, table: SlotTable | None) -> None:
        self._launcher = launcher = Launcher(device.index)
        self._extension = extension = launcher.extension
        self._device, self._index, self._form_of = device, device.index, extension.form_of
        self._base = base = extension.Call(
            host_device=device.index,
            host_shared_limit=SHARED_MEMORY_LIMIT,
            table_vocab_size=config.vocab_size,
            table_num_slots=config.num_slots,
            batch_nodes=1,
            workspace_max_nodes=1 + config.max_drafts,
            workspace_max_edits=config.max_edits,
            workspace_max_beam_candidates=config.max_beam_candidates,
            drafts_acceptance=config.acceptance,
            drafts_relaxed_top_n=config.relaxed_top_n,
            drafts_relaxed_margin=config.relaxed_margin,
        )
        if table is not None:
            base.table_records, base.table_record_ints = table.records.data_ptr(), table.records.shape[1]
            base.table_beam_parents, base.table_beam_steps = table.beam_parents.data_ptr(), table.beam_parents.shape[1]
            base.counts_max_history = table.max_seq_len
        launcher.bind(extension.configure, addressof(base))()
        if table is not None:
            self._counts = torch.empty(config.num_slots, base.counts_slot_bytes, dtype=torch.uint8, device=device)
            base.counts_memory = self._counts.data_ptr()
        self._workspace = torch.zeros(base.host_workspace_bytes, dtype=torch.uint8, device=device)
        base.workspace_memory = self._workspace.data_ptr()
        self._prepared: dict[tuple[type | str, ...], _Prepared] = {}
        if table is not None:
            table.count_tokens = launcher.prepare(extension.count_tokens, base)
        if not torch.cuda.is_current_stream_capturing():
            self._prove(table)

    def sample(self, inputs: StepInputs, out: StepOutputs, given: Tensor | None = None) -> None:
        if inputs.draft_ids is not None:
            return self._launch(Mode.SAMPLE, inputs, out, overrides_tokens=given, **self._distributions(inputs))
        launch, (read_inputs, read_outputs) = self._prepared.get(_USUAL_STEP) or self._prepare(_USUAL_STEP)
        launch(_SAMPLE, *read_inputs(inputs), *read_outputs(out), given)

    def propose(self, kind: DraftKind, inputs: StepInputs, tokens: Tensor, probs: Tensor | None = None) -> None:
        fields = _narrow(inputs.logits_map)
        if kind in (DraftKind.TEMPERED, DraftKind.FILTERED):
            fields.update(_NO_OVERRIDES)
        if probs is not None:
            fields.update(filtered_rows=probs, filtered_as_probs=True, filtered_ties=Ties.KEPT)
        self._launch(Mode.PROPOSE, inputs, drafts_kind=kind, batch_nodes=1, step_new_tokens=tokens, **fields)

    def keep_proposals(self) -> None:
        self._base.drafts_keeps_proposals = True
        self._prepared.clear()

    def nominate(self, inputs: StepInputs, candidates: Tensor) -> None:
        self._launch(Mode.NOMINATE, inputs, shards_candidates=candidates, shards_num_candidates=candidates.shape[1] - 1)

    def elect(self, inputs: StepInputs, candidates: Tensor, out: StepOutputs) -> None:
        count, _, width, _ = candidates.shape
        shards = {"shards_candidates": candidates, "shards_count": count, "shards_num_candidates": width - 1}
        self._launch(Mode.ELECT, inputs, out, step_scores=0, **shards, **_NO_OVERRIDES)

    def sample_rows(self, logits: Tensor, columns: Columns, out: StepOutputs, given: Tensor | None = None) -> None:
        launch, (read_outputs,) = self._prepared.get(_SAMPLED_ROWS) or self._prepare(_SAMPLED_ROWS)
        launch(_STATELESS, *read_outputs(out), logits, columns, size := logits.shape[0], size, given)

    def filter_rows(
        self, logits: Tensor, columns: Columns, out: Tensor, ties: Ties, as_probs: bool, for_draw: ForDraw | None = None
    ) -> None:
        launch, _ = self._prepared.get(_FILTERED_ROWS) or self._prepare(_FILTERED_ROWS)
        launch(_FILTER, logits, columns, size := logits.shape[0], size, out, ties, as_probs, *(for_draw or ()))

    def prepare_for_engine(self, form: EngineForm) -> PreparedLaunch:
        constants = {
            "batch_mode": form.mode,
            "batch_size": form.size,
            "batch_nodes": form.nodes,
            "columns": form.columns,
            "drafts_count": form.nodes - 1,
            "drafts_kind": DraftKind.FITTED if form.mode is Mode.ENGINE_PROPOSE else 0,
            "drafts_rows_are_logits": True,
            "engine_failures": form.failures,
            "engine_length_bias": form.length_bias,
            "results_logprobs_width": form.logprobs_width,
            "engine_num_inputs": form.size * form.nodes,
            "results_splits_logprobs": form.splits_logprobs,
            **_narrow(form.narrow),
        }
        base = self._launcher.filled(self._base, tuple(map(fields_by_keyword, constants)), *constants.values())
        arguments = [BY_ATTRIBUTE[EngineOutputs][name] for name in form.outputs]
        arguments += [BY_ATTRIBUTE[EngineInputs][name] for name in ENGINE_ARGUMENTS]
        arguments += fields_by_attribute(form.drafts).values()
        return self._launcher.prepare(self._extension.launch, base, tuple(arguments))

    def form_of(self, *tensors: object) -> tuple[Hashable, int, bool]:
        return self._form_of(*tensors), _raw_stream(self._index), _is_capturing()

    def trace_beams(self, slots: Tensor, out: Tensor) -> None:
        arguments = Fields(), BY_ATTRIBUTE[StepInputs]["slots"]
        self._launcher.prepare(self._extension.trace_beams, self._base, arguments)(out, slots)

    def make_host_buffer(self, size: int) -> CudaHostBuffer:
        return CudaHostBuffer(size, self._device)

    def wait_for_launches(self, *, own_stream: bool) -> None:
        if (own_stream or self._launcher.used_other_streams) and not torch.cuda.is_current_stream_capturing():
            with suppress(RuntimeError):
                torch.cuda.synchronize(self._device)

    def _launch(self, mode: Mode, *parts: object, **others: object) -> None:
        """The parts' attributes, and then the others, fill in the call: see `backends.arguments`."""
        signature: tuple[Any, ...] = *map(type, parts), *others
        launch, readers = self._prepared.get(signature) or self._prepare(signature)
        arguments: list[object] = [mode]
        for read, part in zip(readers, parts):  # noqa: B905  a keyword is felt here
            arguments += read(part)
        launch(*arguments, *others.values())

    def _prepare(self, signature: tuple[type | str, ...]) -> _Prepared:
        arguments, readers = [Fields("batch_mode")], []
        for part in signature:
            if isinstance(part, str):
                arguments.append(fields_by_keyword(part))
            else:
                table = fields_by_attribute(part)
                arguments += table.values()
                readers.append(attrgetter(*table))
        launch = self._launcher.prepare(self._extension.launch, self._base, tuple(arguments))
        return self._prepared.setdefault(signature, (launch, readers))

    def _distributions(self, inputs: StepInputs) -> dict[str, object]:
        """A list of tensors goes as a table of each one's address and length."""
        given = inputs.draft_distributions
        if isinstance(given, Tensor):
            return {"draft_rows": given, "drafts_rows_are_logits": inputs.draft_probs is None}
        width = next((rows.shape[1] for rows in given or () if rows is not None), None)
        if given is None or width is None:
            return {}
        pairs = [value for rows in given for value in ((0, 0) if rows is None else (rows.data_ptr(), len(rows)))]
        layout = {"drafts_dtype": DTYPES[torch.float32], "drafts_width": width, "drafts_stride": width}
        return {"drafts_addresses": upload(pairs, self._device, torch.int64), **layout}

    def _prove(self, table: SlotTable | None) -> None:
        logits = torch.zeros(1, self._base.table_vocab_size, dtype=torch.float32, device=self._device)
        padding = torch.full((1,), -1, dtype=torch.int32, device=self._device)
        out = StepOutputs(new_tokens=padding.clone())
        self.sample_rows(logits, b"", out)
        if table is not None and table.count_tokens is not None:
            self.sample(StepInputs(logits=logits, slots=padding), out)
            self.propose(DraftKind.SHARED, StepInputs(logits=logits, slots=padding), out.new_tokens)
            self.trace_beams(padding, out.new_tokens[None])
            table.count_tokens(-1)
        if self._base.table_num_slots:  # `sample_logits` has none, and must not wait even the first time
            torch.cuda.current_stream(self._device).synchronize()


def _narrow(narrow: VocabularyMap | None) -> dict[str, object]:
    if narrow is None:
        return {}
    order = None if narrow.is_ascending else narrow.order
    return {"narrow_columns": narrow.columns, "narrow_starts": narrow.starts, "narrow_order": order}
