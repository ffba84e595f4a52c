"""`EngineSampler` itself: its options, and the checks and the launch of a step."""

import secrets
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from trt_sampler import sampling_utils
from trt_sampler.args import Args, largest
from trt_sampler.backends import BackendConfig, make_backend, resolve_device
from trt_sampler.backends.protocol import Serve
from trt_sampler.common import checks
from trt_sampler.common.constants import MAX_SORTED, MAX_VOCAB_SIZE
from trt_sampler.engine.extras import DEFAULT_MAX_IDS, ExtraLimits, Extras
from trt_sampler.engine.outputs import Shapes, allocate, output_shapes
from trt_sampler.engine.state import EngineState, bind_columns
from trt_sampler.features import Flag
from trt_sampler.features.scores import MODES
from trt_sampler.features.top_p_base import BASES
from trt_sampler.layout import Acceptance, RowError, Score
from trt_sampler.step import columns
from trt_sampler.step.checks import check_bitmask, check_logits, check_processed
from trt_sampler.step.draft_vocabulary import DraftVocabulary
from trt_sampler.step.engine_tensors import ChainDrafts, EngineInputs, EngineOutputs, TreeDrafts

_MODES = {
    **MODES,
    "adjusted": int(Score.ADJUSTED),
    "raw_logits": int(Score.LOGITS),
    "processed_logits": int(Score.PROCESSED | Score.LOGITS),
}
_INDEX_DTYPES = (torch.int32, torch.int64)
_SAMPLE_IS_SLOT = columns.slot_number("sample")
_MOST_FORMS = 4096
_SEED_STEP = 0x9E3779B97F4A7C15  # 2^64 over the golden ratio, so that the steps of nearby seeds never meet


@dataclass(frozen=True)
class Binding:
    """What `EngineSampler.bind` returns. It keeps the state's tensors alive.

    num_slots: how many slots all of them have.
    records:   those of the extra settings, if it has any.
    """

    state: EngineState
    num_slots: int
    columns: columns.Columns
    records: Tensor | None = None


@dataclass(slots=True)
class _Prepared:
    """All that follows from a step's form: its options, its stream, and its tensors' shapes, strides and dtypes."""

    launch: Serve
    shapes: Shapes
    score_columns: columns.Columns
    length_column: Callable[[int], columns.Columns]
    copies_logits: bool
    least_slots: int
    most_slots: int


