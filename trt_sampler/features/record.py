"""A slot's record while the features write it: the header and parameters, and then the lists that they point to."""

import ctypes
from array import array
from typing import Any

import numpy as np

from trt_sampler.args import Args
from trt_sampler.common import checks
from trt_sampler.common.bitmask import pack_bitmask


class Record:
    """header:         a `features.Header`, with its lengths filled in.
    draws:          whether the request samples. A greedy or beam request has no temperature and no filter.
    has_processors: whether it has logits processors.
    address:        where it will lie, if a row without a record is to read it. Such a row's lists count from 0.
    """

    def __init__(self, header: Any, args: Args, *, draws: bool, has_processors: bool, address: int = 0) -> None:
        self._address = address
        self.header, self.args, self.draws, self.has_processors = header, args, draws, has_processors
        self._bytes = bytearray(ctypes.sizeof(header))

    @property
    def size(self) -> int:
        """How many int32 it holds so far."""
        return len(self._bytes) // 4

    def append(self, values: Any, kind: str = "i") -> int:
        """Adds a list of int32, or with "f" of fp32, and returns where it lies, in bytes from the record's start."""
        at = self._address + len(self._bytes)
        self._bytes += values.data if isinstance(values, np.ndarray) else array(kind, values)
        return at

    def append_ids(self, name: str, ids: Any) -> int:
        """The same for token ids, which must lie in the vocabulary."""
        self.check_ids(name, ids)
        return self.append(ids)

    def append_bitmask(self, name: str, ids: Any) -> int:
        """The same as a bit for each token of the vocabulary."""
        members, is_member = np.fromiter(ids, np.intp), np.zeros(self.args.vocab_size, bool)
        checks.in_vocabulary(name, members.max(), self.args.vocab_size)
        is_member[members] = True
        return self.append(pack_bitmask(is_member))

    def window(self, last_n: int | None) -> int:
        """A setting's count of latest tokens, or for None one that covers any sequence with its drafts."""
        return checks.INT32_MAX if last_n is None else last_n

    def check_ids(self, name: str, ids: Any) -> None:
        if ids:
            checks.in_vocabulary(name, max(ids), self.args.vocab_size)

    def write(self, into: np.ndarray) -> None:
        self._bytes[: ctypes.sizeof(self.header)] = memoryview(self.header)
        into[:] = np.frombuffer(self._bytes, np.int32)
