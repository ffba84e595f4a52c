"""The distribution that a sequence was drawn from, as far as a trainer must rebuild it from the model's logits."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from trt_sampler.features.fields import as_ids
from trt_sampler.params import SamplingParams


@dataclass(frozen=True)
class Policy:
    """A kept set stands for the filters and for whatever forced a token. The rest follows from the settings.

    edits: what else changed the logits, by name, such as a logits processor.
    masks: what else removed tokens, and left the others' logits alone.
    """

    params: SamplingParams
    edits: tuple[str, ...] = ()
    masks: tuple[str, ...] = ()

    @property
    def temperature(self) -> float:
        """0 for a greedy request."""
        return 0.0 if self.params.greedy else self.params.temperature or 1.0

    @property
    def changes_logits(self) -> bool:
        """Whether a bias or a penalty is on."""
        return bool(self.params.logit_bias) or self.params.embedding_bias is not None or self._has_penalties

    @property
    def bans_tokens(self) -> bool:
        return self.params.allowed_token_ids is not None or any(self.bans())

    def bans(self) -> tuple[list[int], list[int]]:
        """The ids that are always banned, and the others that are until the output has `min_tokens`."""
        params = self.params
        always, stops = (
            {ids[0] for ids in map(as_ids, words or ()) if len(ids) == 1}
            for words in (params.bad_token_ids, params.stop_token_ids)
        )
        early = {*stops, *params.end_ids, *as_ids(params.min_tokens_banned_ids)} if params.min_tokens else set()
        return sorted(always), sorted(early - always)

    def require_replayable(self, overflowed_width: int | None, advice: str = "") -> None:
        """Raises ValueError for what `adjusted` lacks. `overflowed_width` is None if every set is listed in full."""
        params = self.params
        has_dry = params.dry_multiplier and params.dry_penalty_last_n != 0
        if names := [*self.edits, *["dry_multiplier"] * bool(has_dry)]:
            raise ValueError(f"replay cannot repeat what {' and '.join(names)} did to the logits: leave it out{advice}")
        phrases = {"bad_token_ids": params.bad_token_ids, "stop_token_ids": params.min_tokens and params.stop_token_ids}
        names = [name for name, words in phrases.items() if any(len(as_ids(word)) > 1 for word in words or ())]
        names += [*self.masks, *["no_repeat_ngram_size"] * bool(params.no_repeat_ngram_size)]
        self.require_listed(overflowed_width, names, advice)

    def require_listed(self, overflowed_width: int | None, others: list[str], advice: str) -> None:
        """A set that overflowed is replayed as the best tokens, which typical, XTC and `others` may have dropped."""
        is_typical = self.params.typical_p is not None and self.params.typical_p < 1
        names = ["typical_p"] * is_typical + ["xtc_probability"] * bool(self.params.xtc_probability) + others
        if names and overflowed_width is not None:
            raise ValueError(
                f"{' and '.join(names)} can drop the best tokens, so replay needs every kept set in full: "
                f"set a top_k of at most max_kept_ids={overflowed_width}{advice}"
            )

    def adjusted(self, logits: Tensor, prompt: Tensor, tokens: Tensor, offsets: Tensor, overflowed: Tensor) -> Tensor:
        """A differentiable fp32 copy of one sequence's [T, vocab] logits, with the biases, penalties and bans.

        prompt, tokens: the ids before the first position, without padding, and the [T] ids of the positions.
        offsets:        [T], how many tokens the output had before each. A new turn starts again from 0.
        overflowed:     [T] bool. Only those positions get the bans, since a listed set already lacks the banned ids.
        """
        params, vocab_size = self.params, logits.shape[1]
        logits = logits.to(torch.promote_types(logits.dtype, torch.float32), copy=True)
        if params.embedding_bias is not None:
            logits += params.embedding_bias.detach().to(logits)
        if params.logit_bias:
            logits[:, list(params.logit_bias)] += logits.new_tensor(list(params.logit_bias.values()))
        if self._has_penalties:  # some models read more ids than they have logits for
            history = torch.cat([prompt[(prompt >= 0) & (prompt < vocab_size)], tokens.clamp(0, vocab_size - 1)])
            self._penalize(logits, history, offsets)
        if self.bans_tokens:
            banned = logits.new_full((2, vocab_size), params.allowed_token_ids is not None, dtype=torch.bool)
            always, early = self.bans()
            banned[:, list(params.allowed_token_ids or ())] = False
            banned[:, always] = banned[1, early] = True
            is_early = offsets < (params.min_tokens or 0)
            logits.masked_fill_(banned[is_early.long()] & overflowed[:, None], -math.inf)
        return logits

    @property
    def _has_penalties(self) -> bool:
        params = self.params
        return bool(params.repetition_penalty not in (None, 1) or params.frequency_penalty or params.presence_penalty)

    def _penalize(self, logits: Tensor, history: Tensor, offsets: Tensor) -> None:
        """In place, and only in the columns of the history's distinct ids."""
        params, length = self.params, len(history)
        ids, places = history.unique(), torch.arange(length, device=history.device)
        occurrences = (history * length + places).sort().values  # by id, and then by place
        ends = places[length - len(logits) :]
        window = length if params.penalty_last_n is None else params.penalty_last_n

        def counts_since(starts: Tensor) -> Tensor:
            """[T, ids], within the window."""
            first, last = (ids * length + at[:, None] for at in (starts.maximum(ends - window), ends))
            return torch.searchsorted(occurrences, last) - torch.searchsorted(occurrences, first)

        prompt_ends, ignored = ends - offsets, params.prompt_ignore_length
        is_seen = counts_since(prompt_ends.clamp(max=ignored or 0)) > 0
        counts = counts_since(prompt_ends if ignored is None else prompt_ends.clamp(max=ignored)).to(logits.dtype)
        values, repetition = logits[:, ids], params.repetition_penalty or 1.0
        values = torch.where(values > 0, values / repetition, values * repetition).where(is_seen, values)
        subtracted = counts * (params.frequency_penalty or 0.0) + counts.sign() * (params.presence_penalty or 0.0)
        logits[:, ids] = values - subtracted
