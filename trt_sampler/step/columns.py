"""Columns: how a row that has no record gets its header and its features' parameters.

Each column fills one field. It works out `source + stride * slot`, and takes what lies at that address, or else the
number itself. So a field can be a tensor's value, the address of a tensor's row, or a constant. Whoever makes a column
keeps its tensor alive.
"""

import ctypes
import struct
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from trt_sampler.features import FIELD_TYPES, Header
from trt_sampler.features.feature import FLOAT
from trt_sampler.layout import ColumnKind

MAX_COLUMNS = 48

Columns = bytes
"""Any number of columns, as the kernel reads them. `+` joins them."""


class FieldSource(NamedTuple):
    source: int
    stride: int
    to: int  # the field's offset in the header
    kind: int


COLUMN_FORMAT = "QiHH"
_COLUMN = struct.Struct(f"={COLUMN_FORMAT}")
_FLOAT_COLUMN = struct.Struct("=f8xHH")
_LOADS, _BY_ENTRY = int(ColumnKind.LOADS), int(ColumnKind.BY_ENTRY)
_PLACES = {
    name: (getattr(Header, name).offset, ColumnKind.WIDE * (ctypes.sizeof(kind) == 8))
    for name, kind in FIELD_TYPES.items()
}


def constant(field: str, value: float) -> Columns:
    if FIELD_TYPES[field] is FLOAT:
        return _FLOAT_COLUMN.pack(value, *_PLACES[field])
    return _COLUMN.pack(int(value) % 2**64, 0, *_PLACES[field])


def of(**fields: float | Tensor) -> Columns:
    """Each field from a number, or from a tensor's value for the slot."""
    return b"".join([(values if isinstance(each, Tensor) else constant)(name, each) for name, each in fields.items()])  # type: ignore[arg-type]


def values(field: str, tensor: Tensor, *, skip: int | None = None) -> Columns:
    """`tensor[slot]`, or the only value of a tensor that has one. With `skip`, the bytes of it from there on."""
    to, kind = _PLACES[field]
    if skip is None and not kind and tensor.dtype is torch.int64:
        kind = ColumnKind.NARROWS
    return _COLUMN.pack(tensor.data_ptr() + (skip or 0), _stride_of(tensor), to, kind | _LOADS)


def values_by_entry(field: str, like: Tensor) -> Callable[[int], Columns]:
    """From the address of a tensor with this one's layout to the column of `tensor[entry]`, or of its only value."""
    to, kind = _PLACES[field]
    stride, kind = _stride_of(like), kind | _LOADS | _BY_ENTRY
    return lambda address: _COLUMN.pack(address, stride, to, kind)


def rows(field: str, tensor: Tensor) -> Columns:
    """For a list: the address of `tensor[slot]`."""
    return _COLUMN.pack(tensor.data_ptr(), tensor.stride(0) * tensor.element_size(), *_PLACES[field])


def limit(field: str, most: int) -> Columns:
    """Fails a row whose field, which an earlier column fills, is greater. A call's limits must be adjacent."""
    return _COLUMN.pack(most, 0, _PLACES[field][0], ColumnKind.LIMIT)


def slot_number(field: str) -> Columns:
    return _COLUMN.pack(0, 1, *_PLACES[field])


def unpack(columns: Columns) -> Iterator[FieldSource]:
    return (FieldSource(*fields) for fields in _COLUMN.iter_unpack(columns))


def _stride_of(tensor: Tensor) -> int:
    return tensor.stride(0) * tensor.element_size() if tensor.shape[0] > 1 else 0
