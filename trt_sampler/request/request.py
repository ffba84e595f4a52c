"""A request: its prompt and settings, and what it has generated so far."""

from collections.abc import Sequence, Sized
from typing import Any, NoReturn

import numpy as np
from torch import Tensor

from trt_sampler.args import largest
from trt_sampler.common import checks
from trt_sampler.layout import FinishReason
from trt_sampler.params import SamplingParams
from trt_sampler.request import stored, stored_v1
from trt_sampler.request.outputs import SequenceOutput
from trt_sampler.request.rebuilding import rebuild
from trt_sampler.request.scores import NO_SCORES, TokenScores
from trt_sampler.request.state import LogitsProcessor, RequestState
from trt_sampler.request.token_array import token_array


class Request:
    """One prompt with its settings.

    logits_processors: each is called as `processor(token_ids, logits)` with a row's prefix and an fp32 copy
                       of the row, and returns the row. For beams the row holds logprobs.
    output_ids:        tokens already generated elsewhere, to go on from. With `n` > 1, a list for each sample.
                       A sample whose last token ends it has ended.

    Set `draft_ids`, and with it `draft_probs` or `draft_parents`, before a step to have drafts verified. The
    step consumes them. `internals` is for the sampler, and is no part of the API.
    """

    def __init__(
        self,
        prompt_ids: Sequence[int] | Tensor | np.ndarray,
        params: SamplingParams | None = None,
        *,
        logits_processors: Sequence[LogitsProcessor] | None = None,
        output_ids: Sequence[int] | Sequence[Sequence[int]] | None = None,
    ) -> None:
        params = SamplingParams() if params is None else checks.instance("params", params, SamplingParams)
        prompt = token_array("prompt_ids", prompt_ids)
        processors = () if logits_processors is None else tuple(checks.items("logits_processors", logits_processors))
        if not all(map(callable, processors)):
            raise checks.wrong_type("logits_processors", logits_processors, "a list of callables")
        if params.num_slots > (most := largest("max_num_sequences")):
            raise ValueError(f"n and best_of must be at most {most}, got {params.num_slots}")

        self.seed = params.seed
        self.slots: tuple[int, ...] = ()
        self.finished = False
        self.error: str | None = None
        self.internals = RequestState(prompt, params, processors)
        if output_ids is not None:
            rebuild(self.internals, output_ids)
        self._views: list[SequenceOutput] = []

    def __repr__(self) -> str:
        return f"Request(prompt_length={len(self.internals.prompt)}, slots={self.slots}, finished={self.finished})"

    def __copy__(self) -> NoReturn:
        raise TypeError("a shallow copy of a Request would share its outputs: use copy.deepcopy, or make a new one")

    def __getstate__(self) -> dict[str, Any]:
        if self.slots:
            raise TypeError("a request that a sampler holds cannot be pickled or copied: preempt it first")
        attributes = {name: value for name, value in vars(self).items() if name not in ("internals", "_views")}
        return {**stored.from_state(self.internals), "attributes": attributes}

    def __setstate__(self, state: dict[str, Any]) -> None:
        plain = stored_v1.request(state) if "_prompt_ids" in state else state
        vars(self).update(plain.get("attributes", ()), internals=stored.to_state(plain), _views=[])

    @property
    def prompt_ids(self) -> list[int]:
        return list(self.internals.prompt_ids)

    @property
    def params(self) -> SamplingParams:
        return self.internals.params

    @property
    def logits_processors(self) -> tuple[LogitsProcessor, ...]:
        return self.internals.processors

    @property
    def draft_ids(self) -> Sequence[int] | Tensor:
        """A list, or a tensor on the sampler's device. An id outside the vocabulary ends the draft there."""
        return [] if self.internals.drafts.ids is None else self.internals.drafts.ids

    @draft_ids.setter
    def draft_ids(self, ids: Sequence[int] | Tensor | None) -> None:
        if isinstance(ids, Tensor) and ids.is_cuda:
            if ids.dim() != 1 or ids.is_floating_point():
                raise checks.wrong_type("draft_ids", ids, "a list of ids or a one-dimensional integer tensor")
        elif ids is not None:
            ids = list(checks.integers("draft_ids", ids, -(2**63), 2**63 - 1))
        state = self.internals
        if _unless_empty(ids) is None:
            state.drafts.clear()
            return
        if state.loop is not None:
            state.loop.note_drafts(self)
        state.drafts.ids = ids

    @property
    def draft_probs(self) -> Tensor | None:
        """[len(draft_ids), vocab_size]: the distribution that each draft was drawn from."""
        return self.internals.drafts.probs

    @draft_probs.setter
    def draft_probs(self, probs: Tensor | None) -> None:
        self.internals.drafts.probs = _unless_empty(probs)

    @property
    def draft_parents(self) -> Sequence[int] | None:
        """For a tree: the index of the earlier draft that each one follows, or -1."""
        return self.internals.drafts.parents

    @draft_parents.setter
    def draft_parents(self, parents: Sequence[int] | None) -> None:
        listed = () if parents is None else checks.integers("draft_parents", parents, low=-1)
        self.internals.drafts.parents = list(listed) or None

    @property
    def accepted_drafts(self) -> list[int]:
        """The indices of the drafts that the last updated step accepted."""
        drafts, num_tokens = self.internals.accepted
        return drafts.copy() if drafts and len(self.internals.samples[0]) == num_tokens else []

    @property
    def num_rows(self) -> int:
        """How many logits rows the next step takes."""
        state = self.internals
        if self.finished:
            return 0
        if state.beams is not None:
            return state.beams.num_rows
        return len(state.live) + (0 if self.slots else state.num_unmade) + len(self.draft_ids)

    @property
    def outputs(self) -> list[SequenceOutput]:
        """One entry for each returned sequence. With beams or `best_of`, the best so far come first."""
        state = self.internals
        if state.beams is not None:
            return list(map(SequenceOutput, state.beams.best(state.ended_by)))
        self._views = self._views or list(map(SequenceOutput, state.all_samples()))
        if not state.params.picks_best:
            return self._views.copy()
        ranked = sorted(state.samples, key=lambda s: (s.finish_reason is FinishReason.ERROR, -s.raw_sum()))
        return [self._views[sample.index] for sample in ranked[: state.params.n]]

    @property
    def prompt_logprobs(self) -> list[float] | None:
        """One for each prompt token: NaN for the first, and for any that `score_prompt` has not seen."""
        scores = self._scored_prompt()
        return None if scores is None else [token.logprob for token in scores]

    @property
    def prompt_top_logprobs(self) -> list[dict[int, float]] | None:
        scores = self._scored_prompt()
        return None if scores is None else list(map(TokenScores.top_with, scores, self.internals.prompt_ids))

    @property
    def live_samples(self) -> list[int]:
        """The indices of the samples that take a row in the next step, in row order. Empty for beams."""
        self.internals.all_samples()
        return [sample.index for sample in self.internals.live]

    @property
    def beam_parents(self) -> list[int]:
        """For each beam after the last update, the row of that step that it continues; -1 if it is dead."""
        steps = [] if self.internals.beams is None else self.internals.beams.steps
        return steps[-1].parents[: self.params.beam_width(len(steps) - 1)].tolist() if steps else []

    def row_prefixes(self) -> list[list[int]]:
        """The tokens, prompt included, that each row of the next step continues.

        It waits for this request's steps in flight, and for drafts that are on the device.
        """
        if self.finished:
            return []
        state, loop, prompt = self.internals, self.internals.loop, self.prompt_ids
        if state.beams is not None:
            paths = state.beams.paths(loop.pending_beam_steps(self.slots) if loop else [])
            return [prompt + path for path in paths[: self.num_rows].tolist()]
        state.all_samples()
        prefixes = [prompt + s.tokens + (loop.pending_tokens(s) if loop else []) for s in state.live]
        return prefixes + [prefixes[0] + path for path in state.draft_paths()]

    def _scored_prompt(self) -> list[TokenScores] | None:
        if self.params.prompt_logprobs is None:
            return None
        known = self.internals.prompt_scores.by_position()
        return [known.get(at, NO_SCORES) for at in range(len(self.internals.prompt))]


def _unless_empty(value: Any) -> Any:
    """No step consumes what goes with an empty draft, so it must not be kept for a later one."""
    return None if isinstance(value, Sized) and getattr(value, "ndim", 1) > 0 and not len(value) else value
