"""A slot's record while the host builds it."""

from typing import Any

import numpy as np

from trt_sampler.layout import HEADER_WORDS, Header


class Record:
    def __init__(self) -> None:
        self.header = Header()
        self.size = HEADER_WORDS
        self._parts: list[np.ndarray] = [np.frombuffer(memoryview(self.header), np.int32)]

    def append(self, values: Any) -> int:
        """Adds int32 words, and returns the offset of the first."""
        at = self.size
        if len(values):
            self._parts.append(np.asarray(values, np.int32).ravel())
            self.size += self._parts[-1].size
        return at

    def write(self, into: np.ndarray) -> None:
        np.concatenate(self._parts, out=into)
