"""Checks on values that users pass. Every error names the field, and shows at most a line of the value."""

from __future__ import annotations

import math
import numbers
import reprlib
from collections.abc import Collection, Iterable, Mapping, Sized
from itertools import islice
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from trt_sampler.common.lazy import torch

T = TypeVar("T")

FLOAT32_MAX = float(np.finfo(np.float32).max)
INT32_MAX = 2**31 - 1

# These two are made at their first use, like `torch` itself.
FLOAT_DTYPES: tuple[torch.dtype, ...]
TOP_K_DTYPES: tuple[torch.dtype, ...]
_DTYPES = {"FLOAT_DTYPES": ("bfloat16", "float16", "float32"), "TOP_K_DTYPES": ("int32", "int64")}


def _dtypes(name: str) -> tuple[torch.dtype, ...]:
    return tuple([getattr(torch, each) for each in _DTYPES[name]])


if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _DTYPES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return globals().setdefault(name, _dtypes(name))


class WrongType(TypeError, ValueError):
    """A value of the wrong type. It is a ValueError too, so one `except` covers all bad input."""


class _ShortRepr(reprlib.Repr):
    def repr1(self, value: Any, level: int) -> str:
        if isinstance(value, Mapping):
            value = {key: ... if "watermark" in str(key) else value[key] for key in islice(value, self.maxdict + 1)}
        elif isinstance(value, int) and value.bit_length() > 2000:  # Python may refuse to print so long a one
            return f"an integer of {value.bit_length()} bits"
        return super().repr1(value, level)


def shown(value: object) -> str:
    """A value as an error may show it: on one short line, and without a watermark's key."""
    return one_line(str(value) if isinstance(value, np.number) else _ShortRepr().repr(value), 80)


def one_line(text: str, width: int = 200) -> str:
    line = " ".join(text[: width + 1].splitlines())
    return line if len(text) <= width else f"{line[: width - 3]}..."


def wrong_type(name: str, value: object, expected: str) -> WrongType:
    return WrongType(f"{name} must be {expected}, got {shown(value)}")


def instance(name: str, value: object, kind: type[T]) -> T:
    if not isinstance(value, kind):
        raise wrong_type(name, value, f"a {kind.__name__}")
    return value


def integer(name: str, value: Any, low: int = 0, high: int = INT32_MAX) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise wrong_type(name, value, "an integer")
    if not low <= int(value) <= high:
        raise ValueError(f"{name} must be in [{low}, {high}], got {shown(value)}")
    return int(value)


def seed(name: str, value: Any) -> int:
    return integer(name, value, -(2**63), 2**64 - 1)


def real(name: str, value: Any, low: float = -FLOAT32_MAX, high: float = FLOAT32_MAX) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise wrong_type(name, value, "a number")
    try:
        number = float(value)  # compared as they are, numpy's narrow floats would round the bounds
    except OverflowError:
        number = math.nan
    if not low <= number <= high:  # NaN fails both comparisons
        raise ValueError(f"{name} must be in [{low:g}, {high:g}], got {shown(value)}")
    return number


def bias(name: str, value: Any) -> float:
    return real(name, value, low=-math.inf)


def boolean(name: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise wrong_type(name, value, "True or False")
    return bool(value)


def utf8(name: str, text: Any) -> bytes:
    if not isinstance(text, str):
        raise wrong_type(name, text, "a string")
    try:
        return text.encode()
    except UnicodeEncodeError as error:
        raise ValueError(f"{name} is not valid Unicode at character {error.start + 1}") from None


def choice(name: str, value: Any, options: Collection[Any]) -> Any:
    value = bool(value) if isinstance(value, np.bool_) else value
    for option in options:
        if isinstance(value, type(option)) and value == option:  # a string enum will do, but not 1 for True
            return option
    raise ValueError(f"{name} must be one of {', '.join(map(repr, options))}, got {shown(value)}")


def items(name: str, value: Any) -> list[Any]:
    listed = value.tolist() if isinstance(value, torch.Tensor | np.ndarray) else value
    if isinstance(listed, str | bytes | Mapping) or not isinstance(listed, Iterable):
        raise wrong_type(name, value, "a list")
    return list(listed)


def integers(name: str, value: Any, low: int = 0, high: int = INT32_MAX) -> tuple[int, ...]:
    values = items(name, value)
    if set(map(type, values)) <= {int} and (not values or low <= min(values) <= max(values) <= high):
        return tuple(values)  # long prompts take this path, which has no Python-level loop
    return tuple(integer(f"{name}[{i}]", item, low, high) for i, item in enumerate(values))


def some_integers(name: str, value: Any, low: int = 0) -> tuple[int, ...]:
    values = integers(name, value, low)
    if not values:
        raise ValueError(f"{name} must not be empty, got {shown(value)}")
    return values


def id_or_ids(name: str, value: Any) -> int | tuple[int, ...]:
    return integer(name, value) if _is_scalar(value) else integers(name, value)


def words(name: str, value: Any) -> tuple[int | tuple[int, ...], ...]:
    """A word is an id, or a sequence of ids."""
    return tuple(
        (integer if _is_scalar(word) else some_integers)(f"{name}[{i}]", word)
        for i, word in enumerate(items(name, value))
    )


def _is_scalar(value: Any) -> bool:
    return isinstance(value, numbers.Number) or getattr(value, "ndim", None) == 0


def in_vocabulary(name: str, largest_id: int, vocab_size: int) -> None:
    if largest_id >= vocab_size:
        raise ValueError(f"{name} holds id {largest_id}, outside the vocabulary of {vocab_size} tokens")


def at_most_tokens(name: str, ids: Sized, most: int) -> None:
    if len(ids) > most:
        raise ValueError(f"{name} may have at most {most} tokens, got {len(ids)}")


def within_limit(name: str, count: int, limit_name: str, limit: int) -> None:
    if count > limit:
        raise ValueError(f"{name} asks for {count}, more than Args.{limit_name}={limit}")


def tensor(
    name: str,
    value: Any,
    shape: tuple[int | None, ...],
    device: torch.device,
    dtypes: tuple[torch.dtype, ...] = (),
    *,
    contiguous: bool = True,
) -> None:
    """`None` in `shape` stands for any size. Without `dtypes` it must be int32."""
    dtypes = dtypes or (torch.int32,)
    if not isinstance(value, torch.Tensor):
        raise wrong_type(name, value, "a tensor")
    if value.dtype not in dtypes:
        raise WrongType(f"{name} must have dtype {' or '.join(map(str, dtypes))}, got {value.dtype}")
    if value.device != device:
        raise ValueError(f"{name} must be on device {device}, got {value.device}")
    actual = value.shape
    fits = len(actual) == len(shape)
    for due, size in zip(shape, actual):  # noqa: B905  a step's hot path, where a keyword or a generator is felt
        fits = fits and (due is None or due == size)
    if not fits:
        expected = ", ".join("any" if size is None else str(size) for size in shape)
        raise ValueError(f"{name} must have shape [{expected}], got {list(actual)}")
    if contiguous and not value.is_contiguous():
        raise ValueError(f"{name} must be contiguous, got strides {value.stride()}")


def per_row(name: str, value: Any, rows: torch.Tensor, dtypes: tuple[torch.dtype, ...]) -> torch.Tensor:
    """A tensor with one value for each of `rows`, on their device."""
    tensor(name, value, (rows.shape[0],), rows.device, dtypes, contiguous=False)
    return value


def floats_per_row(name: str, value: Any, rows: torch.Tensor) -> torch.Tensor:
    return per_row(name, value, rows, (*_dtypes("FLOAT_DTYPES"), torch.float64)).detach().float()
