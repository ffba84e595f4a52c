"""A slot's record while the features write it: the header and parameters, and then the lists that they point to."""

import ctypes
from typing import Any

import numpy as np

from trt_sampler.args import Args
from trt_sampler.common import checks


class Record:
    """header:         a `features.Header`, with its lengths filled in.
    draws:          whether the request samples. A greedy or beam request has no temperature and no filter.
    has_processors: whether it has logits processors.
    size:           how many int32 it holds so far.
    """

    def __init__(self, header: Any, args: Args, *, draws: bool, has_processors: bool) -> None:
        self.header, self.args, self.draws, self.has_processors = header, args, draws, has_processors
        self.size = ctypes.sizeof(header) // 4
        self._parts: list[np.ndarray] = [np.frombuffer(memoryview(header), np.int32)]

    def append(self, values: Any, dtype: type = np.int32) -> int:
        """Adds a list of int32 or fp32, and returns where it lies, in bytes from the start of the record."""
        at = 4 * self.size
        if len(values):
            self._parts.append(np.asarray(values, dtype).view(np.int32))
            self.size += len(values)
        return at

    def append_ids(self, name: str, ids: Any) -> int:
        """The same for token ids, which must lie in the vocabulary."""
        self.check_ids(name, ids)
        return self.append(ids)

    def check_ids(self, name: str, ids: Any) -> None:
        checks.in_vocabulary(name, max(ids, default=0), self.args.vocab_size)

    def write(self, into: np.ndarray) -> None:
        np.concatenate(self._parts, out=into)
