"""`SpecWorkerBase`: drawing drafts and verifying them, with no sync and nothing frozen into a graph."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from trt_sampler import sampling_utils
from trt_sampler.args import Args
from trt_sampler.common import checks
from trt_sampler.common.nvtx import ranged
from trt_sampler.layout import Acceptance, DraftKind
from trt_sampler.sampler import TorchSampler
from trt_sampler.step import StepInputs, StepOutputs
from trt_sampler.step.checks import as_int32_ids, check_inputs, check_logits


class SpecWorkerBase:
    """The sampling half of a one-model drafter, such as an MTP or EAGLE head. Subclass it, or use it as it is.

    sampler:         a `TorchSampler`, whose requests and `Args.acceptance` the worker uses, or `Args` to build one.
    draft_to_target: with `Args`, the target's id for each column of a drafter that has its own vocabulary.

    Raises ImportError without FlashInfer 0.6.4 or later. Draft ids are always the target's ids.
    """

    def __init__(self, sampler: TorchSampler | Args, *, draft_to_target: Sequence[int] | Tensor | None = None) -> None:
        sampling_utils.require_flashinfer()
        if not isinstance(sampler, TorchSampler):
            sampler = TorchSampler(sampler, draft_to_target=draft_to_target)
        elif draft_to_target is not None:
            raise ValueError("give draft_to_target to the TorchSampler, which verifies with it")
        self.sampler = sampler
        self._core = sampler.core
        if Acceptance.named(sampler.args.acceptance).by_probability:
            self._core.backend.keep_proposals()

    @ranged
    def sample_draft_tokens(
        self,
        logits: Tensor,
        slots: Tensor,
        earlier_drafts: Tensor | None = None,
        *,
        bitmask: Tensor | None = None,
        return_probs: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        """Draws each sequence's next draft. It commits nothing.

        logits:         [B, width], the drafter's. Its width is the map's, or at least vocab_size.
        slots:          [B] int32; -1 is padding.
        earlier_drafts: [B, d] int32, the drafts of this step so far.
        bitmask:        as in `StepInputs`; it guides the draws that are under all of the request's settings.

        Returns int32 tokens [B] (0 for padding or a bad row), and probabilities or None:
        - By default the draft is drawn under all of the request's settings, and the sampler keeps the distribution
          that it came from. Verify with neither `draft_probs` nor `draft_logits`.
        - With `return_probs`, the draft is drawn from the fp32 [B, width] that come back: the logits under the
          request's temperature, top-k and top-p, with their ties kept. Verify with `draft_probs`.
        - Else under "rejection" and "block", from softmax(logits / T). Verify with `draft_logits`.

        The sampler remembers how each draft was drawn, so no other pairing of the two calls can bias the output.
        """
        sampler, vocabulary = self.sampler, self.sampler.draft_vocabulary
        checks.tensor("slots", slots, (None,), sampler.device)
        width = None if vocabulary is None else vocabulary.size
        checks.tensor("logits", logits, (len(slots), width), sampler.device, checks.FLOAT_DTYPES, contiguous=False)
        if vocabulary is None and logits.shape[1] < sampler.vocab_size:
            raise ValueError(
                f"logits has {logits.shape[1]} columns, fewer than vocab_size={sampler.vocab_size}: "
                "a drafter with another vocabulary needs a draft_to_target map"
            )
        batch = StepInputs(
            logits=logits,
            slots=slots,
            bitmask=bitmask,
            draft_ids=as_int32_ids(earlier_drafts),
            logits_map=None if vocabulary is None else vocabulary.map,
        )
        if logits.shape[1] > sampler.vocab_size:
            batch.logits = logits[:, : sampler.vocab_size]
        batch = check_inputs(batch, sampler.args, sampler.device, proposing=True)
        tokens = torch.empty_like(slots)
        probs = logits.new_empty(batch.logits.shape, dtype=torch.float32) if return_probs else None
        self._core.require_consistent()
        self._core.backend.propose(DraftKind.FILTERED if return_probs else self._core.draft_kind, batch, tokens, probs)
        return tokens, probs

    @ranged
    def sample_and_accept_draft_tokens(
        self,
        logits: Tensor,
        slots: Tensor,
        draft_tokens: Tensor,
        *,
        draft_probs: Tensor | None = None,
        draft_logits: Tensor | None = None,
        draft_parents: Tensor | None = None,
        bitmask: Tensor | None = None,
        out: StepOutputs | None = None,
        num_contexts: int = 0,
        logits_rows: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Verifies drafts and commits what is emitted, in one launch.

        logits:       the target's, [B, D + 1, >= vocab_size] or [B * (D + 1), >= vocab_size].
        draft_tokens: [B, D] int32. Pad a shorter draft with -1.
        out:          from `sampler.make_outputs(B or more, num_drafts=D)`, to get finish reasons, logprobs and a
                      tree's accepted nodes too.
        num_contexts: how many of the first entries have just had their prefill. Each has one row, and its drafts
                      are ignored, so `logits` is [num_contexts + (B - num_contexts) * (D + 1), >= vocab_size].
        logits_rows:  [B] int32, instead, for any other packing: each entry's first row. The rows of its drafts
                      follow it, and those of padding need not be there.

        The other arguments are as in `StepInputs`.

        Returns the emitted tokens, int32 [B, D + 1] padded with -1, and their count [B]. The count includes the
        token that follows the accepted drafts; it is 0 for padding and for a sequence that had finished.
        """
        sampler, vocabulary = self.sampler, self.sampler.draft_vocabulary
        if isinstance(logits, Tensor) and logits.dim() == 3:
            if isinstance(slots, Tensor) and logits.shape[:1] != slots.shape:
                raise ValueError(
                    f"logits must be [B, D + 1, width] for slots of shape {list(slots.shape)}, got {list(logits.shape)}"
                )
            logits = logits.flatten(0, 1)
        if isinstance(draft_logits, Tensor) and vocabulary is None:
            draft_logits = draft_logits[..., : sampler.vocab_size]
        batch = StepInputs(
            logits=logits,
            slots=slots,
            logits_rows=logits_rows,
            bitmask=bitmask,
            draft_ids=as_int32_ids(draft_tokens),
            draft_parents=draft_parents,
            draft_probs=draft_probs,
            draft_logits=draft_logits,
            draft_columns=None if vocabulary is None else vocabulary.columns,
        )
        if checks.integer("num_contexts", num_contexts):
            batch = _with_contexts(batch, num_contexts, sampler.device)
        batch = check_inputs(batch, sampler.args, sampler.device)
        for name, rows in (("draft_probs", draft_probs), ("draft_logits", draft_logits)):
            if vocabulary is not None and isinstance(rows, Tensor):
                vocabulary.check_width(name, rows)
        if out is None:
            out = sampler.make_outputs(len(slots), num_drafts=batch.num_nodes - 1, scores=False)
        elif checks.instance("out", out, StepOutputs).status is None:
            raise ValueError("out must have a status, which holds the counts")
        if out.accepted_tokens is None:
            checks.tensor("new_tokens", out.new_tokens, (None,), sampler.device)
            out = replace(out, accepted_tokens=slots.new_empty(len(out.new_tokens), batch.num_nodes))
        self._core.run_tensor_step(self._core.backend.sample, batch, out)
        assert out.accepted_tokens is not None
        if len(out.new_tokens) > (size := len(slots)):
            return out.accepted_tokens[:size], out.counts[:size]
        return out.accepted_tokens, out.counts


def _with_contexts(batch: StepInputs, num_contexts: int, device: torch.device) -> StepInputs:
    """Gives the first entries one row and no drafts. It copies nothing from the host, so it can be captured."""
    if batch.logits_rows is not None:
        raise ValueError("num_contexts and logits_rows both say where the rows are: give one")
    checks.tensor("slots", batch.slots, (None,), device)
    size = len(batch.slots)
    checks.integer("num_contexts", num_contexts, 0, size)
    checks.tensor("draft_tokens", batch.draft_ids, (size, None), device)
    assert batch.draft_ids is not None
    depth = batch.num_nodes - 1
    check_logits(batch.logits, size + (size - num_contexts) * depth, 0, device)
    entries = torch.arange(size, dtype=torch.int32, device=device)
    return replace(
        batch,
        logits_rows=entries + (entries - num_contexts).clamp(min=0) * depth,
        draft_ids=batch.draft_ids.masked_fill(entries[:, None] < num_contexts, -1),
    )
