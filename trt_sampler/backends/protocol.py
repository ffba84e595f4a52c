"""What the extension and the reference both do. Each mode of the kernel is a method, and none checks its tensors."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
from torch import Tensor

from trt_sampler.layout import Acceptance, DraftKind, Ties
from trt_sampler.step import StepInputs, StepOutputs
from trt_sampler.step.columns import Columns
from trt_sampler.step.engine_tensors import EngineForm


@dataclass(frozen=True, kw_only=True)
class BackendConfig:
    """What stays the same for all of a backend's launches.

    max_edits:           the most tokens of a row that its features change or ban.
    max_beam_candidates: the most continuations that one beam offers.
    """

    vocab_size: int
    num_slots: int = 0
    max_drafts: int = 0
    max_edits: int = 0
    max_beam_candidates: int = 0
    acceptance: Acceptance = Acceptance.STRICT
    relaxed_top_n: int = 0
    relaxed_margin: float = 0.0


class ForDraw(NamedTuple):
    """What `filter_rows` also writes where FlashInfer draws from its rows. A bad row is then certain of token 0.

    is_bad:        int32 [rows], 1 for a bad row and else 0.
    first_numbers: int64 [1] or [rows], the row's `seed` column times `NUMBERS_PER_DRAW`.
    """

    is_bad: Tensor
    first_numbers: Tensor


class HostBuffer(Protocol):
    """Brings one step's results to the host. `post` never waits; `collect` waits for that step alone."""

    def post(self, buffer: Tensor) -> None: ...

    def collect(self) -> np.ndarray: ...


class Backend(Protocol):
    """`given` is int32, by node: where it holds a valid id, that token stands in for the node's draw."""

    def sample(self, inputs: StepInputs, out: StepOutputs, given: Tensor | None = None) -> None:
        """Draws, verifies and commits."""

    def propose(self, kind: DraftKind, inputs: StepInputs, tokens: Tensor, probs: Tensor | None = None) -> None:
        """Draws one draft for each entry, from one row, after the path in `inputs.draft_ids`.

        DraftKind.FILTERED writes the distributions to `probs`: contiguous fp32, as wide as the rows are read.
        """

    def keep_proposals(self) -> None:
        """From now on each draft leaves a record of how it was drawn, and every step verifies by those records."""

    def nominate(self, inputs: StepInputs, candidates: Tensor) -> None:
        """Fills int32 [nodes, 1 + K, 2]. A node's first pair is (count, RowError), and the others (id, fp32 logit)."""

    def elect(self, inputs: StepInputs, candidates: Tensor, out: StepOutputs) -> None:
        """Draws among all shards' candidates, which are stacked, and commits. It reads no logits."""

    def sample_rows(self, logits: Tensor, columns: Columns, out: StepOutputs, given: Tensor | None = None) -> None:
        """Draws from rows that have no slot and no history."""

    def filter_rows(
        self, logits: Tensor, columns: Columns, out: Tensor, ties: Ties, as_probs: bool, for_draw: ForDraw | None = None
    ) -> None:
        """Writes what the temperature, top-k and top-p keep of such rows. `ties` is KEPT or ALL_KEPT.

        `out` is contiguous: fp32 probabilities, where a bad row is all 0, or else the logits with -inf
        outside the set, in their own dtype.
        """

    def prepare_for_engine(self, form: EngineForm) -> Callable[..., None]:
        """Draws and verifies for an engine, which keeps the state. Mode.ENGINE_PROPOSE writes only the tokens.

        The result takes the form's outputs, and then what `EngineInputs.of` does.
        """

    def form_of(self, *tensors: object) -> tuple[Hashable, int, bool]:
        """What stands for their shapes, strides, dtypes and devices; the current stream; and whether it is captured."""

    def trace_beams(self, slots: Tensor, out: Tensor) -> None: ...

    def make_host_buffer(self, size: int) -> HostBuffer: ...

    def wait_for_launches(self, *, own_stream: bool) -> None:
        """To be called before memory that launches use is freed.

        torch hands it out again at once, which is safe only for device memory, on the stream that allocated it.
        """
