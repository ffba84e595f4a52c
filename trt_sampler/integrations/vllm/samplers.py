"""vLLM's sampler and rejection sampler, each as one launch.

They keep vLLM's state and its way of admitting requests, which other parts of the engine rely on.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from torch import Tensor
from vllm.v1.outputs import LogprobsTensors
from vllm.v1.worker.gpu.metrics.logits import get_num_nans
from vllm.v1.worker.gpu.sample import sampler as stock
from vllm.v1.worker.gpu.sample.output import SamplingMaskTensors
from vllm.v1.worker.gpu.spec_decode import rejection_sampler as stock_rejection

from trt_sampler.common.constants import MAX_SORTED
from trt_sampler.engine import Binding, ChainDrafts, EngineSampler
from trt_sampler.integrations.plug_in import VLLM
from trt_sampler.integrations.vllm import extras, failures, fallback, state

_MODES = {
    "raw_logprobs": "raw",
    "processed_logprobs": "processed",
    "raw_logits": "raw_logits",
    "processed_logits": "processed_logits",
}
_BUILT_IN = ("LogitBiasState", "PenaltiesState", "BadWordsState")  # the first of vLLM's logits processors
# What a batch's requests use, their binding, the sizes of their logprobs, and the step's arguments that follow.
_Plan = tuple[int, Binding, tuple[int, int] | None, dict[str, Any]]

# What this file and the fallback rely on.
SAMPLER_MEMBERS = (
    *("logprobs_mode", "compute_nans", "return_sampling_mask", "logits_processors", "trace_replay_state"),
    "use_fp64_gumbel",
    *("thinking_budget_state.enabled", "sampling_states.num_logprobs", "sampling_states.top_k.np"),
    *("req_states.max_num_reqs", "req_states.vocab_size", "req_states.device", "req_states.all_token_ids.gpu"),
)
SAMPLER_METHODS = {
    "__call__": ("logits", "input_batch"),
    "add_request": ("req_idx", "sampling_params"),
    "apply_staged_writes": (),
    "get_logprobs_dims": ("idx_mapping_np",),
    "apply_sampling_params": ("logits", *fallback.LAYOUT, "skip_top_k_top_p"),
}
BATCH_MEMBERS = (
    *("num_reqs", "idx_mapping", "idx_mapping_np", "expanded_idx_mapping", "expanded_local_pos", "seq_lens"),
    *("seq_lens_cpu_upper_bound", "input_ids", "positions", "logits_indices", "cu_num_logits", "cu_num_logits_np"),
)
VERIFIER_MEMBERS = ("num_speculative_steps", "enable_adaptive_verification")
VERIFIER_METHODS = {"__call__": ("logits", "input_batch", "draft_logits")}


class Sampler(stock.Sampler):
    """It takes over the state of the sampler that vLLM built.

    key:        the server's watermark key, if it has one.
    is_sharded: set it under batch-sharded sampling, where `failures.gather_failures` takes the step's failures.
    """

    logits_processors: list[Any]
    is_sharded = False

    def __init__(self, built: Any, config: Any, *, max_drafts: int, acceptance: Any, key: int | None) -> None:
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
        self.bound = state.BoundState(self, self.engine)
        self.bound.binding(state.ALL_GROUPS)  # a tensor of the wrong kind fails now, and not on a request
        reader = extras.ExtraReader(config, key)
        self.extras_writer = extras.ExtrasWriter(self, self.bound.extras, reader)
        self.fallback = fallback.Fallback(self, self.bound, config.model_config.max_logprobs, bool(reader.tags))
        self._failure_counts = failures.Counts(self.engine)
        self._planned_for, self._rehearsed = b"", 0
        if self.custom_processors:
            noting = _Custom(self.custom_processors, self.bound)
            self.logits_processors = [*self.logits_processors[: len(_BUILT_IN)], noting]

    def add_request(self, req_idx: int, sampling_params: Any) -> None:
        """vLLM calls it for a resumed request too."""
        stock.Sampler.add_request(self, req_idx, sampling_params)
        self.extras_writer.admit(req_idx, sampling_params)

    def apply_staged_writes(self) -> None:
        self.bound.publish()

    def __call__(
        self, logits: Tensor, batch: Any, drafts: ChainDrafts | None = None, counts_on_device: bool = False
    ) -> failures.Output:
        """`counts_on_device` says that only the device knows how many rows each request has.

        The forward pass has left the host's caches cold, so a step that admits nothing makes as few calls as it can.
        """
        engine, slots, refused = self.engine, batch.idx_mapping_np.tobytes(), None
        if self.bound.is_stale or slots != self._planned_for:
            self.bound.refresh()
            self._plan, self._planned_for = self._make_plan(batch.idx_mapping_np), slots
            refused = None if self.is_sharded else self.extras_writer.take_refused()
        uses, binding, dims, options = self._plan
        lengths = batch.seq_lens if batch.seq_lens.shape[0] == batch.num_reqs else batch.seq_lens[: batch.num_reqs]
        if uses & state.ENGINE_EDITS:
            options = options | self.fallback.edit(logits, batch)
        seen = self._failure_counts.seen
        out = engine.step(binding, logits, lengths=lengths, slots=batch.idx_mapping, drafts=drafts, **options)
        del options  # the edited copy, before scoring makes another
        if uses & state.TRACE:
            self.fallback.replay(out, batch, drafts is not None)

        nans = get_num_nans(logits) if self.compute_nans else None
        result = failures.Output(out.tokens, None, nans, out.counts, out.rejected)
        if self.is_sharded:
            out.rejected.add_(out.errors, alpha=1 << failures.STATUS_SHIFT)
        else:
            result.errors, result.counts, result.seen, result.refused = out.errors, self._failure_counts, seen, refused
        if dims is not None:
            scores: Any = out.logprob_ids, out.logprobs, out.ranks
            if uses & (state.TRACE | state.WIDE):
                scores = self.fallback.score(out, logits, batch, *dims)
            if logits.shape[0] == batch.num_reqs:
                result.logprobs_tensors = LogprobsTensors(*scores)
            elif counts_on_device:
                boundaries = batch.cu_num_logits.clone()
                result.logprobs_tensors = LogprobsTensors(*scores, cu_num_generated_tokens_tensor=boundaries)
            else:
                result.logprobs_tensors = LogprobsTensors(*scores, batch.cu_num_logits_np.tolist())
        if self.return_sampling_mask:
            result.sampling_mask_tensors = SamplingMaskTensors(
                out.kept_ids, out.kept_masks, out.kept_counts, engine.vocab_size, out.tokens.shape[1]
            )
        return result

    @contextmanager
    def rehearsing(self) -> Iterator[None]:
        """For vLLM's profile and warm-up: their steps run the fallback too, so that no request is the first to."""
        self._rehearsed, self._planned_for = self.fallback.reachable, b""
        try:
            yield
        finally:
            self._rehearsed, self._planned_for = 0, b""

    def _make_plan(self, slots: np.ndarray) -> _Plan:
        uses = int(np.bitwise_or.reduce(self.bound.by_slot[slots]))
        if uses and self._rehearsed:  # a dummy batch that uses nothing has no requests, which a processor may need
            uses |= self._rehearsed
            self.fallback.touch_peak_memory()
        dims, options = None, {}
        if uses & (state.LOGPROBS | state.NAMED_IDS):
            num_best, num_named = self.get_logprobs_dims(slots)
            dims = min(num_best, self.engine.vocab_size), num_named
            options["logprobs"], options["named_logprobs"] = min(dims[0], MAX_SORTED), num_named
            uses |= state.WIDE * (dims[0] > MAX_SORTED)
        if self.return_sampling_mask:
            options["max_kept_ids"] = min(int(self.sampling_states.top_k.np[slots].max()), MAX_SORTED)
        return uses, self.bound.binding(uses), dims, options


class RejectionSampler(stock_rejection.RejectionSampler):
    def __init__(self, built: Any, sampler: Sampler) -> None:
        self.__dict__.update(vars(built), sampler=sampler)

    def __call__(self, logits: Tensor, input_batch: Any, draft_logits: Any = None) -> failures.Output:
        drafts = ChainDrafts(
            first_rows=input_batch.cu_num_logits,
            input_ids=input_batch.input_ids,
            input_indices=input_batch.logits_indices,
            logits=None if draft_logits is None else draft_logits.values[..., : self.sampler.engine.vocab_size],
        )
        return self.sampler(logits, input_batch, drafts, self.enable_adaptive_verification)


class _Custom:
    """The user's logits processors as one, which notes the requests that they edit."""

    def __init__(self, processors: list[Any], bound: state.BoundState) -> None:
        self._processors, self._bound = processors, bound

    def add_request(self, req_idx: int, sampling_params: Any) -> bool:
        answers = [processor.add_request(req_idx, sampling_params) for processor in self._processors]
        self._bound.custom[req_idx] = any(answers)
        return any(answers)

    def apply(self, logits: Tensor, context: Any) -> Tensor:
        for processor in self._processors:
            logits = processor.apply(logits, context)
        return logits
