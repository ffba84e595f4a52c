"""The header of a row that columns describe: see `step.columns`. It may start from a record of extra settings."""

import ctypes

from torch import Tensor

from trt_sampler.backends.reference.slot import Slot
from trt_sampler.features import FEATURES, Flag, Header, Use
from trt_sampler.layout import ColumnKind
from trt_sampler.step.columns import Columns, unpack


def read_slot(columns: Columns, entry: int, slot: int, vocab_size: int, records: Tensor | None = None) -> Slot:
    header = Header() if records is None else Header.from_buffer_copy(records[slot].numpy().data)
    extra, header.flags = header.flags, 0
    own_penalties, found = bytes(header.of_penalties), Slot(header, extra_flags=extra)
    for source, stride, to, kind in unpack(columns):
        if kind & ColumnKind.LIMIT:
            found.is_out_of_range |= ctypes.c_int32.from_buffer(header, to).value > source
            continue
        place, size = (
            source + stride * (entry if kind & ColumnKind.BY_ENTRY else slot),
            8 if kind & ColumnKind.WIDE else 4,
        )
        value = ctypes.string_at(place, size) if kind & ColumnKind.LOADS else place.to_bytes(8, "little")
        if kind & ColumnKind.NARROWS:
            number = min(max(ctypes.c_int64.from_address(place).value, -(2**30)), 2**30)
            value = number.to_bytes(4, "little", signed=True)
        ctypes.memmove(ctypes.addressof(header) + to, value, size)

    if extra & Flag.PENALTIES:  # they take the place of the engine's
        header.of_penalties = type(header.of_penalties).from_buffer_copy(own_penalties)

    # The flags come in as the features that have columns, and go out as those that are switched on.
    unchecked = header.flags & ~extra
    uses = {feature.flag: feature.settle(header, vocab_size) for feature in FEATURES if feature.flag & unchecked}
    header.flags = sum(flag for flag, use in uses.items() if use == Use.ON) | extra
    if Use.GREEDY in uses.values():
        header.flags &= ~Flag.WARPING
    return found
