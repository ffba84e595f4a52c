"""`EngineSampler` itself: its options, and the calls that an engine makes."""

import secrets
from collections.abc import Sequence
from dataclasses import dataclass, replace
from types import NoneType
from typing import Any, Literal

import torch
from torch import Tensor

from trt_sampler import sampling_utils
from trt_sampler.args import Args, largest
from trt_sampler.backends import BackendConfig, make_backend, resolve_device
from trt_sampler.common import checks
from trt_sampler.common.constants import MAX_VOCAB_SIZE
from trt_sampler.engine.checks import INDEX_DTYPES, StepChecker
from trt_sampler.engine.extras import DEFAULT_MAX_IDS, ExtraLimits, Extras
from trt_sampler.engine.prepared import PreparedSteps
from trt_sampler.engine.state import EngineState, bind_columns
from trt_sampler.features.scores import MODES
from trt_sampler.features.top_p_base import BASES
from trt_sampler.layout import Acceptance, RowError, Score
from trt_sampler.step import columns
from trt_sampler.step.checks import as_int32_ids
from trt_sampler.step.draft_vocabulary import DraftVocabulary
from trt_sampler.step.engine_tensors import ChainDrafts, EngineForm, EngineOutputs, TreeDrafts

_MODES = {
    **MODES,
    "adjusted": int(Score.ADJUSTED),
    "raw_logits": int(Score.LOGITS),
    "processed_logits": int(Score.PROCESSED | Score.LOGITS),
}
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
        logprob_flags = int(Score.LOGPROBS | _MODES[checks.choice("logprobs_mode", logprobs_mode, _MODES)])
        top_p_base = checks.choice("top_p_base", top_p_base, BASES)
        self._max_list_ids = checks.integer("max_list_ids", max_list_ids)
        max_seq_len = 0 if max_seq_len is None else checks.integer("max_seq_len", max_seq_len, 1, 1 << 30)
        self._limits = ExtraLimits(vocab_size=self.vocab_size, max_seq_len=max_seq_len, top_p_base=top_p_base)
        history = max_seq_len and max_seq_len + self.max_drafts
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
            draft_vocabulary = (
                None if draft_to_target is None else DraftVocabulary(draft_to_target, self.vocab_size, self.device)
            )
            # The kernel counts in the host's memory, so that reading the counts never waits.
            on_gpu = self.device.type == "cuda"
            self._failures = torch.zeros(1 + max(RowError), dtype=torch.int32, device="cpu", pin_memory=on_gpu)
        if self.max_drafts:
            self._backend.keep_proposals()
        self._failure_counts = self._failures.numpy().data
        checker = StepChecker(
            self._backend, config, self.device, EngineForm(self._failures), logprob_flags, draft_vocabulary
        )
        self._steps, self._drafts, self._scores = (
            PreparedSteps(self._backend, self.device, check) for check in (checker.step, checker.draft, checker.score)
        )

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
        max_ids = checks.integer("max_ids", max_ids, 0, largest("max_forced_tokens"))
        return Extras(replace(self._limits, max_ids=max_ids), self.max_slots, self.device)

    def bind(self, state: EngineState, extras: Extras | None = None) -> Binding:
        """Checks the tensors once. Their values may change between steps; bind again if one is replaced.

        extras: from this sampler's `make_extras`. Its settings may change between steps too.

        Raises ValueError on a wrong shape, dtype, stride or device.
        """
        checks.instance("state", state, EngineState)
        base = BASES[self._limits.top_p_base]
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
        if type(binding) is not Binding:
            checks.instance("binding", binding, Binding)
        counts = positions if lengths is None else lengths if positions is None else None
        tensors: tuple[Any, ...] = logits, counts, slots, bitmask, processed_logits, processed_rows, None, None
        seed = max_tokens = None
        if isinstance(drafts, TreeDrafts):
            tensors += drafts.input_ids, drafts.first_children, drafts.next_siblings
            max_tokens = drafts.max_tokens
        elif isinstance(drafts, ChainDrafts):
            tensors += drafts.first_rows, drafts.input_ids, drafts.input_indices, drafts.logits
        elif drafts is not None:
            raise checks.wrong_type("drafts", drafts, "a ChainDrafts or a TreeDrafts")
        if binding.state.seeds is None:
            self._seed = seed = (self._seed + _SEED_STEP + 2**63) % 2**64 - 2**63
        options = lengths is None, logprobs, named_logprobs, max_kept_ids, flat, split_logprobs, max_tokens
        return self._steps.run(
            options, type(drafts), binding.num_slots, binding.columns, binding.records, seed, *tensors
        )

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
        if not self.max_drafts or checks.instance("binding", binding, Binding).state.seeds is None:
            raise ValueError("drawing drafts needs a sampler with max_drafts, and a state with seeds")
        counts = positions if lengths is None else lengths if positions is None else None
        if not isinstance(depth, Tensor):
            depth = checks.integer("depth", depth, 0, self.max_drafts - 1)
        elif depth.ndim != 1:
            depth = depth.reshape(-1)
        state = binding.num_slots, binding.columns, binding.records, None
        tensors = logits, counts, slots, bitmask, None, None, depth, None
        return self._drafts.run((lengths is None,), NoneType, *state, *tensors).tokens

    def score(self, logits: Tensor, token_ids: Tensor, *, logprobs: int = 0) -> EngineOutputs:
        """Scores given tokens, such as a prompt's, in one launch and with the code that scores a step's.

        logits:    [rows, >= vocab_size]. No setting applies, so the logprobs are raw, or logits in those two modes.
        token_ids: [rows] int32 or int64. An id outside the vocabulary scores -inf, and ranks behind every token.
        logprobs:  how many of the best tokens to report too.
        """
        checks.tensor("token_ids", token_ids, (None,), self.device, INDEX_DTYPES, contiguous=False)
        tensors = logits, None, None, None, None, None, None, as_int32_ids(token_ids)
        return self._scores.run((logprobs,), NoneType, token_ids.shape[0], b"", None, None, *tensors)

    def _check_extras(self, extras: Extras, state: EngineState) -> Tensor:
        """Returns their records."""
        limits = checks.instance("extras", extras, Extras).limits
        if replace(self._limits, max_ids=limits.max_ids) != limits or len(extras.records) != self.max_slots:
            raise ValueError("extras must come from this sampler's make_extras")
        checks.tensor("extras", extras.records, (None, None), self.device)
        if limits.max_seq_len and state.tokens is None:
            raise ValueError("with max_seq_len, extra settings need a state that has tokens")
        if limits.max_seq_len and state.tokens is not None and state.tokens.shape[1] > limits.max_seq_len:
            raise ValueError(f"tokens has {state.tokens.shape[1]} columns, more than max_seq_len={limits.max_seq_len}")
        return extras.records
