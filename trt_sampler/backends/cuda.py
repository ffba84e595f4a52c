"""The fused step on CUDA: filling in the extension's one struct, and launching."""

from contextlib import suppress
from ctypes import addressof
from operator import attrgetter
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trt_sampler.backends.library import DTYPES, load_extension
from trt_sampler.backends.protocol import BackendConfig, Serve
from trt_sampler.common.transfer import upload
from trt_sampler.layout import Acceptance, Mode, Ties
from trt_sampler.step import SlotTable, StepInputs, StepOutputs
from trt_sampler.step.columns import Columns, constant, with_count
from trt_sampler.step.engine_tensors import EngineInputs, EngineOutputs

# torch's public calls build objects, which takes 20 times as long. A build for the CPU has neither.
_raw_stream: Any = getattr(torch._C, "_cuda_getCurrentRawStream", None)
_is_capturing: Any = getattr(torch._C, "_cuda_isCurrentStreamCapturing", None)

# The field of a call that takes the address of each of an engine's tensors.
_ENGINE_INPUTS = {
    "logits_data": "logits",
    "batch_slots": "slots",
    "overrides_bitmask": "bitmask",
    "overrides_processed": "processed_logits",
    "overrides_processed_rows": "processed_rows",
}
_ENGINE_DRAFTS = {
    "logits_first_rows": "drafts.first_rows",
    "drafts_ids": "drafts.input_ids",
    "engine_input_indices": "drafts.input_indices",
    "drafts_rows": "drafts.logits",
}

# The memory of mailboxes that were dropped with a copy on its way, by the event that follows the copy.
_ABANDONED: dict[torch.cuda.Event, Tensor] = {}


class CudaMailbox:
    """Pinned memory for one step's results, with the event that says they have arrived."""

    def __init__(self, size: int, device: torch.device) -> None:
        self._is_due = False
        for arrived in [arrived for arrived in list(_ABANDONED) if arrived.query()]:
            _ABANDONED.pop(arrived, None)
        self._post, self._device = load_extension().post, device.index
        self._memory = torch.zeros(size, dtype=torch.int32, device="cpu", pin_memory=True)
        self._array = self._memory.numpy()
        self._arrived = torch.cuda.Event()
        self._arrived.record(torch.cuda.current_stream(device))  # torch makes the event when it is first recorded
        self._addresses = self._arrived.cuda_event, self._memory.data_ptr()

    def post(self, buffer: Tensor) -> None:
        stream = _raw_stream(self._device)
        error = self._post(self._device, stream, *self._addresses, buffer.data_ptr(), buffer.nbytes)
        self._is_due = True
        if error:
            raise RuntimeError(f"copying a step's results to the host failed: {load_extension().explain(error)}")

    def collect(self) -> np.ndarray:
        self._arrived.synchronize()
        self._is_due = False
        return self._array

    def __del__(self) -> None:
        # torch does not know of the copy, and would hand the memory out again while it is still on its way.
        # Waiting for it would spoil any graph capture during which the garbage collector comes here.
        if self._is_due:
            _ABANDONED[self._arrived] = self._memory


