"""A request: its prompt and settings, and what it has generated so far."""

from array import array
from collections.abc import Callable, Sequence, Sized
from typing import Any, NoReturn, Protocol

import numpy as np
from torch import Tensor

from trt_sampler.args import largest
from trt_sampler.common import checks
from trt_sampler.common.constants import MAX_VOCAB_SIZE
from trt_sampler.layout import FinishReason
from trt_sampler.params import SamplingParams
from trt_sampler.request.beam_log import BeamLog, BeamStep
from trt_sampler.request.outputs import PromptScores, SequenceOutput, TokenScores
from trt_sampler.state.progress import Progress

LogitsProcessor = Callable[[list[int], Tensor], Tensor]


class Owner(Protocol):
    """What a request needs of the sampler that holds it. The `_pending` calls wait for the steps in flight."""

    vocab_size: int

    def _forget_plan(self) -> None: ...

    def _pending_tokens(self, sequence: SequenceOutput) -> list[int]: ...

    def _pending_beam_steps(self, request: "Request") -> list[BeamStep]: ...


class Request:
    """One prompt with its settings.

    logits_processors: each is called as `processor(token_ids, logits)` with a row's prefix and an fp32 copy
                       of the row, and returns the row. For beams the row holds logprobs.
    output_ids:        tokens already generated elsewhere, to go on from. For one sample only.

    Set `draft_ids`, and with it `draft_probs` or `draft_parents`, before a step to have drafts verified. The
    step consumes them.
    """

    def __init__(
        self,
        prompt_ids: Sequence[int] | Tensor | np.ndarray,
        params: SamplingParams | None = None,
        *,
        logits_processors: Sequence[LogitsProcessor] | None = None,
        output_ids: Sequence[int] | None = None,
    ) -> None:
        params = SamplingParams() if params is None else checks.instance("params", params, SamplingParams)
        self._prompt_ids = checks.integers("prompt_ids", prompt_ids)
        self._prompt = np.frombuffer(array("i", self._prompt_ids), np.int32)
        self._params = params
        self._processors = (
            () if logits_processors is None else tuple(checks.items("logits_processors", logits_processors))
        )
        if not all(map(callable, self._processors)):
            raise checks.wrong_type("logits_processors", logits_processors, "a list of callables")
        earlier = () if output_ids is None else checks.integers("output_ids", output_ids)
        if earlier and (params.num_slots > 1 or params.use_beam_search):
            raise ValueError("output_ids is for one sample: resume others by adding the preempted request again")
        if params.num_slots > (most := largest("max_num_sequences")):
            raise ValueError(f"n and best_of must be at most {most}, got {params.num_slots}")

        self.seed = params.seed
        self.slots: tuple[int, ...] = ()
        self.finished = False
        self.error: str | None = None
        self._draft_probs: Tensor | None = None
        self._draft_parents: Sequence[int] | None = None
        self._accepted: tuple[list[int], int] = ([], 0)  # drafts, and how many tokens there were after that step
        self._prompt_scores = PromptScores(params.prompt_logprobs or 0)
        self._drafts: Sequence[int] | Tensor | None = None
        self._owner: Owner | None = None
        self._ever_added = False
        self._ended_by: FinishReason | None = None
        self._beams = BeamLog(params) if params.use_beam_search else None
        self._samples = [] if params.use_beam_search else [SequenceOutput(params, 0, list(earlier))]
        self._unmade = 0 if params.use_beam_search else params.num_slots - 1  # so that refusing a huge n is cheap
        self._live = self._samples.copy()
        # Read for every request of a changed batch, so they are worked out once.
        self._unusual = bool(params.use_beam_search or self._processors)
        self._score_needs = (
            (params.logprobs or 0, len(params.logprob_token_ids or ()), params.return_kept_ids)
            if params.wants_scores
            else None
        )

    def __repr__(self) -> str:
        return f"Request(prompt_length={len(self._prompt)}, slots={self.slots}, finished={self.finished})"

    def __copy__(self) -> NoReturn:
        raise TypeError("a shallow copy of a Request would share its outputs: use copy.deepcopy, or make a new one")

    @property
    def prompt_ids(self) -> list[int]:
        return list(self._prompt_ids)

    @property
    def params(self) -> SamplingParams:
        return self._params

    @property
    def logits_processors(self) -> tuple[LogitsProcessor, ...]:
        return self._processors

    @property
    def draft_ids(self) -> Sequence[int] | Tensor:
        """A list, or a tensor on the sampler's device. An id outside the vocabulary ends the draft there."""
        return [] if self._drafts is None else self._drafts

    @draft_ids.setter
    def draft_ids(self, ids: Sequence[int] | Tensor | None) -> None:
        if isinstance(ids, Tensor) and ids.is_cuda:
            if ids.dim() != 1 or ids.is_floating_point():
                raise checks.wrong_type("draft_ids", ids, "a list of ids or a one-dimensional integer tensor")
        elif ids is not None:
            ids = list(checks.integers("draft_ids", ids, -(2**63), 2**63 - 1))
        self._drafts = _unless_empty(ids)
        if self._drafts is not None and self._owner is not None:
            self._owner._forget_plan()
        if self._drafts is None:
            self._consume_drafts()

    @property
    def draft_probs(self) -> Tensor | None:
        """[len(draft_ids), vocab_size]: the distribution that each draft was drawn from."""
        return self._draft_probs

    @draft_probs.setter
    def draft_probs(self, probs: Tensor | None) -> None:
        self._draft_probs = _unless_empty(probs)

    @property
    def draft_parents(self) -> Sequence[int] | None:
        """For a tree: the index of the earlier draft that each one follows, or -1."""
        return self._draft_parents

    @draft_parents.setter
    def draft_parents(self, parents: Sequence[int] | None) -> None:
        listed = () if parents is None else checks.integers("draft_parents", parents, low=-1)
        self._draft_parents = list(listed) or None

    @property
    def accepted_drafts(self) -> list[int]:
        """The indices of the drafts that the last updated step accepted."""
        drafts, num_tokens = self._accepted
        return drafts.copy() if drafts and self._samples[0].num_tokens == num_tokens else []

    @property
    def num_rows(self) -> int:
        """How many logits rows the next step takes."""
        if self.finished:
            return 0
        if self._beams is not None:
            return self._beams.num_rows
        return len(self._live) + self._unmade + len(self.draft_ids)

    @property
    def outputs(self) -> list[SequenceOutput]:
        """One entry for each returned sequence. With beams or `best_of`, the best so far come first."""
        if self._beams is not None:
            return self._beams.outputs(self._ended_by)
        self._make_samples()
        if not self._params.picks_best:
            return self._samples.copy()
        ranked = sorted(self._samples, key=lambda s: (s.finish_reason is FinishReason.ERROR, -s._raw_sum()))
        return ranked[: self._params.n]

    @property
    def prompt_logprobs(self) -> list[float] | None:
        """One for each prompt token: NaN for the first, and for any that `score_prompt` has not seen."""
        scores = self._scored_prompt()
        return None if scores is None else [token.logprob for token in scores]

    @property
    def prompt_top_logprobs(self) -> list[dict[int, float]] | None:
        scores = self._scored_prompt()
        return None if scores is None else [token.top for token in scores]

    @property
    def live_samples(self) -> list[int]:
        """The indices of the samples that take a row in the next step, in row order. Empty for beams."""
        self._make_samples()
        return [sample.index for sample in self._live]

    @property
    def beam_parents(self) -> list[int]:
        """For each beam after the last update, the row of that step that it continues; -1 if it is dead."""
        if self._beams is None or not self._beams.steps:
            return []
        steps = self._beams.steps
        return steps[-1].parents[: self._params.beam_width(len(steps) - 1)].tolist()

    def row_prefixes(self) -> list[list[int]]:
        """The tokens, prompt included, that each row of the next step continues.

        It waits for this request's steps in flight, and for drafts that are on the device.
        """
        if self.finished:
            return []
        owner, prompt = self._owner, self.prompt_ids
        if self._beams is not None:
            paths = self._beams.paths(owner._pending_beam_steps(self) if owner else [])
            return [prompt + path for path in paths[: self.num_rows].tolist()]
        self._make_samples()
        self._check_draft_parents("draft_parents")
        prefixes = [prompt + s._tokens + (owner._pending_tokens(s) if owner else []) for s in self._live]
        drafts = self.draft_ids.tolist() if isinstance(self.draft_ids, Tensor) else self.draft_ids
        vocab_size = owner.vocab_size if owner else MAX_VOCAB_SIZE
        for index, draft in enumerate(drafts):
            parent = index - 1 if self.draft_parents is None else self.draft_parents[index]
            prefixes.append([*prefixes[parent + 1], draft if 0 <= draft < vocab_size else 0])
        return prefixes

    def _check_draft_parents(self, name: str) -> None:
        parents = self._draft_parents
        if parents is None or self._drafts is None:
            return
        if len(parents) != len(self._drafts) or any(parent >= index for index, parent in enumerate(parents)):
            raise ValueError(f"{name} must give each draft an earlier one or -1, got {parents}")

    def _make_samples(self) -> None:
        """Adds the samples after the first, if that is still to do."""
        if not self._unmade:
            return
        for index in range(1, 1 + self._unmade):
            sample = SequenceOutput(self._params, index, [])
            sample.finish_reason = self._ended_by
            self._samples.append(sample)
        self._live, self._unmade = [] if self.finished else self._samples.copy(), 0

    def _scored_prompt(self) -> list[TokenScores] | None:
        return None if self._params.prompt_logprobs is None else self._prompt_scores.decode(self._prompt_ids)

    def _progress(self) -> Progress:
        if self._beams is not None:
            return self._beams.progress()
        if self._unmade:
            return Progress([()] * self._params.num_slots)
        return Progress([s._tokens for s in self._samples], [s.finish_reason or 0 for s in self._samples])

    def _enter(self, owner: Owner, slots: tuple[int, ...]) -> None:
        self._owner, self.slots = owner, slots
        self._ever_added = True
        self._make_samples()
        for sample, slot in zip(self._samples, slots, strict=False):
            sample._slot = slot

    def _launched(self) -> None:
        self._consume_drafts()
        if self._beams is not None and not self.finished:
            self._beams.launched += 1

    def _leave(self) -> None:
        """Gives up the slots. What the steps in flight bring for this request is dropped."""
        self._owner, self.slots = None, ()
        self._consume_drafts()
        for sample in self._live:
            sample._detach()
        if self._beams is not None:
            self._beams.launched = len(self._beams.steps)

    def _end(self, reason: FinishReason | None) -> None:
        """Ends whatever still runs, for this reason."""
        self._leave()
        for sample in self._live:
            sample.finish_reason = reason
        self._live, self._ended_by, self.finished = [], reason, True

    def _consume_drafts(self) -> None:
        self._drafts = self._draft_probs = self._draft_parents = None


def _unless_empty(value: Any) -> Any:
    """No step consumes what goes with an empty draft, so it must not be kept for a later one."""
    return None if isinstance(value, Sized) and getattr(value, "ndim", 1) > 0 and not len(value) else value
