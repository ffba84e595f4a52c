"""Launches that are prepared once, so that a step is one call into the extension, which takes the tensors themselves.

Reading a tensor's address, shape and strides there costs a fraction of what it does in Python.
"""

import ctypes
import struct
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any, NamedTuple

import torch

from trt_sampler.backends.library import RULE_PROPERTIES, load_extension
from trt_sampler.step.columns import PLACES

PreparedLaunch = Callable[..., None]

# torch's public call builds an object, which takes 20 times as long. A build for the CPU lacks this one.
_raw_stream: Any = getattr(torch._C, "_cuda_getCurrentRawStream", None)

_RULE = struct.Struct("=BBHHH")  # the `Rule` of cpp/host/arguments.h, and its properties
_INTEGER, _REAL, _ADDRESS, _DTYPE, _IS_WIDE, _SIZE, _STRIDE, _COLUMNS, _COLUMN, _END = range(RULE_PROPERTIES)


class Fields(NamedTuple):
    """The fields of a launch's struct that one argument fills. One that is None, or left off the end, fills none.

    value:          takes a tensor's address, or a number.
    number:         takes a number instead, where the argument may be either.
    is_wide:        takes whether a tensor's elements have 64 bits.
    shape, strides: a field, or "", for each of a tensor's first dimensions. Strides count elements.
    has_columns:    whether it is bytes of `step.columns`, which join the struct's `columns`.
    column:         a field of the header. The argument joins them as `columns.of(by_entry=True, ...)` would make it.
    """

    value: str = ""
    number: str = ""
    dtype: str = ""
    is_wide: str = ""
    shape: tuple[str, ...] = ()
    strides: tuple[str, ...] = ()
    has_columns: bool = False
    column: str = ""


class Launcher:
    """Calls the extension's functions on a device's current stream.

    used_other_streams: whether a call was on another stream than the one that was current at construction.
    """

    def __init__(self, device: int) -> None:
        self.extension, self._device = load_extension(), device
        self._own_stream, self.used_other_streams = _raw_stream(device), False

    def prepare(self, function: Any, base: ctypes.Structure, arguments: tuple[Fields, ...] = ()) -> PreparedLaunch:
        """Each call of the result fills in a copy of `base`, as it is now, from its arguments, and launches."""
        prepared = _with_rules(base, arguments)
        launch = self.bind(function, ctypes.addressof(prepared))
        launch.prepared = prepared  # type: ignore[attr-defined]  # it must outlive its address
        return launch

    def filled(self, base: ctypes.Structure, arguments: tuple[Fields, ...], *values: object) -> ctypes.Structure:
        """The struct that such a call would launch with."""
        copy, prepared = type(base)(), _with_rules(base, arguments)
        self.extension.fill(ctypes.addressof(copy), ctypes.sizeof(copy), ctypes.addressof(prepared), *values)
        return copy

    def bind(self, function: Any, first: int) -> PreparedLaunch:
        """The function with its first argument given. The result raises RuntimeError where CUDA fails."""
        device, own_stream = self._device, self._own_stream

        def call(*arguments: object) -> None:
            stream = _raw_stream(device)
            if stream != own_stream:
                self.used_other_streams = True
            if error := function(device, stream, first, *arguments):
                name = torch.cuda.get_device_name(device)
                raise RuntimeError(f"the CUDA extension failed on {name}: {self.extension.explain(error)}")

        return call


def _with_rules(base: ctypes.Structure, arguments: tuple[Fields, ...]) -> ctypes.Array[ctypes.c_char]:
    return ctypes.create_string_buffer(bytes(base) + _all_rules(type(base), arguments) + _RULE.pack(0, _END, 0, 0, 0))


@cache
def _all_rules(struct_type: Any, arguments: tuple[Fields, ...]) -> bytes:
    return b"".join([rule for index, fields in enumerate(arguments) for rule in _rules(struct_type(), index, fields)])


def _rules(base: Any, argument: int, fields: Fields) -> Iterator[bytes]:
    if fields.column:
        yield _RULE.pack(argument, _COLUMN, *PLACES[fields.column], type(base).columns.offset)
    number = fields.number or fields.value
    for name, kind, axis in (
        (number, _REAL if isinstance(getattr(base, number, 0), float) else _INTEGER, 0),
        (fields.value, _ADDRESS, 0),
        (fields.dtype, _DTYPE, 0),
        (fields.is_wide, _IS_WIDE, 0),
        ("columns" if fields.has_columns else "", _COLUMNS, 0),
        *((name, _SIZE, axis) for axis, name in enumerate(fields.shape)),
        *((name, _STRIDE, axis) for axis, name in enumerate(fields.strides)),
    ):
        if name:
            field = getattr(type(base), name)
            yield _RULE.pack(argument, kind, axis, field.size, field.offset)