class CudaBackend:
    """Allocates the workspace and proves the kernels by launching them. After that, launches allocate nothing."""

    def __init__(self, config: BackendConfig, device: torch.device, table: SlotTable | None) -> None:
        self._extension = load_extension()
        self._device, self._index = device, device.index
        self._verifies_blocks = config.acceptance is Acceptance.BLOCK
        self._own_stream, self._used_other_streams = _raw_stream(device.index), False
        self._base = base = self._extension.Call(
            host_device=device.index,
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
        self._invoke(self._extension.configure, base)
        if table is not None:
            self._counts = torch.empty(config.num_slots, base.counts_slot_bytes, dtype=torch.uint8, device=device)
            base.counts_memory, table.count_tokens = self._counts.data_ptr(), self._count_tokens
        self._workspace = torch.zeros(base.host_workspace_bytes, dtype=torch.uint8, device=device)
        base.workspace_memory = self._workspace.data_ptr()
        if not torch.cuda.is_current_stream_capturing():
            self._prove()

    def sample(self, inputs: StepInputs, out: StepOutputs, given: Tensor | None = None) -> None:
        call = self._call_for_slots(Mode.SAMPLE, inputs)
        if inputs.bitmask is not None or inputs.processed_rows is not None:
            _bind_given(call, inputs.bitmask, inputs.processed_logits, inputs.processed_rows)
        _bind_outputs(call, out)
        if given is not None:
            call.overrides_tokens = given.data_ptr()
        if inputs.draft_ids is not None:
            addresses = _bind_distributions(call, inputs)
            if self._verifies_blocks and (call.drafts_rows or addresses is not None):
                self._weigh(call)
        self._invoke(self._extension.launch, call)

    def propose(self, mode: Mode, inputs: StepInputs, tokens: Tensor, probs: Tensor | None = None) -> None:
        call = self._call_for_slots(mode, inputs)
        call.batch_nodes, call.out_new_tokens = 1, tokens.data_ptr()
        if mode is Mode.PROPOSE_SHARED:
            _bind_given(call, inputs.bitmask, inputs.processed_logits, inputs.processed_rows)
        elif probs is not None:
            call.filtered_rows, call.filtered_as_probs, call.filtered_ties = probs.data_ptr(), True, Ties.KEPT
        if (narrow := inputs.logits_map) is not None:
            call.narrow_columns, call.narrow_starts = narrow.columns.data_ptr(), narrow.starts.data_ptr()
            call.narrow_order = 0 if narrow.is_ascending else narrow.order.data_ptr()
        self._launch(call)

    def nominate(self, inputs: StepInputs, candidates: Tensor) -> None:
        call = self._call_for_slots(Mode.NOMINATE, inputs)
        _bind_given(call, inputs.bitmask, inputs.processed_logits, inputs.processed_rows)
        call.shards_candidates, call.shards_num_candidates = candidates.data_ptr(), candidates.shape[1] - 1
        self._launch(call)

    def elect(self, inputs: StepInputs, candidates: Tensor, out: StepOutputs) -> None:
        call = self._call_for_slots(Mode.ELECT, inputs)
        _bind_outputs(call, out)
        call.out_scores, call.shards_count = 0, len(candidates)
        call.shards_candidates, call.shards_num_candidates = candidates.data_ptr(), candidates.shape[2] - 1
        self._launch(call)

    def sample_rows(self, logits: Tensor, columns: Columns, out: StepOutputs, given: Tensor | None = None) -> None:
        call = self._call_for_rows(Mode.STATELESS, logits, columns)
        _bind_outputs(call, out)
        if given is not None:
            call.overrides_tokens = given.data_ptr()
        self._launch(call)

    def filter_rows(self, logits: Tensor, columns: Columns, out: Tensor, ties: Ties, *, as_probs: bool) -> None:
        call = self._call_for_rows(Mode.FILTER, logits, columns)
        call.filtered_rows, call.filtered_as_probs, call.filtered_ties = out.data_ptr(), as_probs, ties
        self._launch(call)

    def prepare_to_serve(
        self, inputs: EngineInputs, size: int, nodes: int, num_logprobs: int | None, max_kept_ids: int | None
    ) -> Serve:
        call, drafts = self._call_for(Mode.ENGINE, inputs.logits), inputs.drafts
        call.batch_size, call.batch_nodes, call.engine_length_bias = size, nodes, inputs.length_bias
        call.engine_slots_are_wide = inputs.slots is not None and inputs.slots.dtype is torch.int64
        call.engine_failures = inputs.failures.data_ptr()
        _bind_given(call, inputs.bitmask, inputs.processed_logits, inputs.processed_rows)
        sources, results = dict(_ENGINE_INPUTS), ["tokens", "counts", "rejected"]
        if drafts is not None:
            call.drafts_count, call.engine_num_inputs = nodes - 1, drafts.input_ids.shape[0]
            sources |= _ENGINE_DRAFTS
            if drafts.logits is not None:
                _bind_draft_rows(call, drafts.logits, are_logits=True)
        if num_logprobs is not None:
            call.engine_logprobs_width = 1 + num_logprobs
            results += "logprob_ids", "logprobs", "ranks"
        if max_kept_ids is not None:
            call.engine_kept_width = max_kept_ids
            results += "kept_counts", "kept_ids", "kept_masks"

        sources = {field: path for field, path in sources.items() if attrgetter(path)(inputs) is not None}
        fields = [*sources, *(f"engine_{name}" for name in results)]
        read_inputs, read_outputs = attrgetter(*sources.values(), "columns"), attrgetter(*results)
        weighs_first = self._verifies_blocks and drafts is not None and drafts.logits is not None
        launch, address = self._extension.launch, addressof(call)
        self._bind_stream(call)

        def serve(inputs: EngineInputs, out: EngineOutputs) -> None:
            *tensors, columns = read_inputs(inputs)
            for field, tensor in zip(fields, (*tensors, *read_outputs(out))):  # noqa: B905  a keyword is felt here
                setattr(call, field, tensor.data_ptr())
            call.columns, call.table_num_slots = with_count(columns), inputs.num_slots
            if (records := inputs.records) is not None:
                call.table_records, call.table_record_ints = records.data_ptr(), records.shape[1]
            if weighs_first:
                self._weigh(call)
            if error := launch(address):
                raise self._failure(error)

        return serve

    def current_stream(self) -> tuple[int, bool]:
        return _raw_stream(self._index), _is_capturing()

    def trace_beams(self, slots: Tensor, out: Tensor) -> None:
        call = self._extension.Call.from_buffer_copy(self._base)
        call.batch_slots, call.batch_size = slots.data_ptr(), len(slots)
        self._invoke(self._extension.trace_beams, call, out.data_ptr(), *out.shape)

    def make_mailbox(self, size: int) -> CudaMailbox:
        return CudaMailbox(size, self._device)

    def wait_for_launches(self, *, own_stream: bool) -> None:
        if (own_stream or self._used_other_streams) and not torch.cuda.is_current_stream_capturing():
            with suppress(RuntimeError):
                torch.cuda.synchronize(self._device)

    def _call_for(self, mode: Mode, logits: Tensor) -> Any:
        call = self._extension.Call.from_buffer_copy(self._base)
        call.batch_mode = mode
        call.logits_data, call.logits_stride, call.logits_dtype = (
            logits.data_ptr(),
            logits.stride(0),
            DTYPES[logits.dtype],
        )
        call.logits_num_rows, call.host_logits_width = logits.shape
        return call

    def _call_for_rows(self, mode: Mode, logits: Tensor, columns: Columns) -> Any:
        call = self._call_for(mode, logits)
        call.batch_size = call.table_num_slots = call.logits_num_rows
        call.columns = with_count(columns)
        return call

    def _call_for_slots(self, mode: Mode, inputs: StepInputs) -> Any:
        call = self._call_for(mode, inputs.logits)
        call.batch_slots, call.batch_size = inputs.slots.data_ptr(), inputs.slots.shape[0]
        call.host_vocab_offset = inputs.vocab_offset
        if inputs.logits_rows is not None:
            call.logits_first_rows = inputs.logits_rows.data_ptr()
        if inputs.draft_ids is not None:
            call.drafts_ids, call.drafts_count = inputs.draft_ids.data_ptr(), inputs.draft_ids.shape[1]
            call.batch_nodes = inputs.num_nodes
            if inputs.draft_parents is not None:
                call.drafts_parents = inputs.draft_parents.data_ptr()
        return call

    def _count_tokens(self, slots: int | Tensor) -> None:
        call = self._extension.Call.from_buffer_copy(self._base)
        where = (None, slots, 1) if isinstance(slots, int) else (slots.data_ptr(), 0, len(slots))
        self._invoke(self._extension.count_tokens, call, *where)

    def _launch(self, call: Any) -> None:
        self._invoke(self._extension.launch, call)

    def _weigh(self, call: Any) -> None:
        """The first of block verification's two launches."""
        call.batch_weighs = True
        try:
            self._launch(call)
        finally:
            call.batch_weighs = False

    def _invoke(self, function: Any, call: Any, *arguments: int | None) -> None:
        self._bind_stream(call)
        if error := function(addressof(call), *arguments):
            raise self._failure(error)

    def _bind_stream(self, call: Any) -> None:
        call.host_stream = stream = _raw_stream(self._index)
        if stream != self._own_stream:
            self._used_other_streams = True

    def _failure(self, error: int) -> RuntimeError:
        name = torch.cuda.get_device_name(self._device)
        return RuntimeError(f"the CUDA extension failed on {name}: {self._extension.explain(error)}")

    def _prove(self) -> None:
        logits = torch.zeros(1, self._base.table_vocab_size, dtype=torch.float32, device=self._device)
        padding = torch.full((1,), -1, dtype=torch.int32, device=self._device)
        out = StepOutputs(new_tokens=padding.clone())
        self.sample_rows(logits, constant("flags", 0), out)
        if self._base.table_records:
            self.sample(StepInputs(logits=logits, slots=padding), out)
            self.propose(Mode.PROPOSE_SHARED, StepInputs(logits=logits, slots=padding), out.new_tokens)
            self.trace_beams(padding, out.new_tokens[None])
            self._count_tokens(-1)
        if self._base.table_num_slots:  # `sample_logits` has none, and must not wait even the first time
            torch.cuda.current_stream(self._device).synchronize()


def _bind_given(call: Any, bitmask: Tensor | None, processed: Tensor | None, processed_rows: Tensor | None) -> None:
    if bitmask is not None:
        call.overrides_bitmask, call.overrides_bitmask_stride = bitmask.data_ptr(), bitmask.shape[1]
    if processed is not None and processed_rows is not None:
        call.overrides_processed, call.overrides_num_processed = processed.data_ptr(), len(processed)
        call.overrides_processed_rows = processed_rows.data_ptr()


def _bind_outputs(call: Any, out: StepOutputs) -> None:
    call.out_new_tokens = out.new_tokens.data_ptr()
    if out.status is not None:
        call.out_status, call.out_status_stride = out.status.data_ptr(), out.status.stride()[0]
    if out.accepted_tokens is not None:
        call.out_accepted_tokens = out.accepted_tokens.data_ptr()
    if out.accepted_nodes is not None:
        call.out_accepted_nodes = out.accepted_nodes.data_ptr()
    if out.scores is not None:
        call.out_scores, call.out_scores_width, call.out_num_top = (
            out.scores.data_ptr(),
            out.scores.shape[1],
            out.num_top,
        )
    if out.kept_ids is not None:
        call.out_kept_ids, call.out_kept_width = out.kept_ids.data_ptr(), out.kept_ids.shape[1]
    if out.beams is not None:
        call.out_beams = out.beams.data_ptr()


def _bind_draft_rows(call: Any, rows: Tensor, *, are_logits: bool) -> None:
    call.drafts_rows, call.drafts_dtype, call.drafts_width = rows.data_ptr(), DTYPES[rows.dtype], rows.shape[2]
    call.drafts_entry_stride, call.drafts_stride = rows.stride()[:2]
    call.drafts_rows_are_logits = are_logits


def _bind_distributions(call: Any, inputs: StepInputs) -> Tensor | None:
    """Returns the table of addresses that it made, if any, for the caller to hold until the launch."""
    if inputs.draft_columns is not None:
        call.drafts_columns = inputs.draft_columns.data_ptr()
    given = inputs.draft_distributions
    if isinstance(given, Tensor):
        _bind_draft_rows(call, given, are_logits=inputs.draft_probs is None)
    elif given is not None and any(rows is not None for rows in given):
        call.drafts_dtype = DTYPES[torch.float32]
        call.drafts_width = call.drafts_stride = next(rows.shape[1] for rows in given if rows is not None)
        pairs = [value for rows in given for value in ((0, 0) if rows is None else (rows.data_ptr(), len(rows)))]
        addresses = upload(pairs, inputs.slots.device, torch.int64)
        call.drafts_addresses = addresses.data_ptr()
        return addresses
    return None
