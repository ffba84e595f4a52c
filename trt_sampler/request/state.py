"""All of a request that its callers do not see: what the sampler reads and writes."""

from collections import abc
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Protocol

import numpy as np
from torch import Tensor

from trt_sampler.common import checks
from trt_sampler.common.constants import MAX_VOCAB_SIZE
from trt_sampler.layout import FinishReason
from trt_sampler.params import SamplingParams
from trt_sampler.request.beam_log import BeamLog, BeamStep
from trt_sampler.request.scores import PromptScores
from trt_sampler.request.sequence import Sequence
from trt_sampler.step.progress import Progress

LogitsProcessor = Callable[[list[int], Tensor], Tensor]


class StepLoop(Protocol):
    """What a request needs of the sampler that it runs in. The `pending` calls wait for the steps in flight."""

    vocab_size: int

    def note_drafts(self, request: Any) -> None: ...

    def pending_tokens(self, sample: Sequence) -> list[int]: ...

    def pending_beam_steps(self, slots: tuple[int, ...]) -> list[BeamStep]: ...


@dataclass(slots=True)
class Drafts:
    """What the next step is to verify."""

    ids: abc.Sequence[int] | Tensor | None = None
    probs: Tensor | None = None
    parents: abc.Sequence[int] | None = None

    def clear(self) -> None:
        self.ids = self.probs = self.parents = None

    def check_parents(self, name: str) -> None:
        if self.parents is None or self.ids is None:
            return
        if len(self.parents) != len(self.ids) or any(parent >= index for index, parent in enumerate(self.parents)):
            raise ValueError(f"{name} must give each draft an earlier one or -1, got {checks.shown(self.parents)}")


class RequestState:
    """samples:  one for each slot, and none for beams. All but the first are made late, by `all_samples`, so that
              refusing a huge `n` is cheap.
    live:     those of them that have not finished, in order.
    accepted: the drafts that the last step with any accepted, and how many tokens there were after it.
    was_updated: whether `update_params` has changed the settings since the request was first added.
    ended_by: the reason that was given to whatever still ran when the request ended.
    """

    def __init__(self, prompt: np.ndarray, params: SamplingParams, processors: tuple[LogitsProcessor, ...]) -> None:
        self.prompt, self.params, self.processors = prompt, params, processors
        self.prompt_scores = PromptScores(params.prompt_logprobs or 0)
        self.beams = BeamLog(params) if params.use_beam_search else None
        self.samples = [] if params.use_beam_search else [Sequence(params, 0, [])]
        self.live = self.samples.copy()
        self.drafts = Drafts()
        self.accepted: tuple[list[int], int] = ([], 0)
        self.loop: StepLoop | None = None
        self.was_added = self.was_updated = False
        self.ended_by: FinishReason | None = None

    @cached_property
    def prompt_ids(self) -> tuple[int, ...]:
        return tuple(self.prompt.tolist())

    @property
    def is_plain(self) -> bool:
        """Whether each of its samples takes one row, and a step needs no other work on the host for it."""
        return self.beams is None and not self.processors and self.drafts.ids is None

    @property
    def num_unmade(self) -> int:
        return 0 if self.beams is not None else self.params.num_slots - len(self.samples)

    def all_samples(self) -> list[Sequence]:
        if self.num_unmade:
            indices = range(1, self.params.num_slots)
            samples = self.samples + [Sequence(self.params, at, [], finish_reason=self.ended_by) for at in indices]
            self.live, self.samples = [] if self.ended_by else samples.copy(), samples
        return self.samples

    def drop_finished(self) -> None:
        self.live = [sample for sample in self.live if sample.finish_reason is None]

    def progress(self) -> Progress:
        if self.beams is not None:
            return self.beams.progress()
        if self.num_unmade:
            return Progress([()] * self.params.num_slots)
        return Progress([s.packed() for s in self.samples], [s.finish_reason or 0 for s in self.samples])

    def draft_paths(self) -> list[list[int]]:
        """For each draft, those that lead up to it and itself, as valid ids. It waits for drafts on the device."""
        ids, parents = self.drafts.ids, self.drafts.parents
        self.drafts.check_parents("draft_parents")
        vocab_size = self.loop.vocab_size if self.loop else MAX_VOCAB_SIZE
        paths: list[list[int]] = [[]]
        for index, draft in enumerate(ids.tolist() if isinstance(ids, Tensor) else ids or ()):
            parent = index - 1 if parents is None else parents[index]
            paths.append([*paths[parent + 1], draft if 0 <= draft < vocab_size else 0])
        return paths[1:]

    def set_params(self, params: SamplingParams) -> None:
        self.was_updated |= self.was_added and params != self.params
        self.params = params
        for sample in self.samples:
            sample.params = params

    def discard_pending(self) -> None:
        """Forgets the drafts, and that any step is in flight."""
        self.drafts.clear()
        if self.beams is not None:
            self.beams.launched = len(self.beams.steps)

    def end(self, reason: FinishReason | None) -> None:
        """Ends whatever still runs, for this reason."""
        self.discard_pending()
        for sample in self.live:
            sample.finish_reason = reason
        self.live, self.ended_by = [], reason
