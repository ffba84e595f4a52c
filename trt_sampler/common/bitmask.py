"""Sets of tokens in xgrammar's layout: a token is bit `id % 32` of int32 number `id // 32`."""

import numpy as np


def bitmask_width(vocab_size: int) -> int:
    return (vocab_size + 31) // 32


def pack_bitmask(allowed: np.ndarray) -> np.ndarray:
    """From a bool for each token."""
    packed = np.zeros(4 * bitmask_width(len(allowed)), np.uint8)
    packed[: (len(allowed) + 7) // 8] = np.packbits(allowed, bitorder="little")
    return packed.view(np.int32)
