"""What a feature declares: its settings, its place in the pipeline, the room that it needs and its encoding."""

import ctypes
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from enum import IntEnum
from functools import partial
from typing import Any, ClassVar, Literal, NoReturn

from trt_sampler.args import Args
from trt_sampler.common import checks
from trt_sampler.features.fields import Params
from trt_sampler.features.record import Record

# The types of a feature's parameters. A list is where some int32 or fp32 items lie: see `Record.append`.
INT, FLOAT, LIST = ctypes.c_int32, ctypes.c_float, ctypes.c_int64
# A parameter in which the kernel notes how far it has searched the tokens, and what it found. The host leaves it 0.
MEMO = ctypes.c_uint64

fraction = partial(checks.real, low=0, high=1)


class Stage(IntEnum):
    """The pipeline, in order. A grammar's bitmask comes after the bans."""

    PROCESS = 0
    BIAS = 1
    PENALTY = 2
    BAN = 3
    FORCE = 4
    TEMPERATURE = 5
    FILTER = 6
    DRAW = 7
    STOP = 8
    RESULTS = 9


class Use:
    """What some values of a feature's parameters amount to. Not an enum, whose members are slow to reach."""

    OFF, ON, GREEDY = False, True, 2


@dataclass(frozen=True)
class Setting:
    """A field of `SamplingParams`.

    check:       `check(name, value)` returns the value to keep, or raises ValueError.
    flag, help:  how the command reads and describes it. None for a setting that it lacks; a tuple for choices.
    qualifies:   the steps of `explain` that it is part of. Without any it is a step of its own.
    starts_step: whether it switches those steps on by itself.
    with_beams:  the values that beam search can take, where that is not all.
    """

    name: str
    check: Callable[[str, Any], Any]
    flag: Literal["float", "int", "json", "switch"] | tuple[Any, ...] | None
    help: str = ""
    qualifies: tuple[str, ...] = ()
    starts_step: bool = False
    with_beams: tuple[Any, ...] | None = None


Need = tuple[str, str, int]
"""A limit in `Args`, a setting, and how much of the limit it takes. The needs of all settings add up."""


class Feature:
    """Each file in this folder has one subclass. The defaults are the safe ones, and put it on no shortcut.

    parameters:   its part of a record, as in cpp/features/<name>.cuh. None if it has no part and no flag.
    from_tensors: whether a row without a record can have it, in which case `settle` is its check.
    in_engines:   whether such a row can have it from a record of extra settings.
    routable:     whether backend="flashinfer" can draw a row that has it.
    suits_shards: for a filter, whether it gives the same result on the shards' best k tokens as on the row.
    """

    stage: ClassVar[Stage]
    settings: ClassVar[tuple[Setting, ...]] = ()
    parameters: ClassVar[Sequence[tuple[str, Any]] | None] = None
    from_tensors = False
    in_engines = False
    routable = False
    suits_shards = False

    def __init__(self, name: str, flag: int) -> None:
        self.name, self.flag = name, flag

    def check(self, params: Params) -> None:
        """Raises ValueError for settings that do not go together. Each has passed its own check."""

    def needs(self, params: Params) -> Iterable[Need]:
        return ()

    def room(self, args: Args) -> int:
        """The most items that `encode` appends to a record."""
        return 0

    def extra_edits(self, args: Args) -> int:
        """The most tokens that it changes or bans in a step, apart from those of the history."""
        return 0

    def encode(self, params: Params, record: Record) -> bool:
        """Writes its parameters and lists. Returns whether it is switched on. Raises ValueError on a wrong id."""
        return False

    def lookback(self, params: Params, record: Record) -> int:
        """How many of the latest tokens it reads when it is on. A beam takes over only so many from its parent."""
        return record.header.max_length if self.stage in (Stage.PENALTY, Stage.BAN) else 0

    def settle(self, header: Any, vocab_size: int) -> int:
        """What the unchecked parameters that came from columns amount to."""
        raise NotImplementedError


class Warper(Feature):
    """The temperature, or a filter: one number, under the feature's own name. Setting it makes a request sampled.

    off: the value that does nothing.
    """

    off: ClassVar[float]
    from_tensors = True

    def use(self, value: float, vocab_size: int) -> int:
        """`value` may be a NaN. Rounding it must not change the answer."""
        raise NotImplementedError

    def rounded(self, value: float) -> float:
        """A checked value as the device holds it."""
        return fp32(value)

    def encode(self, params: Params, record: Record) -> bool:
        value = getattr(params, self.name)
        is_on = value is not None and record.draws and self.use(value, record.args.vocab_size) == Use.ON
        if is_on or self.off:
            setattr(record.header, self.name, self.rounded(value) if is_on else self.off)
        return is_on

    def settle(self, header: Any, vocab_size: int) -> int:
        return self.use(getattr(header, self.name), vocab_size)


class Fraction(Warper):
    """A filter whose number lies between 0 and 1."""

    def rounded(self, value: float) -> float:
        return within_fraction(value, fp32(value))


class ReadOnly(dict[Any, Any]):
    """A dict that has been checked, so that nothing unchecked can reach the device."""

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError("this setting is read-only: make other settings with dataclasses.replace")

    __setitem__ = __delitem__ = __ior__ = clear = pop = popitem = setdefault = update = _refuse

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(frozenset(self.items()))

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


def fp32(value: float) -> float:
    return ctypes.c_float(value).value


def within_fraction(value: float, rounded: float) -> float:
    """Keeps a value that lies between 0 and 1 from being rounded to either, where it would mean something else."""
    return min(max(rounded, 2**-149), 1 - 2**-24) if 0 < value < 1 else rounded


def word_tokens(name: str, words: Iterable[int | Sequence[int]]) -> Need:
    """All kinds of word share a limit on the tokens of those that have several."""
    return "max_word_tokens", name, sum([len(word) for word in words if not isinstance(word, int) and len(word) > 1])
