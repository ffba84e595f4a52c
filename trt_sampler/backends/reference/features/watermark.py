"""The noise of a marked draw. Its layout is a stored format: docs/watermark.md spells it out."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from trt_sampler.backends.reference.context import Context
from trt_sampler.backends.reference.noise import Noise
from trt_sampler.backends.reference.repeats import repeat_lengths
from trt_sampler.common.constants import WATERMARK_MEMORY
from trt_sampler.layout import Purpose

_MULTIPLIER = 0x9E3779B97F4A7C15


def digest(tokens: Iterable[Any]) -> Any:
    """The 64-bit hash of a context. Its tokens are Python ints, or uint64 arrays for many contexts at once."""
    value = 0
    for token in tokens:
        value = (value + token + 1) * _MULTIPLIER & 2**64 - 1
        value ^= value >> 32
    return value


def keyed_noise(key: int, context_digest: Any) -> Noise:
    """For the token that follows a context."""
    return Noise(key, context_digest % 2**32, context_digest >> 32, Purpose.WATERMARK)


def unmarked_chance(output_length: int) -> float:
    """Keyed noise alone would continue equal beginnings alike. Unmarked draws part them, and matter most early on."""
    return 1 / 16 + 3 / output_length


def noise(context: Context) -> Noise | None:
    """None where the request's own noise serves: at first, after tokens that have occurred before, and by chance."""
    header, size = context.header, context.header.watermark_context
    output = context.history[header.prompt_length :][-WATERMARK_MEMORY:]
    if len(output) < size or max(repeat_lengths(output)) >= size:
        return None
    coin = replace(context.noise(Purpose.TARGET), purpose=Purpose.WATERMARK)
    if coin.uniform() < unmarked_chance(len(context.history) - header.prompt_length):
        return None
    return keyed_noise(header.watermark_key, digest(output[-size:]))
