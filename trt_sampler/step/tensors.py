"""The tensors of one step: what goes in, and what comes out.

A step has B entries, one for each slot in it. With D drafts an entry has G = 1 + D nodes: node 0
continues the committed tokens, and node j continues draft j - 1. Each node takes one logits row.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from trt_sampler.layout import ScoreColumn, StatusRow


class VocabularyMap(NamedTuple):
    """Where a drafter's own columns lie among the target's ids. The tensors are int32, on the sampler's device.

    columns:      [vocab_size], each target id's column, or -1.
    order:        [width], the columns sorted by their target ids.
    starts:       [32 * ceil(vocab_size / 1024) + 1], where each strip of 32 target ids starts in `order`.
    is_ascending: whether `order` is the identity.
    """

    columns: Tensor
    order: Tensor
    starts: Tensor
    is_ascending: bool


@dataclass(kw_only=True, slots=True)
class StepInputs:
    """All tensors are on the sampler's device and are only read. Index tensors are contiguous int32.

    logits:           [rows, >= vocab_size] bf16, fp16 or fp32, any strides (a last stride other than 1
                      costs a copy).
    slots:            [B], no slot twice. One out of range, such as -1, is padding and gets token 0. A beam
                      request gives all of `request.slots`, in order.
    logits_rows:      [B], the row of each entry's node 0; its other nodes follow. By default b * G.
    bitmask:          [rows, >= ceil(vocab_size / 32)]. Bit `id % 32` of column `id // 32` allows a token.
    processed_logits: [any, vocab_size] fp32, rows that take the place of raw ones after raw logprobs.
    processed_rows:   [rows], each logits row's index into `processed_logits`, or -1.
    draft_ids:        [B, D]. An id outside the vocabulary, such as -1, ends the draft there.
    draft_parents:    [B, D], for trees: the index of the earlier draft that each follows, or -1.
    draft_probs:      [B, D, width], the distribution that each draft was drawn from. Or, outside a graph,
                      a list with a contiguous fp32 [drafts, width] tensor or None for each entry.
    draft_logits:     [B, D, width], instead of `draft_probs`: stands for softmax(draft_logits / T).
    draft_columns:    [vocab_size], for a drafter with its own vocabulary: each id's column, or -1.
    logits_map:       for `propose`: `logits` is [rows, width] in a drafter's own vocabulary, and is read as if
                      it were widened to the target's with -inf.
    vocab_offset:     for `nominate`: the id of the first column of a vocabulary shard.
    host_slots:       `slots` on the host. backend="flashinfer" routes by it.
    """

    logits: Tensor
    slots: Tensor
    logits_rows: Tensor | None = None
    bitmask: Tensor | None = None
    processed_logits: Tensor | None = None
    processed_rows: Tensor | None = None
    draft_ids: Tensor | None = None
    draft_parents: Tensor | None = None
    draft_probs: Tensor | Sequence[Tensor | None] | None = None
    draft_logits: Tensor | None = None
    draft_columns: Tensor | None = None
    logits_map: VocabularyMap | None = None
    vocab_offset: int = 0
    host_slots: Sequence[int] | None = None

    @property
    def num_nodes(self) -> int:
        return 1 if self.draft_ids is None else 1 + self.draft_ids.shape[1]

    @property
    def draft_distributions(self) -> Tensor | Sequence[Tensor | None] | None:
        """Whichever of `draft_probs` and `draft_logits` was given."""
        return self.draft_logits if self.draft_probs is None else self.draft_probs


@dataclass(kw_only=True, slots=True)
class StepOutputs:
    """Contiguous int32 tensors that a step overwrites. One left as None is not computed.

    `TorchSampler.make_outputs` allocates them. The properties are typed views, and copy nothing.

    new_tokens:      [B], each entry's latest token: always a valid id, and 0 where none was emitted.
    status:          [4, B]: see `counts`, `finish_reasons`, `errors` and `parents`.
    accepted_tokens: [B, G], the emitted tokens, then -1.
    accepted_nodes:  [B, G], the node that emitted each, then -1.
    scores:          [B * G, 6 + 2 * num_top + named], by node. Only what the request asks for is
                     meaningful, and only at a node that emitted a token.
    num_top:         how many (id, logprob) pairs a row of `scores` has room for.
    kept_ids:        [B * G, any], the kept set, best first, then -1.
    beams:           [B, 8], columns as in `layout.BeamColumn`.
    """

    new_tokens: Tensor
    status: Tensor | None = None
    accepted_tokens: Tensor | None = None
    accepted_nodes: Tensor | None = None
    scores: Tensor | None = None
    num_top: int = 0
    kept_ids: Tensor | None = None
    beams: Tensor | None = None

    @property
    def counts(self) -> Tensor:
        """Tokens emitted: 0 for padding, for a failed row and for a sequence that had finished."""
        return self._status(StatusRow.COUNT)

    @property
    def finish_reasons(self) -> Tensor:
        """A `FinishReason` where the sequence ended in this step, else 0. Beams end together."""
        return self._status(StatusRow.FINISH)

    @property
    def errors(self) -> Tensor:
        """A `layout.RowError` where the row failed, else 0."""
        return self._status(StatusRow.ERROR)

    @property
    def parents(self) -> Tensor:
        """The beam that each beam continues; `BEAM_SEARCH_PAD_TOKEN` for a dead one, 0 for other entries."""
        return self._status(StatusRow.PARENT)

    @property
    def logprobs(self) -> Tensor:
        return self._floats()[:, ScoreColumn.LOGPROB]

    @property
    def ranks(self) -> Tensor:
        return self._ints()[:, ScoreColumn.RANK]

    @property
    def entropies(self) -> Tensor:
        return self._floats()[:, ScoreColumn.ENTROPY]

    @property
    def kept_counts(self) -> Tensor:
        """The true size of the kept set. Past the width of `kept_ids`, that tensor has overflowed."""
        return self._ints()[:, ScoreColumn.KEPT_COUNT]

    @property
    def top_ids(self) -> Tensor:
        """Best first; -1 past the row's last finite logit."""
        return self._ints()[:, ScoreColumn.TOP : self.named_at : 2]

    @property
    def top_logprobs(self) -> Tensor:
        return self._floats()[:, ScoreColumn.TOP + 1 : self.named_at : 2]

    @property
    def named_logprobs(self) -> Tensor:
        return self._floats()[:, self.named_at :]

    @property
    def named_at(self) -> int:
        return ScoreColumn.TOP + 2 * self.num_top

    def _status(self, row: StatusRow) -> Tensor:
        if self.status is None:
            raise ValueError("these outputs have no status")
        return self.status[row]

    def _ints(self) -> Tensor:
        if self.scores is None:
            raise ValueError("these outputs have no scores: no request asked for any")
        return self.scores

    def _floats(self) -> Tensor:
        return self._ints().view(torch.float32)
