"""Takes the place of SGLang's `SamplingPipeline`, which leads from a model's logits to committed tokens."""

from functools import partial
from typing import Any

import torch
from sglang.srt.sampling.grammar_mask import apply_grammar_mask
from sglang.srt.sampling.sampling_pipeline import SamplingPipeline
from torch import Tensor

from trt_sampler.integrations.sglang import kept_sets, logprobs
from trt_sampler.integrations.sglang.slots import Slots
from trt_sampler.integrations.sglang.verify import Verification


class Pipeline:
    """stock:            SGLang's own pipeline.
    errors:           each request's `RowError` in the latest step, for the scheduler to take.
    errors_in_graphs: where a graph that verifies drafts leaves them.
    """

    def __init__(self, stock: Any, slots: Slots) -> None:
        self.stock, self.slots = stock, slots
        self.errors: Tensor | None = None
        self.errors_in_graphs = torch.zeros(slots.sampler.max_slots, dtype=torch.int32, device=slots.sampler.device)
        self.compute_logprobs_only = stock.compute_logprobs_only
        self.bind_verify = partial(Verification, self) if slots.sampler.max_drafts else stock.bind_verify

    def plan(self, batch: Any) -> tuple[bool, int | None]:
        """Whether the launch can apply penalties and biases, and how many top logprobs it reports, if it does any."""
        slots, info = self.slots, batch.sampling_info
        slots.refresh()
        if slots.has_unusual_request():
            return False, None
        # Deterministic mode promises the very bits that scoring the same tokens as a prompt gives.
        num_top = logprobs.num_top_in_launch(batch) if batch.return_logprob and not slots.is_deterministic else None
        reads_edited_logits = (
            info.facts.custom_logit_processor
            or info.facts.sanitize
            or info.sampling_mask_batch_indices is not None
            or (batch.return_logprob and (num_top is None or not slots.tempers_logprobs))
        )
        return not reads_edited_logits, num_top

    def sample(self, logits_output: Any, forward_batch: Any, **options: Any) -> Tensor:
        """Returns int64 [B]."""
        logits, info = logits_output.next_token_logits, forward_batch.sampling_info
        size, width = logits.shape
        if not size:  # an idle rank, under data-parallel attention
            return logits.new_empty(0, dtype=torch.int64)
        if width != self.slots.sampler.vocab_size:  # a model's head need not have its configuration's width
            self.slots.build(width)
        can_edit, num_top = self.plan(forward_batch)
        if not can_edit or options["observer"] is not None or options["graph_token_ids"] is not None:
            stages = SamplingPipeline(
                sampler=lambda *_: self._draw(logits_output, forward_batch, False, num_top), watermark=None
            )
            return stages.sample(logits_output, forward_batch, **options)
        if info.facts.grammar:  # a ban gives the same row before the other edits as between them
            apply_grammar_mask(logits, info)
        tokens = self._draw(logits_output, forward_batch, info.facts.penalties or info.facts.logit_bias, num_top)
        if info.penalties is not None:
            info.penalties.commit(tokens)
        return tokens

    def _draw(self, output: Any, batch: Any, edits: bool, num_top: int | None) -> Tensor:
        logits, info, stock = output.next_token_logits, batch.sampling_info, self.stock.sampler
        slots, lengths, size = batch.req_pool_indices, batch.seq_lens, logits.shape[0]
        if slots.shape[0] != size:  # the rows of beams follow those of the requests
            slots, lengths = slots[:size], lengths[:size]
        out = self.slots.sampler.step(
            self.slots.binding(edits),
            logits,
            slots=slots,
            lengths=lengths,
            logprobs=num_top,
            split_logprobs=num_top is not None,
            max_kept_ids=kept_sets.width_in_launch(info),
            flat=True,
        )
        tokens, self.errors = out.tokens, out.errors

        if num_top is not None:
            logprobs.write(out, size, batch.top_logprobs_nums, output)
        elif batch.return_logprob:
            tempers = self.slots.tempers_logprobs and not info.facts.all_greedy
            dense = torch.log_softmax(logits / info.temperatures if tempers else logits, -1)
            wanted = batch.top_logprobs_nums, batch.token_ids_logprobs
            stock.output_logprob_processor.compute_logprobs(dense, *wanted, tokens).write_output_to(output)

        kept = None if out.kept_counts is None else kept_sets.capture(out, logits, info)
        stock._sync_token_ids_across_tp(tokens, info)  # in place
        if (rows := info.sampling_mask_batch_indices) is not None:
            with_logprobs = info.sampling_support_logprobs_capture_indices
            output.sampling_mask_output = (
                stock._build_greedy_sampling_mask_output(rows, tokens, with_logprobs)
                if kept is None
                else stock._build_sampling_mask_output(tokens, kept, with_logprobs)
            )
        return tokens
