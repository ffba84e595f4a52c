"""What vLLM's own code does around the launch, for the few requests that need it. The others must not notice."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from vllm.v1.worker.gpu.input_batch import get_num_sampled_and_rejected
from vllm.v1.worker.gpu.sample.logits_processor.interface import LogitsContext
from vllm.v1.worker.gpu.spec_decode.rejection_sampler import gather_draft_sampled

from trt_sampler.common.constants import MAX_SORTED
from trt_sampler.common.transfer import upload
from trt_sampler.integrations.vllm import scores, state

LAYOUT = (
    *("expanded_idx_mapping", "idx_mapping", "idx_mapping_np", "pos", "input_ids", "expanded_local_pos"),
    "seq_lens_upper_bound_np",
)


class Fallback:
    """sampler:   ours, which holds vLLM's state.
    reachable: the uses that lead here, of those that this engine's options allow.
    """

    def __init__(self, sampler: Any, bound: state.BoundState, max_logprobs: int, knows_tags: bool) -> None:
        self._sampler, self._bound, self._engine = sampler, bound, sampler.engine
        self._is_processed = sampler.logprobs_mode.startswith("processed")
        wide = self._is_processed and not 0 <= max_logprobs <= MAX_SORTED
        edits = sampler.custom_processors or (sampler.thinking_budget_state.enabled and (wide or not knows_tags))
        traces = sampler.trace_replay_state is not None
        self.reachable = state.ENGINE_EDITS * bool(edits) | state.TRACE * traces | state.WIDE * wide

    def touch_peak_memory(self) -> None:
        """Shows vLLM's profile, which has one row a request, the fp32 copy of a full batch with all its drafts."""
        engine = self._engine
        if self.reachable & state.ENGINE_EDITS or (self.reachable and self._is_processed):
            rows = engine.max_slots * (1 + engine.max_drafts)
            torch.empty(rows, engine.vocab_size, dtype=torch.float32, device=engine.device)

    def edit(self, logits: Tensor, batch: Any) -> dict[str, Tensor]:
        """The step's arguments for rows that vLLM's logits processors and its thinking budget have edited."""
        context = LogitsContext(**self._layout(batch))
        edited = logits[:, : self._engine.vocab_size]
        edited = edited.to(torch.float32, copy=True, memory_format=torch.contiguous_format)
        for processor in self._sampler.logits_processors:
            edited = processor.apply(edited, context)
        self._sampler.thinking_budget_state.apply(edited, context)
        takes = self._rows_where(self._bound.by_slot & state.ENGINE_EDITS, batch)
        rows = torch.arange(len(logits), dtype=torch.int32, device=logits.device)
        return {"processed_logits": edited.float().contiguous(), "processed_rows": rows.where(takes, -1)}

    def replay(self, out: Any, batch: Any, has_drafts: bool) -> None:
        """Puts each trace in the place of its request's tokens, in the launch's outputs."""
        traces = self._sampler.trace_replay_state
        if not has_drafts:
            traces.apply_trace(out.tokens.view(-1), batch.idx_mapping)
            return
        rows = (batch.cu_num_logits, batch.idx_mapping)
        traces.apply_trace_to_verified(out.tokens, out.counts, self._layout(batch)["input_ids"], *rows)
        out.counts, out.rejected = get_num_sampled_and_rejected(
            out.counts, batch.seq_lens, *rows, self._sampler.req_states.prefill_len.gpu
        )

    def score(self, out: Any, logits: Tensor, batch: Any, num_best: int, num_named: int) -> scores.Scores:
        """The launch's logprobs, but for the rows that replay a trace or want more than the kernel sorts."""
        sampler = self._sampler
        if self._is_processed:
            logits = sampler.apply_sampling_params(logits, **self._layout(batch))
        rows = torch.arange(len(logits), dtype=torch.int32, device=logits.device)
        entries = torch.searchsorted(batch.cu_num_logits[1:], rows, right=True).clamp(max=len(out.tokens) - 1)
        tokens = out.tokens[entries, batch.expanded_local_pos].clamp(min=0)
        ids, values, ranks = scores.of_tokens(self._engine, logits, tokens, num_best)
        if (spare := num_named - num_best) > 0:
            ids = torch.nn.functional.pad(ids, (0, spare))
            values = torch.nn.functional.pad(values, (0, spare), value=-torch.inf)
        if num_named:
            table, slots = sampler.logprob_token_ids_state, batch.expanded_idx_mapping
            named = table.token_ids.gpu[slots, :num_named].long()
            is_named = torch.arange(num_named, device=rows.device) < table.num_token_ids.gpu[slots, None]
            _overlay(ids[:, 1:], named, is_named)
            _overlay(values[:, 1:], scores.of_ids(self._engine, logits, named), is_named)

        is_left_out = (self._bound.by_slot & state.TRACE > 0) | (sampler.sampling_states.num_logprobs > MAX_SORTED)
        is_launchs = self._rows_where(~is_left_out, batch)[:, None]
        _overlay(ids, out.logprob_ids, is_launchs)
        _overlay(values, out.logprobs, is_launchs)
        return ids, values, out.ranks.where(is_launchs[:, 0], ranks)

    def _rows_where(self, by_slot: np.ndarray, batch: Any) -> Tensor:
        return upload(by_slot, self._engine.device, torch.bool)[batch.expanded_idx_mapping]

    def _layout(self, batch: Any) -> dict[str, Any]:
        """The batch as vLLM's logits processors take it."""
        indices = (batch.logits_indices, batch.expanded_idx_mapping, batch.expanded_local_pos)
        prefill_lengths = self._sampler.req_states.prefill_len.gpu
        input_ids, pos = gather_draft_sampled(batch.input_ids, batch.positions, *indices, prefill_lengths)
        own = {"input_ids": input_ids, "pos": pos, "seq_lens_upper_bound_np": batch.seq_lens_cpu_upper_bound.numpy()}
        return {name: own[name] if name in own else getattr(batch, name) for name in LAYOUT}


def _overlay(table: Tensor, columns: Tensor, where: Tensor) -> None:
    """Over the table's first columns."""
    first = table[:, : columns.shape[1]]
    first.copy_(columns.where(where, first))
