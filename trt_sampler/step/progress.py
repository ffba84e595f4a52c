"""What a request hands to the slot table when it is added, or added again."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np


@dataclass(slots=True)
class Progress:
    """How far a request has come: what differs between its slots.

    outputs:     each slot's generated tokens.
    finishes:    each slot's FinishReason, or 0.
    cumulatives: for beams, each one's logprob, or -inf.
    hypotheses:  for beams, the finished hypotheses' scores, best first.
    parents:     for beams, [slots, steps]: each beam's parent at each step.
    """

    outputs: Sequence[Sequence[int]]
    finishes: Sequence[int] = ()
    cumulatives: Sequence[float] = ()
    hypotheses: Sequence[float] = ()
    parents: np.ndarray | None = None
