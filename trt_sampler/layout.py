"""The enums that the host, the reference and the kernel share. cpp/abi/ is the other side.

Loading the extension checks that both sides agree.
"""

from enum import IntEnum


class FinishReason(IntEnum):
    """Why a sequence ended. On the device 0 means that it goes on."""

    END_ID = 1
    STOP_WORDS = 2
    LENGTH = 3
    CANCELLED = 4
    ERROR = 5
    REPETITION = 6


class RowError(IntEnum):
    """Why a row gave no token."""

    RAW_NOT_FINITE = 1
    ADJUSTED_NOT_FINITE = 2
    NOTHING_LEFT = 3
    MISPLACED = 4
    NEEDS_GATHER = 5
    UNPROCESSED = 6
    OUT_OF_RANGE = 7

    @property
    def message(self) -> str:
        return {
            RowError.RAW_NOT_FINITE: "the logits hold a NaN or +inf",
            RowError.ADJUSTED_NOT_FINITE: "a logit is NaN or +inf after processors, bias and penalties",
            RowError.NOTHING_LEFT: "nothing is left to draw: every token is banned or has a logit of -inf",
            RowError.MISPLACED: "the step lacks this sequence's logits row, or some of its request's beams",
            RowError.NEEDS_GATHER: "these settings need the whole row, not a vocabulary shard",
            RowError.UNPROCESSED: "the request has logits processors, and the step lacks their result for this row",
            RowError.OUT_OF_RANGE: "a length, a count or a token id lies outside the tensor that it indexes",
        }[self]


class Score(IntEnum):
    """Bits that say what a row reports, and about which distribution."""

    LOGPROBS = 1
    TEMPERED = 2
    PROCESSED = 4
    RAW_LOGPROB = 8
    ENTROPY = 16
    KEPT_IDS = 32
    LOGITS = 64  # for an engine: logits in place of logprobs
    ADJUSTED = 128  # for an engine: after the bias, penalties, bans and temperature, and before the filters


class MassBase(IntEnum):
    """What top-p's mass is a share of."""

    FILTERED = 0
    TOP_K = 1
    ROW = 2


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
    XTC = 4
    WATERMARK = 5


class Acceptance(IntEnum):
    STRICT = 0
    REJECTION = 1
    BLOCK = 2
    RELAXED = 3

    @classmethod
    def named(cls, name: str) -> "Acceptance":
        """The rule for `Args.acceptance`. Drafts without a distribution are strict under every lossless rule."""
        return cls.REJECTION if name == "auto" else cls[name.upper()]

    @property
    def by_probability(self) -> bool:
        """Whether it uses the distribution that a draft was drawn from."""
        return self in (Acceptance.REJECTION, Acceptance.BLOCK)


class Mode(IntEnum):
    """What a launch does with each row."""

    SAMPLE = 0  # choose tokens and commit them
    PROPOSE = 1  # draw a draft
    NOMINATE = 2  # list a vocabulary shard's candidates
    ELECT = 3  # choose among all shards' candidates and commit
    STATELESS = 4  # settings come with the call, and nothing is committed
    ENGINE = 5  # the same with an engine's state, drafts and layout
    ENGINE_PROPOSE = 6  # draw a draft from an engine's state
    FILTER = 7  # settings come with the call, and the kept set is written as a row, with no draw


class DraftKind(IntEnum):
    """How a draft is drawn, which decides how it can be verified."""

    SHARED = 1  # on the target's noise, under all of the request's settings
    FITTED = 2  # on the drafter's noise, under those settings, from the best few of its scaled logits
    TEMPERED = 3  # on the drafter's noise, from softmax(logits / T)
    FILTERED = 4  # the same under top-k and top-p, and that distribution is written as a row


class Ties(IntEnum):
    """What top-k and top-p do with the tokens that equal the last one that they keep."""

    SPLIT = 0  # the lower ids come first
    KEPT = 1  # all stay, but a greedy row keeps one token
    ALL_KEPT = 2  # only a row that is greedy by its temperature keeps one token


class ColumnKind(IntEnum):
    """Bits that say how a row without a record gets a field: see `step.columns`."""

    LOADS = 1
    WIDE = 2
    BY_ENTRY = 4
    LIMIT = 8
    NARROWS = 16  # an int64 goes into 4 bytes, clamped to 2^30 on either side of 0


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
