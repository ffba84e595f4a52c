"""Checks a list of token ids that may be very long."""

from array import array
from contextlib import suppress
from typing import Any

import numpy as np
from torch import Tensor

from trt_sampler.common import checks


def token_array(name: str, value: Any) -> np.ndarray:
    """An int32 copy of what `checks.integers` accepts."""
    if isinstance(value, str):
        raise checks.wrong_type(name, value, "a list of token ids, so tokenise the text first")
    if isinstance(value, Tensor) and value.dtype in checks.TOP_K_DTYPES:
        value = value.numpy(force=True)
    if type(value) is np.ndarray and value.ndim == 1 and value.dtype.kind in "iu":
        if int(value.min(initial=0)) >= 0 and int(value.max(initial=0)) <= checks.INT32_MAX:
            return value.astype(np.int32)
    else:
        value = value if type(value) is list else checks.items(name, value)
        if set(map(type, value)) <= {int}:
            with suppress(OverflowError):
                ids = np.frombuffer(array("I", value), np.int32)  # "I" refuses a negative id, and is quicker than "i"
                if ids.min(initial=0) >= 0:
                    return ids
    return np.array(checks.integers(name, value), np.int32)
