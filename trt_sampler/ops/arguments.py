"""The arguments of the ops: checked on the host, and brought into the ranges that the kernels survive.

A number is checked. A tensor's values cannot be without a sync, so every value is given a meaning.
"""

import math
from numbers import Integral, Real

import torch
from torch import Tensor

from trt_sampler.common import checks
from trt_sampler.common.constants import MAX_TEMPERATURE
from trt_sampler.layout import top_k_or_off

TopK = int | Tensor | None
TopP = float | Tensor | None
Temperature = float | Tensor | None

# FlashInfer's rejection loop never ends at p = 0, and its kernels flush denormals to 0.
MIN_TOP_P = 1e-20
# At p = 1 its radix top-p drops the tail that an fp32 sum cannot see. Each of the three radix passes
# spends at most twice the row's mass, so this p is never reached.
_TOP_P_OFF = 16.0


def checked_rows(name: str, rows: Tensor) -> Tensor:
    """`rows` without its autograd history, or ValueError if no op can take it."""
    if not isinstance(rows, Tensor) or rows.dim() != 2 or rows.shape[1] == 0:
        raise ValueError(f"{name} must be a tensor of shape [rows, vocab >= 1], got {_describe(rows)}")
    if rows.dtype not in checks.FLOAT_DTYPES or rows.device.type not in ("cpu", "cuda"):
        raise ValueError(f"{name} must be bfloat16, float16 or float32 on cpu or cuda, got {_describe(rows)}")
    return rows.detach()


def sanitize_top_k(top_k: Tensor, vocab_size: int) -> Tensor:
    """A new int32 tensor with `vocab_size` for every k that means "off": below 1, or past the vocabulary."""
    if not isinstance(top_k, Tensor) or top_k.dtype not in checks.TOP_K_DTYPES:
        raise ValueError(f"top_k must be an int32 or int64 tensor, got {_describe(top_k)}")
    return torch.where(top_k > 0, top_k.clamp(max=vocab_size), vocab_size).to(torch.int32)


def top_k_per_row(top_k: TopK, rows: Tensor) -> Tensor | None:
    """int32 [rows] in [1, vocab], or None if the host can tell that top-k is off."""
    vocab_size = rows.shape[1]
    if isinstance(top_k, Tensor):
        return sanitize_top_k(checks.per_row("top_k", top_k, rows, checks.TOP_K_DTYPES), vocab_size)
    if top_k is None:
        return None
    if isinstance(top_k, bool) or not isinstance(top_k, Integral) or top_k < -1:
        raise ValueError(f"top_k must be None, an integer >= -1 or a tensor, got {top_k!r}")
    if not top_k_or_off(top_k, vocab_size):
        return None
    return rows.new_full(rows.shape[:1], top_k, dtype=torch.int32)


def top_p_per_row(top_p: TopP, rows: Tensor) -> Tensor | None:
    """fp32 [rows], in [MIN_TOP_P, 1) or far above 1; None if the host can tell that top-p is off."""
    if top_p is None:
        return None
    values = _floats_per_row("top_p", top_p, rows, 1.0)
    if not isinstance(top_p, Tensor) and top_p == 1:
        return None
    return torch.where(values < 1, values.clamp(min=MIN_TOP_P), _TOP_P_OFF)


def temperature_per_row(temperature: Temperature, rows: Tensor) -> Tensor:
    """fp32 [rows], finite and not negative. None is 1, and NaN is 0."""
    values = _floats_per_row("temperature", 1.0 if temperature is None else temperature, rows, math.inf)
    return values.nan_to_num(0.0).clamp_(0.0, MAX_TEMPERATURE)


def seed_and_offset(
    device: torch.device, generator: torch.Generator | None, seed: Tensor | None, offset: Tensor | None
) -> tuple[Tensor, Tensor]:
    """The caller's pair once it is checked, or else a pair drawn from the generator."""
    if seed is None and offset is None:
        if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            raise ValueError(
                f"seed and offset are required while a CUDA graph is captured, got generator={generator!r}"
            )
        pair = torch.randint(1 << 62, (2,), generator=checked_generator(generator, device), device=device)
        return pair[:1], pair[1:]
    return _checked_counter("seed", seed, device), _checked_counter("offset", offset, device)


def checked_generator(generator: torch.Generator | None, device: torch.device) -> torch.Generator | None:
    if generator is not None and checks.instance("generator", generator, torch.Generator).device.type != device.type:
        raise ValueError(f"generator must be on {device}, got one on {generator.device}")
    return generator


def _checked_counter(name: str, value: Tensor | None, device: torch.device) -> Tensor:
    if not isinstance(value, Tensor) or (value.dtype, value.shape, value.device) != (torch.int64, (1,), device):
        raise ValueError(
            f"seed and offset must both be int64 tensors of shape [1] on {device}, got {name}={_describe(value)}"
        )
    return value


def _floats_per_row(name: str, value: float | Tensor, rows: Tensor, most: float) -> Tensor:
    if isinstance(value, Tensor):
        return checks.floats_per_row(name, value, rows)
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 <= value <= most:
        raise ValueError(f"{name} must be None, a number in [0, {most}] or a tensor, got {value!r}")
    return rows.new_full(rows.shape[:1], min(value, MAX_TEMPERATURE), dtype=torch.float32)


def _describe(value: object) -> str:
    if isinstance(value, Tensor):
        return f"a {value.dtype} tensor of shape {list(value.shape)} on {value.device}"
    return repr(value)
