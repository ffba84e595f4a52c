"""Columns: how a row that has no record gets its header and its features' parameters.

Each column fills one field. It works out `source + stride * slot`, and takes what lies at that address, or else the
number itself. So a field can be a tensor's value, the address of a tensor's row, or a constant. Whoever makes a column
keeps its tensor alive.
"""

import ctypes
import struct
from collections.abc import Iterator
from typing import NamedTuple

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
_LOADS, _NARROWS = int(ColumnKind.LOADS), int(ColumnKind.NARROWS)

PLACES = {
    name: (getattr(Header, name).offset, ColumnKind.WIDE * (ctypes.sizeof(kind) == 8))
    for name, kind in FIELD_TYPES.items()
}
"""The `to` and `kind` of each field's constant column."""


def of(*, by_entry: bool = False, **fields: float | Tensor | None) -> Columns:
    """A column for each field that is not None.

    A number is a constant. A vector gives the slot's value, or its only one, and a table the address of the slot's row.
    With `by_entry` a tensor goes by the step's entries, and not by their slots.
    """
    joined, index = b"", ColumnKind.BY_ENTRY if by_entry else 0
    for name, value in fields.items():
        if value is None:
            continue
        to, kind = PLACES[name]
        if isinstance(value, Tensor):
            size = value.element_size()
            if value.ndim == 1:
                kind |= _LOADS | (_NARROWS if size == 8 and not kind else 0)
            joined += _COLUMN.pack(value.data_ptr(), _stride_of(value) * size, to, kind | index)
        else:
            is_float = FIELD_TYPES[name] is FLOAT
            joined += _FLOAT_COLUMN.pack(value, to, kind) if is_float else _COLUMN.pack(int(value) % 2**64, 0, to, kind)
    return joined


def halves(low: str, high: str, vector: Tensor) -> Columns:
    """Two fields from the two halves of an int64."""
    address, stride = vector.data_ptr(), 8 * _stride_of(vector)
    return _COLUMN.pack(address, stride, PLACES[low][0], _LOADS) + _COLUMN.pack(
        address + 4, stride, PLACES[high][0], _LOADS
    )


def limit(field: str, most: int) -> Columns:
    """Fails a row whose field, which an earlier column fills, is greater. A call's limits must be adjacent."""
    return _COLUMN.pack(most, 0, PLACES[field][0], ColumnKind.LIMIT)


SAMPLE_IS_SLOT = _COLUMN.pack(0, 1, *PLACES["sample"])
"""Gives the rows that share a seed different noise."""


def unpack(columns: Columns) -> Iterator[FieldSource]:
    return (FieldSource(*fields) for fields in _COLUMN.iter_unpack(columns))


def _stride_of(tensor: Tensor) -> int:
    return tensor.stride()[0] if tensor.shape[0] > 1 else 0