class EngineSampler:
    """Draws, verifies and scores from an engine's own tensors. It commits nothing.

    max_slots:     the most slots that a state has, and the most entries in a step.
    max_drafts:    the most drafts of one entry. A step with drafts gives this many tokens and one more, with padding.
    acceptance:    how drafts that come with logits are verified. All three rules are lossless. Under "strict", every
                   slot's tokens are those of plain decoding, with the drafts of `draft` too.
    logprobs_mode: which distribution the logprobs are of. "adjusted" is that after the bias, penalties, bans and
                   temperature, and before the filters. The last two report logits in place of logprobs.
    top_p_base:    as in `SamplingParams`.
    max_list_ids:  the sum of the widths of a state's bias, allowed, early and bad-word lists.
    max_seq_len:   the width of a state's `tokens`, for extra settings that read them. The kernel then gets room
                   to edit so many more tokens of a row.
    seed:          for states without `seeds`. Tensor-parallel ranks need the same one.
    draft_to_target: the target's id for each column that `draft` gets, if the drafter has its own vocabulary.

    Raises ImportError without FlashInfer 0.6.4 or later, and RuntimeError without a GPU or the extension. Use it from
    one thread at a time, and on one CUDA stream or on streams that you order yourself.
    """

    def __init__(
        self,
        *,
        vocab_size: int,
        max_slots: int,
        device: str | torch.device = "cuda",
        max_drafts: int = 0,
        acceptance: Literal["rejection", "block", "strict"] = "rejection",
        logprobs_mode: Literal["raw", "tempered", "adjusted", "processed", "raw_logits", "processed_logits"] = "raw",
        top_p_base: Literal["filtered", "top_k", "row"] = "filtered",
        max_list_ids: int = 4096,
        max_seq_len: int | None = None,
        seed: int | None = None,
        draft_to_target: Sequence[int] | Tensor | None = None,
    ) -> None:
        sampling_utils.require_flashinfer()
        self.vocab_size = checks.integer("vocab_size", vocab_size, 1, MAX_VOCAB_SIZE)
        self.max_slots = checks.integer("max_slots", max_slots, 1, largest("max_num_sequences"))
        self.max_drafts = checks.integer("max_drafts", max_drafts, 0, largest("max_draft_len"))
        self._logprob_flags = int(Score.LOGPROBS | _MODES[checks.choice("logprobs_mode", logprobs_mode, _MODES)])
        self._top_p_base = checks.choice("top_p_base", top_p_base, BASES)
        self._max_list_ids = checks.integer("max_list_ids", max_list_ids)
        self._max_seq_len = 0 if max_seq_len is None else checks.integer("max_seq_len", max_seq_len, 1, 1 << 30)
        history = self._max_seq_len and self._max_seq_len + self.max_drafts
        self._seed = secrets.randbits(63) if seed is None else checks.seed("seed", seed)
        config = BackendConfig(
            vocab_size=self.vocab_size,
            num_slots=self.max_slots,
            max_drafts=self.max_drafts,
            max_edits=min(self._max_list_ids + history + 1, self.vocab_size),  # with a forced token
            acceptance=Acceptance.named(checks.choice("acceptance", acceptance, ("rejection", "block", "strict"))),
        )
        self.device = resolve_device(Args(vocab_size=1, device=device).device)
        with torch.inference_mode(False):
            self._backend = make_backend(config, self.device)
            self._draft_vocabulary = (
                None if draft_to_target is None else DraftVocabulary(draft_to_target, self.vocab_size, self.device)
            )
            # The kernel counts in the host's memory, so that reading the counts never waits.
            on_gpu = self.device.type == "cuda"
            self._failures = torch.zeros(1 + max(RowError), dtype=torch.int32, device="cpu", pin_memory=on_gpu)
        if self.max_drafts:
            self._backend.keep_proposals()
        self._failure_counts = self._failures.numpy().data
        self._prepared: dict[Any, _Prepared] = {}
        self._latest: _Prepared | None = None
        self._repeats = 0  # steps in a row that have had its form
        self._spare: list[EngineOutputs] = []

    def __del__(self) -> None:
        if hasattr(self, "_failures"):
            self._backend.wait_for_launches(own_stream=True)  # torch does not know that they write to the pinned counts

    @property
    def failures(self) -> dict[RowError, int]:
        """How many rows have failed for each cause, in the steps that the device has finished. It never waits."""
        counts = self._failure_counts.tolist()
        return {RowError(cause): count for cause, count in enumerate(counts) if count} if any(counts) else {}

    def make_extras(self, max_ids: int = DEFAULT_MAX_IDS) -> Extras:
        """A table for the settings that a state has no tensors for, with none set.

        Without `max_seq_len` it takes only the filters and forced ids, which read none of a slot's tokens.

        max_ids: the room for one slot's forced ids, thinking tags and DRY's breakers of several tokens.
        """
        limits = ExtraLimits(
            vocab_size=self.vocab_size,
            max_seq_len=self._max_seq_len,
            max_ids=checks.integer("max_ids", max_ids, 0, largest("max_forced_tokens")),
            top_p_base=self._top_p_base,
        )
        return Extras(limits, self.max_slots, self.device)

    def bind(self, state: EngineState, extras: Extras | None = None) -> Binding:
        """Checks the tensors once. Their values may change between steps; bind again if one is replaced.

        extras: from this sampler's `make_extras`. Its settings may change between steps too.

        Raises ValueError on a wrong shape, dtype, stride or device.
        """
        checks.instance("state", state, EngineState)
        base = BASES[self._top_p_base]
        bound, num_slots = bind_columns(state, self.vocab_size, self.device, base, self._max_list_ids)
        records = None if extras is None else self._check_extras(extras, state)
        return Binding(state, min(num_slots, self.max_slots), bound, records)

    def step(
        self,
        binding: Binding,
        logits: Tensor,
        *,
        lengths: Tensor | None = None,
        positions: Tensor | None = None,
        slots: Tensor | None = None,
        drafts: ChainDrafts | TreeDrafts | None = None,
        logprobs: int | None = None,
        named_logprobs: int = 0,
        max_kept_ids: int | None = None,
        bitmask: Tensor | None = None,
        processed_logits: Tensor | None = None,
        processed_rows: Tensor | None = None,
        flat: bool = False,
        split_logprobs: bool = False,
    ) -> EngineOutputs:
        """One launch on the current stream. It never waits, and writes to no input.

        logits:         [rows, >= vocab_size] bf16, fp16 or fp32: a row for each entry, or those that `drafts` lays out.
        lengths:        [B] int32 or int64, how many tokens each entry's last row follows, drafts included.
        positions:      instead of `lengths`: the position of that row's input token, which is one less.
        slots:          [B] int32 or int64, each entry's place in the state, and none twice. By default entry b is in
                        slot b. One out of range, such as -1, is padding.
        logprobs:       report each token's logprob and rank, and this many of the best tokens.
        named_logprobs: the most named ids to report, in place of the best tokens, for a slot that has some.
        max_kept_ids:   report each kept set, as ids if it has at most this many.
        bitmask, processed_logits, processed_rows: as in `StepInputs`. A processed row has had all of its bias,
                        penalties and bans, so those of the state are not applied to it. Extra settings are.
        flat:           for a step without drafts, give the tokens as [B].
        split_logprobs: give the tokens' logprobs apart from the other columns, and the least fp32 for -inf.

        A bad row (NaN, +inf, or nothing left to draw) fails alone: see `EngineOutputs.errors`.
        Raises ValueError before the launch on a wrong shape, dtype or device.
        """
        tensors: tuple[Any, ...] = logits, lengths, positions, slots, bitmask, processed_logits, processed_rows
        stream, is_captured = self._backend.current_stream()
        records = (binding if type(binding) is Binding else checks.instance("binding", binding, Binding)).records
        form: Any
        try:
            options: tuple[Any, ...] = logprobs, named_logprobs, max_kept_ids, flat, split_logprobs, records is None
            if isinstance(drafts, TreeDrafts):
                tensors += drafts.input_ids, drafts.first_children, drafts.next_siblings
                options += (drafts.max_tokens,)
            elif drafts is not None:
                tensors += drafts.first_rows, drafts.input_ids, drafts.input_indices, drafts.logits
            layouts = [
                None if each is None else (each.shape, each.stride(), each.dtype, each.device) for each in tensors
            ]
            form = (stream, is_captured, options, *layouts)
            prepared = self._prepared.get(form)
        except (AttributeError, TypeError):  # the checks say what is wrong
            form = prepared = None
        inputs = EngineInputs(
            logits, b"", slots, 0, lengths is None, drafts, bitmask, processed_logits, processed_rows, self._failures
        )
        inputs.records, inputs.splits_logprobs = records, split_logprobs
        if prepared is None:
            prepared = self._prepare(inputs, lengths, positions, logprobs, named_logprobs, max_kept_ids, flat)
            if len(self._prepared) == _MOST_FORMS:
                self._prepared.clear()
            self._prepared[form] = prepared

        if prepared.least_slots > binding.num_slots:
            raise ValueError(
                f"the step has {prepared.least_slots} entries, and the state and max_slots allow {binding.num_slots}"
            )
        if prepared.copies_logits:
            inputs.logits = logits.contiguous()
        inputs.num_slots = min(binding.num_slots, prepared.most_slots)
        counts = tensors[1 if positions is None else 2]
        inputs.columns = binding.columns + prepared.length_column(counts.data_ptr()) + prepared.score_columns
        if binding.state.seeds is None:
            if is_captured:
                raise ValueError("a graph would repeat its noise: give the state `seeds`")
            self._seed = (self._seed + _SEED_STEP) % 2**64
            inputs.columns += columns.constant("seed", self._seed) + _SAMPLE_IS_SLOT

        # The longer a form has lasted, the more steps' outputs are allocated at once. A graph's must be its own.
        if prepared is not self._latest:
            self._latest, self._repeats, self._spare = prepared, 0, []
        self._repeats += not is_captured
        if not self._spare:
            self._spare = allocate(prepared.shapes, self.device, self._repeats if self._repeats > 3 else 1)
        out = self._spare.pop()
        prepared.launch(inputs, out)
        return out

    def draft(
        self,
        binding: Binding,
        logits: Tensor,
        *,
        depth: int | Tensor,
        lengths: Tensor | None = None,
        positions: Tensor | None = None,
        slots: Tensor | None = None,
        bitmask: Tensor | None = None,
    ) -> Tensor:
        """Draws each entry's next draft under all of its slot's settings, in one launch. Returns int64 ids [B].

        The sampler keeps what each draft was drawn from, and the slot's next `step` verifies it against that. The
        state needs `seeds`, and must already count the tokens of the latest step.

        logits:  [B, >= vocab_size], the drafter's, or as wide as `draft_to_target`.
        depth:   how many drafts of this step come before: a number, or an int32 or int64 tensor with one value or B.
                 Those drafts are the slot's latest from this method, and count towards its penalties and bans.
        lengths: [B], how many tokens the draft follows, with those drafts. The other arguments are as in `step`.

        Padding, a bad row and an unfinished prefill draft token 0.
        """
        device, narrow = self.device, self._draft_vocabulary
        if not self.max_drafts or checks.instance("binding", binding, Binding).state.seeds is None:
            raise ValueError("drawing drafts needs a sampler with max_drafts, and a state with seeds")
        counts = self._check_lengths(lengths, positions)
        size = counts.shape[0]
        logits = check_logits(logits, size, self.vocab_size if narrow is None else 0, device)
        if narrow is not None:
            narrow.check_width("logits", logits)
        if slots is not None:
            checks.tensor("slots", slots, (size,), device, _INDEX_DTYPES)
        if bitmask is not None:
            check_bitmask(bitmask, size, self.vocab_size, device)
        bound = binding.columns + columns.values_by_entry("length", counts)(counts.data_ptr())
        if isinstance(depth, Tensor):
            depth = depth.reshape(-1)
            checks.tensor("depth", depth, (1 if len(depth) == 1 else size,), device, _INDEX_DTYPES, contiguous=False)
            bound += columns.values_by_entry("draft_depth", depth)(depth.data_ptr())
        else:
            bound += columns.constant("draft_depth", checks.integer("depth", depth, 0, self.max_drafts - 1))
        inputs = EngineInputs(
            logits, bound, slots, binding.num_slots, lengths is None, None, bitmask, None, None, self._failures
        )
        inputs.records = binding.records
        tokens = torch.empty(size, dtype=torch.int64, device=device)
        self._backend.propose_for_engine(inputs, tokens, None if narrow is None else narrow.map)
        return tokens

    def score(self, logits: Tensor, token_ids: Tensor, *, logprobs: int = 0) -> EngineOutputs:
        """Scores given tokens, such as a prompt's, in one launch and with the code that scores a step's.

        logits:    [rows, >= vocab_size]. No setting applies, so the logprobs are raw, or logits in those two modes.
        token_ids: [rows] int32 or int64. An id outside the vocabulary scores -inf, and ranks behind every token.
        logprobs:  how many of the best tokens to report too.
        """
        device = self.device
        checks.tensor("token_ids", token_ids, (None,), device, _INDEX_DTYPES, contiguous=False)
        size = token_ids.shape[0]
        logits = check_logits(logits, size, self.vocab_size, device)
        num_top = checks.integer("logprobs", logprobs, 0, min(MAX_SORTED, self.vocab_size))
        flags = self._logprob_flags & (Score.LOGPROBS | Score.LOGITS)
        bound = columns.constant("flags", Flag.SCORES) + columns.constant("score_flags", flags)
        bound += columns.constant("num_top", num_top)
        inputs = EngineInputs(logits, bound, None, size, 0, None, None, None, None, self._failures)
        inputs.given = token_ids.int().contiguous()
        (out,) = allocate(output_shapes(size, None, size, num_top, None, self.vocab_size), device)
        self._backend.prepare_to_serve(inputs, size, 1, num_top, None)(inputs, out)
        return out

    def _check_lengths(self, lengths: Tensor | None, positions: Tensor | None) -> Tensor:
        """Returns the one that was given."""
        counts = positions if lengths is None else lengths
        if counts is None or (lengths is not None and positions is not None):
            raise ValueError("give either lengths or positions")
        name = "positions" if lengths is None else "lengths"
        checks.tensor(name, counts, (None,), self.device, _INDEX_DTYPES, contiguous=False)
        return counts

    def _prepare(
        self,
        inputs: EngineInputs,
        lengths: Tensor | None,
        positions: Tensor | None,
        logprobs: int | None,
        named_logprobs: int,
        max_kept_ids: int | None,
        flat: bool,
    ) -> _Prepared:
        """Checks a step of a form that is new."""
        device, vocab_size, drafts = self.device, self.vocab_size, inputs.drafts
        counts = self._check_lengths(lengths, positions)
        size, given = counts.shape[0], inputs.logits
        inputs.logits = check_logits(given, size if drafts is None else None, vocab_size, device)
        rows = given.shape[0]
        if inputs.slots is not None:
            checks.tensor("slots", inputs.slots, (size,), device, _INDEX_DTYPES)
        most_slots, nodes = self.max_slots, 1
        if isinstance(drafts, TreeDrafts):
            nodes = self._check_tree(drafts, size, rows)
            inputs.length_bias += nodes - 1  # to the length of a chain's last row
        elif drafts is not None:
            most_slots, nodes = self._check_drafts(drafts, size, rows), 1 + self.max_drafts
        if inputs.bitmask is not None:
            check_bitmask(inputs.bitmask, rows, vocab_size, device)
        check_processed(inputs.processed_logits, inputs.processed_rows, rows, vocab_size, device)
        if flat and drafts is not None:
            raise ValueError("a step with drafts cannot give flat tokens")

        flags, num_top, width = 0, 0, None
        if logprobs is not None or named_logprobs:
            flags = self._logprob_flags
            num_top = checks.integer("logprobs", logprobs or 0, 0, min(MAX_SORTED, vocab_size))
            width = max(num_top, checks.integer("named_logprobs", named_logprobs))
        if max_kept_ids is not None:
            flags, max_kept_ids = flags | Score.KEPT_IDS, checks.integer("max_kept_ids", max_kept_ids, 1, MAX_SORTED)
        shapes = output_shapes(size, None if flat else nodes, rows, width, max_kept_ids, vocab_size)
        if inputs.splits_logprobs and width is not None:
            shapes |= {name: ((rows * (1 + width),), shapes[name][1]) for name in ("logprob_ids", "logprobs")}
        if isinstance(drafts, TreeDrafts):
            emitted = checks.integer("max_tokens", drafts.max_tokens or nodes, 1, nodes)
            shapes |= {"row_tokens": ((rows,), torch.int32), "emitted_rows": ((size, emitted), torch.int32)}
        return _Prepared(
            self._backend.prepare_to_serve(inputs, size, nodes, width, max_kept_ids),
            shapes,
            columns.constant("score_flags", flags) + columns.constant("num_top", num_top) if flags else b"",
            columns.values_by_entry("length", counts),
            inputs.logits is not given,
            size if inputs.slots is None else 0,
            most_slots,
        )

    def _check_extras(self, extras: Extras, state: EngineState) -> Tensor:
        """Returns their records."""
        limits = checks.instance("extras", extras, Extras).limits
        made_for = limits.vocab_size, limits.max_seq_len, limits.top_p_base, len(extras.records)
        if made_for != (self.vocab_size, self._max_seq_len, self._top_p_base, self.max_slots):
            raise ValueError("extras must come from this sampler's make_extras")
        checks.tensor("extras", extras.records, (None, None), self.device)
        if self._max_seq_len and state.tokens is None:
            raise ValueError("with max_seq_len, extra settings need a state that has tokens")
        if self._max_seq_len and state.tokens is not None and state.tokens.shape[1] > self._max_seq_len:
            raise ValueError(f"tokens has {state.tokens.shape[1]} columns, more than max_seq_len={self._max_seq_len}")
        return extras.records

    def _check_tree(self, tree: TreeDrafts, size: int, rows: int) -> int:
        """Returns its width."""
        checks.tensor("input_ids", tree.input_ids, (size, None), self.device, _INDEX_DTYPES)
        width = checks.integer("the width of input_ids", tree.input_ids.shape[1], 1, 1 + self.max_drafts)
        if rows != size * width:
            raise ValueError(f"logits must have {size * width} rows for these drafts, got {rows}")
        if tree.first_children is not None or tree.next_siblings is not None:
            for name in ("first_children", "next_siblings"):
                checks.tensor(name, getattr(tree, name), (size, width), self.device, (torch.int64,))
        return width

    def _check_drafts(self, drafts: ChainDrafts, size: int, rows: int) -> int:
        """Returns how many slots they can serve."""
        checks.tensor("first_rows", checks.instance("drafts", drafts, ChainDrafts).first_rows, (size + 1,), self.device)
        checks.tensor("input_ids", drafts.input_ids, (None,), self.device)
        if drafts.input_indices is not None:
            checks.tensor("input_indices", drafts.input_indices, (rows,), self.device, (torch.int64,))
        if drafts.logits is None:
            return self.max_slots
        checks.tensor(
            "drafts.logits",
            drafts.logits,
            (None, self.max_drafts, None),
            self.device,
            checks.FLOAT_DTYPES,
            contiguous=False,
        )
        if drafts.logits.stride(2) != 1 or not 0 < drafts.logits.shape[2] <= self.vocab_size:
            raise ValueError(
                f"drafts.logits must have 1 to {self.vocab_size} adjacent columns, "
                f"got shape {list(drafts.logits.shape)} and strides {drafts.logits.stride()}"
            )
        return drafts.logits.shape[0]
