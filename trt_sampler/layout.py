"""The formats that the host, the reference and the kernel share. cpp/layout.h is the other side.

A slot's whole state is one record of int32 words: a `Header`, then lists at the offsets that the
header gives, then the tokens. Loading the extension checks that both sides agree on all of this.
"""

import ctypes
from enum import IntEnum

import numpy as np

from trt_sampler.common.constants import GREEDY_TEMPERATURE_THRESHOLD


class FinishReason(IntEnum):
    """Why a sequence ended. On the device 0 means that it goes on."""

    END_ID = 1
    STOP_WORDS = 2
    LENGTH = 3
    CANCELLED = 4
    ERROR = 5


class RowError(IntEnum):
    """Why a row gave no token."""

    RAW_NOT_FINITE = 1
    ADJUSTED_NOT_FINITE = 2
    NOTHING_LEFT = 3
    MISPLACED = 4
    NEEDS_GATHER = 5

    @property
    def message(self) -> str:
        return {
            RowError.RAW_NOT_FINITE: "the logits hold a NaN or +inf",
            RowError.ADJUSTED_NOT_FINITE: "a logit is NaN or +inf after processors, bias and penalties",
            RowError.NOTHING_LEFT: "nothing is left to draw: every token is banned or has a logit of -inf",
            RowError.MISPLACED: "the step lacks this sequence's logits row, or some of its request's beams",
            RowError.NEEDS_GATHER: "these settings need the whole row, not a vocabulary shard",
        }[self]


class Flag(IntEnum):
    """Bits of `Header.flags`."""

    LOGPROBS = 1
    TEMPERED = 2
    PROCESSED = 4
    RAW_LOGPROB = 8
    ENTROPY = 16
    KEPT_IDS = 32
    BEAM = 64
    PENALTIES = 128
    BAD_WORDS = 256
    PLAIN = 512  # backend="flashinfer" draws this slot's tokens


class WordKind(IntEnum):
    """What a word does. A word is four ints: last token, kind, offset and length of the other tokens."""

    END = FinishReason.END_ID
    STOP = FinishReason.STOP_WORDS
    BAD = 3
    TOP_P_RESET = 4


class EarlyStopping(IntEnum):
    HEURISTIC = 0
    WHEN_FULL = 1
    NEVER = 2


class Purpose(IntEnum):
    """The low byte of the noise counter's last word."""

    TARGET = 0
    DRAFT = 1
    ACCEPTANCE = 2
    RESIDUAL = 3


class Acceptance(IntEnum):
    STRICT = 0
    REJECTION = 1
    BLOCK = 2
    RELAXED = 3

    @classmethod
    def named(cls, name: str) -> "Acceptance":
        """The rule for `Args.acceptance`. Drafts without a distribution are strict under every lossless rule."""
        return cls.REJECTION if name == "auto" else cls[name.upper()]


class Mode(IntEnum):
    """What a launch does with each row."""

    SAMPLE = 0  # choose tokens and commit them
    PROPOSE_SHARED = 1  # draft with all of the request's settings and the target's noise
    PROPOSE_TEMPERED = 2  # draft from softmax(logits / T) with the drafter's noise
    PROPOSE_PLAIN = 3  # draft from softmax(logits) with the drafter's noise
    NOMINATE = 4  # list a vocabulary shard's candidates
    ELECT = 5  # choose among all shards' candidates and commit
    STATELESS = 6  # settings come with the call, and nothing is committed
    WEIGH = 7  # block verification's first launch: find p / q of each draft


class StatusRow(IntEnum):
    """Rows of `StepOutputs.status`."""

    COUNT = 0
    FINISH = 1
    ERROR = 2
    PARENT = 3


class ScoreColumn(IntEnum):
    """Columns of `StepOutputs.scores`. From TOP on: (id, logprob) pairs, then the named ids' logprobs."""

    LOGPROB = 0
    RANK = 1
    RAW_LOGPROB = 2
    ENTROPY = 3
    KEPT_COUNT = 4
    NAMED_AT = 5  # where the named logprobs start, so that a row can be decoded alone
    TOP = 6


