"""The noise of a marked draw. Its layout is a stored format: docs/watermark.md spells it out."""

from collections.abc import Iterable

from trt_sampler.backends.reference.context import Context
from trt_sampler.backends.reference.noise import Noise
from trt_sampler.backends.reference.repeats import repeat_lengths
from trt_sampler.common.constants import WATERMARK_MEMORY
from trt_sampler.layout import Purpose

_MULTIPLIER = 0x9E3779B97F4A7C15


def keyed_noise(key: int, tokens: Iterable[int]) -> Noise:
    """For the token that follows these."""
    digest = 0
    for token in tokens:
        digest = (digest + token + 1) * _MULTIPLIER % 2**64
        digest ^= digest >> 32
    return Noise(key, digest % 2**32, digest >> 32, Purpose.WATERMARK)


def noise(context: Context) -> Noise | None:
    """None where the request's own noise serves: at first, and after tokens that have occurred before."""
    header, size = context.header, context.header.watermark_context
    output = context.history[header.prompt_length :][-WATERMARK_MEMORY:]
    if len(output) < size or max(repeat_lengths(output)) >= size:
        return None
    return keyed_noise(header.watermark_key, output[-size:])
