"""Generated sequences and their scores as padded tensors, and the way back to those scores from a trainer's logits."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import compress
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trt_sampler.common import checks
from trt_sampler.layout import FinishReason
from trt_sampler.params import SamplingParams
from trt_sampler.request import Request
from trt_sampler.request.scores import kept_table, score_table
from trt_sampler.request.state import RequestState
from trt_sampler.rl.policy import Policy
from trt_sampler.rl.replay import replay_logprobs
from trt_sampler.step import StepOutputs


@dataclass(frozen=True, kw_only=True)
class Rollout:
    """B sequences in TRL's layout. The longest prompt has P tokens, and the longest completion T.

    prompt_ids, prompt_mask:         int64 [B, P], padded on the left. The mask is 1 at a token and 0 at padding.
    completion_ids, completion_mask: int64 [B, T], padded on the right. The end token is part of the completion.
    failed:                          bool [B], whether a row ended in an error. Its `completion_mask` is all 0.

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
    failed: Tensor
    policies: tuple[Policy, ...] = field(repr=False)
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
        failed = np.array([sample.finish_reason == FinishReason.ERROR for sample in samples])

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
            completion_mask=moved(mask * ~failed[:, None]),
            failed=moved(failed),
            policies=tuple(_policy(state) for state, _ in pairs),
        )
        if not params.wants_scores:
            return rollout
        scores = np.concatenate([score_table(params, sample.score_rows, sample.scores_from) for sample in samples])
        kept = kept_table([row for sample in samples for row in sample.kept_rows]) if params.return_kept_ids else None
        return with_scores(rollout, by_position(scores), None if kept is None else by_position(kept))

    @property
    def params(self) -> list[SamplingParams]:
        """Each row's settings."""
        return [policy.params for policy in self.policies]

    def model_inputs(self) -> dict[str, Tensor]:
        """The arguments with which a decoder-only transformers model gives the logits that `replay` takes."""
        mask = torch.cat([self.prompt_mask, self.completion_mask], 1)
        ids = torch.cat([self.prompt_ids, self.completion_ids], 1).masked_fill(mask == 0, 0)
        return {"input_ids": ids, "attention_mask": mask, "position_ids": position_ids(mask)}

    def replay(self, logits: Tensor) -> Tensor:
        """`logprobs` again, from these logits and with a gradient: [B, T], and 0 at padding.

        logits: the model's own, [B, P + T, vocab] for `model_inputs()`, or [B, T, vocab] with a row for each draw.

        With `logprobs_mode="processed"`, each row gets its biases, penalties, temperature and kept sets. That needs
        `return_kept_ids`, and raises a ValueError that names any setting which cannot be replayed.
        """
        (size, steps), prompt_length = self.completion_ids.shape, self.prompt_ids.shape[1]
        shapes = (size, steps), (size, prompt_length + steps)
        if checks.instance("logits", logits, Tensor).shape[:-1] not in shapes:
            expected = " or ".join(f"[{size}, {length}, vocab]" for _, length in shapes)
            raise ValueError(f"logits must have shape {expected}, got {list(logits.shape)}")
        if logits.shape[1] != steps:
            logits = logits[:, prompt_length - 1 : -1]
        tokens = self.completion_ids.masked_fill(self.completion_mask == 0, -1).to(logits.device)
        temperatures = logits.new_tensor([policy.temperature for policy in self.policies], dtype=torch.float32)
        if (mode := self.policies[0].params.logprobs_mode) != "processed":
            is_tempered = (temperatures > 0) & (mode == "tempered")
            return replay_logprobs(logits, tokens, temperature=temperatures.where(is_tempered, 1))
        if self.kept_ids is None or self.kept_counts is None:
            raise ValueError("replay needs the kept sets for processed logprobs: generate with return_kept_ids=True")
        ids, counts = self.kept_ids.to(logits.device), self.kept_counts.to(logits.device)
        overflowed = counts > max(ids.shape[2], 1)
        for policy, has_overflowed in zip(self.policies, overflowed.any(1).tolist(), strict=True):
            policy.require_replayable(ids.shape[2] if has_overflowed else None)
        if any(each.changes_logits or (each.bans_tokens and overflowed.any()) for each in self.policies):
            pairs = zip(self.prompt_ids.to(logits.device), self.prompt_mask.to(logits.device), strict=True)
            prompts = [row[real != 0] for row, real in pairs]
            offsets = torch.arange(steps, device=logits.device).expand(size, -1)
            rows = map(Policy.adjusted, self.policies, logits, prompts, tokens, offsets, overflowed)
            logits = torch.stack(list(rows))
        return replay_logprobs(logits, tokens, temperature=temperatures, kept_ids=ids, kept_counts=counts)


def position_ids(mask: Tensor) -> Tensor:
    """As transformers numbers the tokens when it generates: padding takes no position."""
    return (mask.long().cumsum(1) - 1).clamp(min=0)


def with_scores(rollout: Rollout, scores: Tensor, kept_ids: Tensor | None) -> Rollout:
    """Adds the scores that were asked for, from the tensors of `StepOutputs` with a row for each of B * T positions.

    The rows of padding may hold anything.
    """
    params = rollout.policies[0].params
    out = StepOutputs(new_tokens=rollout.completion_ids, scores=scores, num_top=params.logprobs or 0)
    real = rollout.completion_mask != 0

    def padded(values: Tensor, padding: int = 0) -> Tensor:
        mask = real.reshape(real.shape + (1,) * (values.dim() - 1))
        return values.reshape(real.shape + values.shape[1:]).where(mask, padding)

    fields: dict[str, Any] = {}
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
        overflowed = (fields["kept_counts"] > max(kept_ids.shape[1], 1)).any(1).tolist()
        for policy in compress(rollout.policies, overflowed):
            policy.require_listed(kept_ids.shape[1], [], ", or ask for no kept ids")
    return replace(rollout, **fields)


def _policy(state: RequestState) -> Policy:
    edits = ["logits_processors"] * bool(state.processors) + ["update_params"] * state.was_updated
    return Policy(state.params, tuple(edits))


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
                raise ValueError(
                    f"requests[{at}] has {name}={checks.shown(own)}, and requests[0] {checks.shown(first)}"
                )
    return listed


def _padded(rows: Sequence[Sequence[int]], pad_id: int, on_left: bool) -> tuple[np.ndarray, np.ndarray]:
    """The ids and their mask."""
    width = max(map(len, rows))
    ids, mask = np.full((len(rows), width), pad_id, np.int64), np.zeros((len(rows), width), np.int64)
    for at, row in enumerate(rows):
        place = slice(width - len(row), None) if on_left else slice(len(row))
        ids[at, place], mask[at, place] = row, 1
    return ids, mask