class BeamColumn(IntEnum):
    """Columns of `StepOutputs.beams`: the beam that goes on, and the hypothesis of this rank, if any."""

    CUMULATIVE = 0
    LOGPROB = 1
    ENDED_REASON = 2
    ENDED_PARENT = 3
    ENDED_TOKEN = 4
    ENDED_CUMULATIVE = 5
    ENDED_LOGPROB = 6
    ENDED_SCORE = 7


_int, _float = ctypes.c_int32, ctypes.c_float


class Header(ctypes.Structure):
    """The fixed part of a record. Lengths count the prompt; `*_at` are word offsets into the record."""

    _fields_ = (
        ("seed", ctypes.c_uint64),
        ("embedding_bias", ctypes.c_uint64),  # address of fp32 [vocab_size], or 0
        ("flags", _int),
        ("sample", _int),  # index among the request's samples or beams
        ("temperature", _float),
        ("top_k", _int),
        ("top_p", _float),
        ("min_p", _float),
        ("top_p_decay", _float),  # 0 is off
        ("top_p_min", _float),
        ("repetition_penalty", _float),
        ("presence_penalty", _float),
        ("frequency_penalty", _float),
        ("repetition_from", _int),
        ("count_from", _int),
        ("ngram", _int),
        ("prompt_length", _int),
        ("min_length", _int),
        ("max_length", _int),
        ("num_top", _int),
        ("num_named", _int),
        ("named_at", _int),
        ("num_biases", _int),
        ("biases_at", _int),  # (id, fp32 bias) pairs
        ("num_words", _int),
        ("words_at", _int),
        ("allowed_at", _int),  # a bitmask, or 0
        ("tokens_at", _int),
        ("first_slot", _int),
        ("num_beams", _int),
        ("num_endings", _int),  # end ids and stop words
        ("lookback", _int),  # how many of a beam's latest tokens its settings read
        ("length_penalty", _float),
        ("diversity_rate", _float),
        ("early_stopping", _int),
        ("num_widths", _int),
        ("widths_at", _int),
        ("hypotheses_at", _int),  # fp32 scores, best first; kept up in the first slot only
        # Steps write the rest.
        ("length", _int),
        ("finish", _int),
        ("cumulative", _float),  # a beam's logprob; -inf if it is dead
        ("num_hypotheses", _int),
        ("agreed", _int),  # all beams hold the same tokens before this position
        ("arrivals", _int),  # rows of this request that the current launch has finished
    )


HEADER_WORDS = ctypes.sizeof(Header) // 4
WORD_INTS = 4


def fp32(value: float) -> float:
    return _float(value).value


def is_greedy(temperature: float, top_k: int, top_p: float, min_p: float) -> bool:
    """The rule for greedy rows, in fp32 as on the device. A NaN counts as greedy."""
    samples = fp32(temperature) >= fp32(GREEDY_TEMPERATURE_THRESHOLD) and fp32(top_p) > 0 and fp32(min_p) < 1
    return top_k == 1 or not samples


def top_k_or_off(top_k: int | None, vocab_size: int) -> int:
    """`top_k` as a header holds it: 0 where it is unset, below 1, or cuts nothing."""
    return top_k if top_k is not None and 0 < top_k < vocab_size else 0


def bitmask_words(vocab_size: int) -> int:
    return (vocab_size + 31) // 32


def pack_bitmask(allowed: np.ndarray) -> np.ndarray:
    """From a bool for each token to int32 words: bit `id % 32` of word `id // 32`."""
    packed = np.zeros(4 * bitmask_words(len(allowed)), np.uint8)
    packed[: (len(allowed) + 7) // 8] = np.packbits(allowed, bitorder="little")
    return packed.view(np.int32)
