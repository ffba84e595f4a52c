"""The tensors of an engine's step: see `trt_sampler.engine`."""

from dataclasses import dataclass, fields
from types import NoneType
from typing import Any

from torch import Tensor

from trt_sampler.layout import Mode
from trt_sampler.step.columns import Columns
from trt_sampler.step.tensors import VocabularyMap


@dataclass(slots=True)
class EngineOutputs:
    """What a step gives, in new tensors on the device. B counts the entries, and G is 1 + the most drafts,
    or the width of `TreeDrafts`.

    tokens:       int64 [B, G], the emitted tokens and then -1. The first is always a valid id.
    counts:       int32 [B], how many were emitted: 0 for padding and for an unfinished prefill.
    rejected:     int32 [B], how many of the entry's rows emitted nothing, or 0 where none did.
    errors:       int32 [B], the `RowError` of an entry that met a bad row, and 0 for a good one. Such an entry's last
                  token is 0, which only keeps the next forward pass safe: end its request.

    With logprobs, by logits row. A row that emitted nothing has valid ids and values that mean nothing.

    logprob_ids:  int64 [rows, 1 + width]: the token, and then the request's named ids or else the best tokens.
    logprobs:     fp32, like `logprob_ids`. Spare columns hold id 0 at -inf.
    ranks:        int64 [rows], how many tokens have at least the token's logit.

    With `split_logprobs` the first two are flat: the first column of all rows, and then the [rows, width] of the rest.

    With kept sets, for each of `tokens` in turn:

    kept_counts:  int32 [B * G], the size of the set that it was drawn from, or 0 for no token.
    kept_ids:     int32 [B * G, max_kept_ids], the set in ascending order, if it fits.
    kept_masks:   uint8 [B * G, ceil(vocab_size / 8)], a bit for each token, if it does not fit.

    With `TreeDrafts`:

    row_tokens:   int32 [rows], the token that each row emitted, or 0.
    emitted_rows: int32 [B, max_tokens], the row that emitted each of `tokens`, and then -1.
    """

    tokens: Tensor
    counts: Tensor
    rejected: Tensor
    errors: Tensor
    logprob_ids: Tensor | None = None
    logprobs: Tensor | None = None
    ranks: Tensor | None = None
    kept_counts: Tensor | None = None
    kept_ids: Tensor | None = None
    kept_masks: Tensor | None = None
    row_tokens: Tensor | None = None
    emitted_rows: Tensor | None = None


@dataclass(kw_only=True, slots=True)
class ChainDrafts:
    """A chain of drafts for each entry. An entry's rows follow each other, and each but the first takes a draft.

    first_rows:    int32 [B + 1], each entry's first logits row, and then the number of rows.
    input_ids:     int32, the token that each row took as its input. One outside the vocabulary ends the chain.
    input_indices: int64 [rows], each row's place in `input_ids`. By default it is the row's own number.
    logits:        [slots, drafts, width], where draft d of a slot was drawn from softmax(logits[slot, d] / T).
                   Drafts from `EngineSampler.draft` need none. Any other draft without them stands if it equals the
                   token that the row draws.
    """

    first_rows: Tensor
    input_ids: Tensor
    input_indices: Tensor | None = None
    logits: Tensor | None = None


@dataclass(kw_only=True, slots=True)
class TreeDrafts:
    """The same number W of rows for each entry, which form a tree. A step's lengths are those of each entry's root.

    input_ids:      int32 or int64 [B, W], the token that each row took as its input. Row 0 is the root.
    first_children, next_siblings: int64 [B, W], the links from each row to later ones, or -1. Without them the rows
                    form a chain. Drafts that branch are verified strictly.
    max_tokens:     the width of `EngineOutputs.emitted_rows`, by default W. No path may have more rows.
    """

    input_ids: Tensor
    first_children: Tensor | None = None
    next_siblings: Tensor | None = None
    max_tokens: int | None = None


@dataclass(slots=True)
class EngineForm:
    """What all of an engine's steps of one form share.

    failures:        int32 in memory that both sides can reach, a count for each `RowError`.
    outputs, drafts: the names of the `EngineOutputs` that it has, and the class of its drafts.
    size, nodes:     the entries, and the most rows of one.
    length_bias:     what turns `EngineInputs.lengths` into a count of tokens.
    logprobs_width:  the columns of `EngineOutputs.logprobs`, before any split.
    narrow:          the drafter's own vocabulary, in which the logits then are.
    """

    failures: Tensor
    mode: Mode = Mode.ENGINE
    outputs: tuple[str, ...] = ()
    drafts: type = NoneType
    size: int = 0
    nodes: int = 1
    length_bias: int = 0
    columns: Columns = b""
    logprobs_width: int = 0
    splits_logprobs: bool = False
    narrow: VocabularyMap | None = None


@dataclass(slots=True)
class EngineInputs:
    """What changes from step to step. `lengths`, `seed` and `depth` become columns, behind the others.

    num_slots: a slot from here on is padding.
    records:   int32 [slots, width] with rows aligned to 16 bytes, if any slot has extra settings. A row starts from
               its slot's header, and its columns go over that. The kernel writes only the thinking budget's memo.
    seed:      an int64 for all slots, where the state has no seeds.
    given:     int32 [rows], tokens to score in place of draws.
    """

    num_slots: int
    columns: Columns
    records: Tensor | None
    seed: int | None
    logits: Tensor
    lengths: Tensor | None
    slots: Tensor | None
    bitmask: Tensor | None
    processed_logits: Tensor | None
    processed_rows: Tensor | None
    depth: int | Tensor | None
    given: Tensor | None
    drafts: ChainDrafts | TreeDrafts | None = None

    @classmethod
    def of(cls, drafts: type, *arguments: Any) -> "EngineInputs":
        """From the values of `ENGINE_ARGUMENTS`, and then the tensors of drafts of this class, in its order.

        A step passes them around like that, since building this object would be felt.
        """
        inputs, tensors = cls(*arguments[: len(ENGINE_ARGUMENTS)]), arguments[len(ENGINE_ARGUMENTS) :]
        if tensors:
            inputs.drafts = drafts(**{field.name: each for field, each in zip(fields(drafts), tensors, strict=False)})
        return inputs


ENGINE_ARGUMENTS = EngineInputs.__slots__[:-1]
