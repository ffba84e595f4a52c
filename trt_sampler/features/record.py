"""A slot's record while the features write it: the header and parameters, and then the lists that they point to."""

import ctypes
from array import array
from typing import Any

import numpy as np

from trt_sampler.args import Args
from trt_sampler.common import checks


class Record:
    """header:         a `features.Header`, with its lengths filled in.
    draws:          whether the request samples. A greedy or beam request has no temperature and no filter.
    has_processors: whether it has logits processors.
    """

    def __init__(self, header: Any, args: Args, *, draws: bool, has_processors: bool) -> None:
        self.header, self.args, self.draws, self.has_processors = header, args, draws, has_processors
        self._bytes = bytearray(ctypes.sizeof(header))

    @property
    def size(self) -> int:
        """How many int32 it holds so far."""
        return len(self._bytes) // 4

    def append(self, values: Any, kind: str = "i") -> int:
        """Adds a list of int32, or with "f" of fp32, and returns where it lies, in bytes from the record's start."""
        at = len(self._bytes)
        self._bytes += values.data if isinstance(values, np.ndarray) else array(kind, values)
        return at

    def append_ids(self, name: str, ids: Any) -> int:
        """The same for token ids, which must lie in the vocabulary."""
        self.check_ids(name, ids)
        return self.append(ids)

    def check_ids(self, name: str, ids: Any) -> None:
        if ids:
            checks.in_vocabulary(name, max(ids), self.args.vocab_size)

    def write(self, into: np.ndarray) -> None:
        self._bytes[: ctypes.sizeof(self.header)] = memoryview(self.header)
        into[:] = np.frombuffer(self._bytes, np.int32)
