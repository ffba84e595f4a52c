"""vLLM's sampler and rejection sampler, each as one launch.

They keep vLLM's state and its way of admitting requests, which other parts of the engine rely on. What the launch
cannot do, vLLM's own code does around it, and the token is still drawn here.
"""

import logging
from typing import Any

import numpy as np
import torch
from torch import Tensor
from vllm.config.model import PROCESSED_LOGPROBS_MODES
from vllm.v1.outputs import LogprobsTensors
from vllm.v1.worker.gpu.input_batch import get_num_sampled_and_rejected
from vllm.v1.worker.gpu.metrics.logits import get_num_nans
from vllm.v1.worker.gpu.sample import sampler as stock
from vllm.v1.worker.gpu.sample.logits_processor.interface import LogitsContext
from vllm.v1.worker.gpu.sample.logprob import compute_topk_scores
from vllm.v1.worker.gpu.sample.output import SamplerOutput, SamplingMaskTensors
from vllm.v1.worker.gpu.spec_decode import rejection_sampler as stock_rejection

from trt_sampler.common.constants import MAX_SORTED
from trt_sampler.common.transfer import upload
from trt_sampler.engine import Binding, ChainDrafts, EngineOutputs, EngineSampler
from trt_sampler.integrations.plug_in import VLLM, FailureLog
from trt_sampler.integrations.vllm import extras, state

_MODES = {
    "raw_logprobs": "raw",
    "processed_logprobs": "processed",
    "raw_logits": "raw_logits",
    "processed_logits": "processed_logits",
}
_BUILT_IN = ("LogitBiasState", "PenaltiesState", "BadWordsState")  # the first of vLLM's logits processors
_LAYOUT = (
    "expanded_idx_mapping",
    "idx_mapping",
    "idx_mapping_np",
    "pos",
    "input_ids",
    "expanded_local_pos",
    "seq_lens_upper_bound_np",
)
# What a batch's requests use, their binding, the sizes of their logprobs, and the step's arguments that follow.
_Plan = tuple[int, Binding, tuple[int, int] | None, dict[str, Any]]

# What this file relies on.
SAMPLER_MEMBERS = (
    *("logprobs_mode", "compute_nans", "return_sampling_mask", "logits_processors", "trace_replay_state"),
    *("thinking_budget_state.enabled", "sampling_states.num_logprobs", "sampling_states.top_k.np"),
    *("req_states.max_num_reqs", "req_states.vocab_size", "req_states.device", "req_states.all_token_ids.gpu"),
)
SAMPLER_METHODS = {
    "__call__": ("logits", "input_batch"),
    "add_request": ("req_idx", "sampling_params"),
    "apply_staged_writes": (),
    "get_logprobs_dims": ("idx_mapping_np",),
    "apply_sampling_params": ("logits", *_LAYOUT, "skip_top_k_top_p"),
}
BATCH_MEMBERS = (
    *("num_reqs", "idx_mapping", "idx_mapping_np", "expanded_idx_mapping", "expanded_local_pos", "seq_lens"),
    *("seq_lens_cpu_upper_bound", "input_ids", "positions", "logits_indices", "cu_num_logits", "cu_num_logits_np"),
)
VERIFIER_MEMBERS = ("num_speculative_steps", "enable_adaptive_verification")
VERIFIER_METHODS = {"__call__": ("logits", "input_batch", "draft_logits")}


