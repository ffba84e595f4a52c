"""Generated sequences and their scores as padded tensors."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from trt_sampler.common import checks
from trt_sampler.params import SamplingParams
from trt_sampler.request import Request
from trt_sampler.request.scores import kept_table, score_table
from trt_sampler.step import StepOutputs


@dataclass(frozen=True, kw_only=True)
class Rollout:
    """B sequences in TRL's layout. The longest prompt has P tokens, and the longest completion T.

    prompt_ids, prompt_mask:         int64 [B, P], padded on the left. The mask is 1 at a token and 0 at padding.
    completion_ids, completion_mask: int64 [B, T], padded on the right. The end token is part of the completion.

    The scores are None unless they were asked for. At padding, ids are -1 and all else is 0.

    logprobs, entropies:   fp32 [B, T], of the distribution that `logprobs_mode` names.
    ranks:                 int32 [B, T], from 1.
    top_ids, top_logprobs: int32 and fp32 [B, T, logprobs], best first.
    named_logprobs:        fp32 [B, T, len(logprob_token_ids)].
    kept_ids:              int32 [B, T, width]: the set that the token was drawn from, best first, and then -1.
    kept_counts:           int32 [B, T], its true size. A set of more than `width` tokens has overflowed.
    """

    prompt_ids: Tensor
    prompt_mask: Tensor
    completion_ids: Tensor
    completion_mask: Tensor
    logprobs: Tensor | None = None
    entropies: Tensor | None = None
    ranks: Tensor | None = None
    top_ids: Tensor | None = None
    top_logprobs: Tensor | None = None
    named_logprobs: Tensor | None = None
    kept_ids: Tensor | None = None
    kept_counts: Tensor | None = None

    @classmethod
    def from_requests(
        cls, requests: Sequence[Request], *, pad_id: int = 0, device: str | torch.device = "cpu"
    ) -> "Rollout":
        """A row for each of each request's `outputs`, with what `update_requests` has delivered so far.

        Raises ValueError for no requests, for beams, for requests that ask for different scores, and for a kept set
        that overflowed under typical or XTC, since replay would take it for the best tokens.
        """
        requests, pad_id = _checked(requests), checks.integer("pad_id", pad_id, -checks.INT32_MAX)
        params = requests[0].params
        pairs = [(request.internals, output.index) for request in requests for output in request.outputs]
        samples = [state.all_samples()[index] for state, index in pairs]
        prompt_ids, prompt_mask = _padded([state.prompt_ids for state, _ in pairs], pad_id, on_left=True)
        tokens, mask = _padded([sample.tokens for sample in samples], pad_id, on_left=False)

        def moved(values: np.ndarray) -> Tensor:
            return torch.from_numpy(values).to(device)

        def by_position(table: np.ndarray) -> Tensor:
            spread = np.zeros((mask.size, table.shape[1]), np.int32)
            spread[mask.ravel() != 0] = table
            return moved(spread)

        rollout = cls(
            prompt_ids=moved(prompt_ids),
            prompt_mask=moved(prompt_mask),
            completion_ids=moved(tokens),
            completion_mask=moved(mask),
        )
        if not params.wants_scores:
            return rollout
        scores = np.concatenate([score_table(params, sample.score_rows, sample.scores_from) for sample in samples])
        kept = kept_table([row for sample in samples for row in sample.kept_rows]) if params.return_kept_ids else None
        rollout = _scored(rollout, params, by_position(scores), None if kept is None else by_position(kept))
        _require_replayable(rollout, [request.params for request in requests for _ in request.outputs])
        return rollout


def with_scores(rollout: Rollout, params: SamplingParams, scores: Tensor, kept_ids: Tensor | None) -> Rollout:
    """Adds the scores that `params` ask for, from the tensors of `StepOutputs` with a row for each of B * T positions.

    The rows of padding may hold anything.
    """
    rollout = _scored(rollout, params, scores, kept_ids)
    _require_replayable(rollout, [params] * len(rollout.completion_ids))
    return rollout


def _scored(rollout: Rollout, params: SamplingParams, scores: Tensor, kept_ids: Tensor | None) -> Rollout:
    out = StepOutputs(new_tokens=rollout.completion_ids, scores=scores, num_top=params.logprobs or 0)
    real = rollout.completion_mask != 0

    def padded(values: Tensor, padding: int = 0) -> Tensor:
        mask = real.reshape(real.shape + (1,) * (values.dim() - 1))
        return values.reshape(real.shape + values.shape[1:]).where(mask, padding)

    fields: dict[str, Tensor] = {}
    if params.wants_logprobs:
        fields.update(logprobs=padded(out.logprobs), ranks=padded(out.ranks))
    if params.logprobs:
        fields.update(top_ids=padded(out.top_ids, -1), top_logprobs=padded(out.top_logprobs))
    if params.logprob_token_ids:
        fields.update(named_logprobs=padded(out.named_logprobs))
    if params.return_entropy:
        fields.update(entropies=padded(out.entropies))
    if kept_ids is not None:
        fields.update(kept_ids=padded(kept_ids, -1), kept_counts=padded(out.kept_counts))
    return replace(rollout, **fields)


def _require_replayable(rollout: Rollout, params_by_row: Sequence[SamplingParams]) -> None:
    """A count stands for the best tokens, so a set that may lack some of those must be listed in full."""
    names = [_dropping_the_best(params) for params in params_by_row]
    if rollout.kept_ids is None or rollout.kept_counts is None or not rollout.kept_counts.numel() or not any(names):
        return
    width = rollout.kept_ids.shape[2]
    for name, largest in zip(names, rollout.kept_counts.amax(1).tolist(), strict=True):
        if name and largest > width:
            raise ValueError(
                f"{name} can drop the best tokens, so replay needs every kept set in full, and one of {largest} tokens "
                f"has overflowed max_kept_ids={width}: set a top_k of at most max_kept_ids, or ask for no kept ids"
            )


def _dropping_the_best(params: SamplingParams) -> str | None:
    if params.typical_p is not None and params.typical_p < 1:
        return "typical_p"
    return "xtc_probability" if params.xtc_probability else None


def _checked(requests: Sequence[Request]) -> list[Request]:
    listed = checks.items("requests", requests)
    if not listed:
        raise ValueError("requests must not be empty")
    for at, request in enumerate(listed):
        params = checks.instance(f"requests[{at}]", request, Request).params
        if params.use_beam_search:
            raise ValueError(f"requests[{at}] is a beam search, and a rollout holds only samples")
        for name in ("logprobs", "logprobs_mode", "logprob_token_ids", "return_entropy", "return_kept_ids"):
            if (own := getattr(params, name)) != (first := getattr(listed[0].params, name)):
                raise ValueError(f"requests[{at}] has {name}={own!r}, and requests[0] {first!r}: they must agree")
    return listed


def _padded(rows: Sequence[Sequence[int]], pad_id: int, on_left: bool) -> tuple[np.ndarray, np.ndarray]:
    """The ids and their mask."""
    width = max(map(len, rows))
    ids, mask = np.full((len(rows), width), pad_id, np.int64), np.zeros((len(rows), width), np.int64)
    for at, row in enumerate(rows):
        place = slice(width - len(row), None) if on_left else slice(len(row))
        ids[at, place], mask[at, place] = row, 1
    return ids, mask
