"""The noise behind every draw. Its layout is part of the API: docs/architecture.md spells it out."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from trt_sampler.common.constants import STRIP
from trt_sampler.layout import Purpose

_TOKEN_BIT = 1 << 31
_WORD = 2**32 - 1


def philox(counter: tuple[Any, Any, Any, Any], seed: int) -> tuple[Any, Any, Any, Any]:
    """Philox4x32-10. The counter's words are Python ints or uint64 arrays."""
    a, b, c, d = counter
    key_low, key_high = seed & _WORD, seed >> 32
    for _ in range(10):
        first, second = a * 0xD2511F53, c * 0xCD9E8D57
        a, b, c, d = second >> 32 ^ b ^ key_low, second & _WORD, first >> 32 ^ d ^ key_high, first & _WORD
        key_low, key_high = key_low + 0x9E3779B9 & _WORD, key_high + 0xBB67AE85 & _WORD
    return a, b, c, d


def uniform(bits: Any) -> Any:
    """In float64, strictly between 0 and 1."""
    return (bits + 0.5) / 2**32


def exponential(bits: Any) -> Any:
    return -np.log1p(-uniform(bits))


@dataclass(frozen=True)
class Noise:
    """All noise of one draw. `depth` is the position less the step's first position, where that matters."""

    seed: int
    position: int
    sample: int
    purpose: Purpose = Purpose.TARGET
    depth: int = 0

    def exponentials(self, ids: torch.Tensor) -> torch.Tensor:
        """E for each id: its strip's least exponential, plus a fresh one unless it holds that place."""
        tokens = ids.numpy().astype(np.uint64)
        first, second, _, _ = self._hash(np.concatenate([tokens // STRIP, tokens | _TOKEN_BIT]))
        least, fresh = exponential(first).reshape(2, -1)
        holds_least = second[: len(tokens)] % STRIP == tokens % STRIP
        return torch.from_numpy(least / STRIP + np.where(holds_least, 0, fresh))

    def uniform(self) -> float:
        return uniform(self._hash(0)[0])

    def _hash(self, index: Any) -> tuple[Any, Any, Any, Any]:
        return philox((index, self.position, self.sample, (self.purpose | self.depth << 8) & _WORD), self.seed)