class Sampler(stock.Sampler):
    """It takes over the state of the sampler that vLLM built."""

    logits_processors: list[Any]

    def __init__(self, built: Any, config: Any, *, max_drafts: int, acceptance: Any, logger: logging.Logger) -> None:
        self.__dict__.update(vars(built))
        kinds = tuple(type(processor).__name__ for processor in self.logits_processors[: len(_BUILT_IN)])
        if kinds != _BUILT_IN:
            raise VLLM.refusal(f"its logits processors start with {kinds}, and not with {_BUILT_IN}")
        self.logit_bias_state, _, self.bad_words_state, *self.custom_processors = self.logits_processors
        VLLM.require_members(self, (*state.MEMBERS, *extras.MEMBERS))
        lists = self.logit_bias_state
        widths = (
            lists.logit_bias,
            lists.allowed_token_ids,
            lists.stop_token_ids,
            self.bad_words_state.bad_word_offsets,
        )
        self.engine = EngineSampler(
            vocab_size=self.req_states.vocab_size,
            max_slots=self.req_states.max_num_reqs,
            device=self.req_states.device,
            max_drafts=max_drafts,
            acceptance=acceptance,
            logprobs_mode=_MODES[self.logprobs_mode],  # type: ignore[arg-type]
            max_list_ids=sum(table.gpu.shape[1] for table in widths),
            max_seq_len=self.req_states.all_token_ids.gpu.shape[1],
        )
        self._state = state.BoundState(self, self.engine)
        self._state.binding(state.ALL_GROUPS)  # a tensor of the wrong kind fails now, and not on a request
        self._admission = extras.Admission(self, self._state.extras, config, logger)
        self._slots_with_extras = self._state.extras.slots
        self._failures, self._planned_for = FailureLog(self.engine, logger), b""
        if self.custom_processors:
            noting = _Custom(self.custom_processors, self._state)
            self.logits_processors = [*self.logits_processors[: len(_BUILT_IN)], noting]

    def add_request(self, req_idx: int, sampling_params: Any) -> None:
        """vLLM calls it for a resumed request too, and tells nobody when one leaves its slot."""
        stock.Sampler.add_request(self, req_idx, sampling_params)
        if (
            sampling_params.extra_args
            or sampling_params.thinking_token_budget is not None
            or req_idx in self._slots_with_extras
        ):
            self._admission.admit(req_idx, sampling_params)

    def apply_staged_writes(self) -> None:
        self._state.publish()

    def __call__(self, logits: Tensor, input_batch: Any) -> SamplerOutput:
        return self.step(logits, input_batch, None, False)

    def step(self, logits: Tensor, batch: Any, drafts: ChainDrafts | None, counts_on_device: bool) -> SamplerOutput:
        """`counts_on_device` says that only the device knows how many rows each request has."""
        slots = batch.idx_mapping_np.tobytes()
        if self._state.refresh() or slots != self._planned_for:
            self._plan, self._planned_for = self._make_plan(batch.idx_mapping_np), slots
        uses, binding, dims, options = self._plan
        if uses & state.ENGINE_EDITS:
            options = options | self._edit(logits, batch)
        lengths = batch.seq_lens if batch.seq_lens.shape[0] == batch.num_reqs else batch.seq_lens[: batch.num_reqs]
        out = self.engine.step(binding, logits, lengths=lengths, slots=batch.idx_mapping, drafts=drafts, **options)
        self._failures.poll()

        result = SamplerOutput(
            out.tokens, None, get_num_nans(logits) if self.compute_nans else None, out.counts, out.rejected
        )
        if uses & state.TRACE:
            self._replay(result, batch, drafts is not None)
        if dims is not None:
            boundaries = None
            if logits.shape[0] != batch.num_reqs:
                boundaries = batch.cu_num_logits.clone() if counts_on_device else batch.cu_num_logits_np.tolist()
            if dims[0] > MAX_SORTED or uses & state.TRACE:
                result.logprobs_tensors = self._score(logits, batch, out.tokens, dims, boundaries)
                if out.logprobs is not None:
                    self._restore_scores(result.logprobs_tensors, out, batch)
            else:
                name = "cu_num_generated_tokens_tensor" if counts_on_device else "cu_num_generated_tokens"
                result.logprobs_tensors = LogprobsTensors(
                    out.logprob_ids, out.logprobs, out.ranks, **{name: boundaries}
                )
        if self.return_sampling_mask:
            result.sampling_mask_tensors = SamplingMaskTensors(
                out.kept_ids, out.kept_masks, out.kept_counts, self.engine.vocab_size, out.tokens.shape[1]
            )
        return result

    def _make_plan(self, slots: np.ndarray) -> _Plan:
        uses = int(np.bitwise_or.reduce(self._state.by_slot[slots]))
        dims = self.get_logprobs_dims(slots) if uses & (state.LOGPROBS | state.NAMED_IDS) else None
        options = {}
        only_we_can = uses & state.EXTRAS and self.logprobs_mode in PROCESSED_LOGPROBS_MODES
        if dims is not None and (only_we_can or (dims[0] <= MAX_SORTED and not uses & state.TRACE)):
            options["logprobs"], options["named_logprobs"] = min(dims[0], MAX_SORTED, self.engine.vocab_size), dims[1]
        if self.return_sampling_mask:
            options["max_kept_ids"] = min(int(self.sampling_states.top_k.np[slots].max()), MAX_SORTED)
        return uses, self._state.binding(uses), dims, options

    def _layout(self, batch: Any) -> dict[str, Any]:
        """The batch as vLLM's logits processors take it."""
        indices = (batch.logits_indices, batch.expanded_idx_mapping, batch.expanded_local_pos)
        input_ids, pos = stock_rejection.gather_draft_sampled(
            batch.input_ids, batch.positions, *indices, self.req_states.prefill_len.gpu
        )
        own = {"input_ids": input_ids, "pos": pos, "seq_lens_upper_bound_np": batch.seq_lens_cpu_upper_bound.numpy()}
        return {name: own[name] if name in own else getattr(batch, name) for name in _LAYOUT}

    def _edit(self, logits: Tensor, batch: Any) -> dict[str, Tensor]:
        """vLLM's edits, which only the requests that need them take. The others' tokens must not depend on these."""
        context = LogitsContext(**self._layout(batch))
        edited = logits[:, : self.engine.vocab_size].to(torch.float32, copy=True, memory_format=torch.contiguous_format)
        for processor in self.logits_processors:
            edited = processor.apply(edited, context)
        self.thinking_budget_state.apply(edited, context)
        takes = self._rows_using(state.ENGINE_EDITS, batch)
        rows = torch.arange(len(logits), dtype=torch.int32, device=logits.device)
        return {"processed_logits": edited.float().contiguous(), "processed_rows": rows.where(takes, -1)}

    def _rows_using(self, use: int, batch: Any) -> Tensor:
        return upload(self._state.by_slot & use, self.engine.device, torch.bool)[batch.expanded_idx_mapping]

    def _replay(self, result: SamplerOutput, batch: Any, has_drafts: bool) -> None:
        traces, tokens = self.trace_replay_state, result.sampled_token_ids
        if not has_drafts:
            traces.apply_trace(tokens.view(-1), batch.idx_mapping)
            return
        rows = (batch.cu_num_logits, batch.idx_mapping)
        traces.apply_trace_to_verified(tokens, result.num_sampled, self._layout(batch)["input_ids"], *rows)
        result.num_sampled, result.num_rejected = get_num_sampled_and_rejected(
            result.num_sampled, batch.seq_lens, *rows, self.req_states.prefill_len.gpu
        )

    def _score(
        self, logits: Tensor, batch: Any, tokens: Tensor, dims: tuple[int, int], boundaries: Any
    ) -> LogprobsTensors:
        """vLLM's own logprobs, for a replayed trace and for more of them than the kernel sorts."""
        if self.logprobs_mode in PROCESSED_LOGPROBS_MODES:
            logits = self.apply_sampling_params(logits, **self._layout(batch))
        rows = torch.arange(len(logits), dtype=torch.int32, device=logits.device)
        entries = torch.searchsorted(batch.cu_num_logits[1:], rows, right=True).clamp(max=len(tokens) - 1)
        return compute_topk_scores(
            logits,
            dims[0],
            tokens[entries, batch.expanded_local_pos].clamp(min=0),
            boundaries,
            logprob_token_ids_state=self.logprob_token_ids_state,
            expanded_idx_mapping=batch.expanded_idx_mapping,
            max_per_req_token_ids=dims[1],
            logits_mode=self.logprobs_mode.endswith("logits"),
        )

    def _restore_scores(self, scores: LogprobsTensors, out: EngineOutputs, batch: Any) -> None:
        """vLLM's processed logprobs know nothing of the extra settings, so rows that have some take the launch's."""
        assert out.logprob_ids is not None
        assert out.logprobs is not None
        assert out.ranks is not None
        takes, width = self._rows_using(state.EXTRAS, batch), out.logprobs.shape[1]
        for stock_part, ours in (
            (scores.logprob_token_ids[:, :width], out.logprob_ids),
            (scores.logprobs[:, :width], out.logprobs),
            (scores.selected_token_ranks[:, None], out.ranks[:, None]),
        ):
            stock_part.copy_(ours.where(takes[:, None], stock_part))


class RejectionSampler(stock_rejection.RejectionSampler):
    def __init__(self, built: Any, sampler: Sampler) -> None:
        self.__dict__.update(vars(built), sampler=sampler)

    def __call__(self, logits: Tensor, input_batch: Any, draft_logits: Any = None) -> SamplerOutput:
        drafts = ChainDrafts(
            first_rows=input_batch.cu_num_logits,
            input_ids=input_batch.input_ids,
            input_indices=input_batch.logits_indices,
            logits=None if draft_logits is None else draft_logits.values[..., : self.sampler.engine.vocab_size],
        )
        return self.sampler.step(logits, input_batch, drafts, self.enable_adaptive_verification)


class _Custom:
    """The user's logits processors as one, which notes the requests that they edit."""

    def __init__(self, processors: list[Any], bound: state.BoundState) -> None:
        self._processors, self._bound = processors, bound

    def add_request(self, req_idx: int, sampling_params: Any) -> bool:
        answers = [processor.add_request(req_idx, sampling_params) for processor in self._processors]
        self._bound.custom[req_idx] = any(answers)
        return any(answers)

    def apply(self, logits: Tensor, context: LogitsContext) -> Tensor:
        for processor in self._processors:
            logits = processor.apply(logits, context)
        return logits
