"""The watermark's key, from a flag, a file or the environment. It is a secret, so no message shows it."""

import os
import re
from typing import Any

from trt_sampler.features import SETTINGS

VARIABLE = "TRT_SAMPLER_WATERMARK_KEY"


def parse(name: str, value: Any) -> int:
    """A string will do too, since many JSON tools round a number of 64 bits."""
    try:
        if isinstance(value, str) and re.fullmatch(r"-?[0-9]+|0x[0-9a-f]+", text := value.strip().lower()):
            value = int(text, 16 if text.startswith("0x") else 10)
        return SETTINGS["watermark_key"].check(name, value)
    except ValueError:
        form = (
            "and a float has lost digits: use a string" if isinstance(value, float) else "in decimal or as 0x and hex"
        )
        raise ValueError(f"{name} must be an integer of at most 64 bits, {form}") from None


def from_environment() -> int:
    if not os.environ.get(VARIABLE):
        raise ValueError(f"the watermark needs a key: set {VARIABLE}, or give --watermark-key")
    return parse(VARIABLE, os.environ[VARIABLE])
