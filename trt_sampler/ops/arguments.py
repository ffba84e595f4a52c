"""The arguments of the ops, as the host checks them.

A number is checked. A tensor's values cannot be without a sync, so the guards give every value a meaning.
"""

import math
from numbers import Integral, Real
from typing import NamedTuple

import torch
from torch import Tensor

from trt_sampler.common import checks
from trt_sampler.common.constants import MAX_TEMPERATURE

TopK = int | Tensor | None
TopP = float | Tensor | None
Temperature = float | Tensor | None

_INTEGERS, _REALS = (int, Integral), (float, Real)  # an abstract class is slow to ask


class FilterArgs(NamedTuple):
    """Each is a checked number, or a tensor [rows] with any stride and any values. None is off.

    A tensor is fp32, or for `top_k` int32 or int64. Numbers stay numbers, since making a tensor takes a launch.
    """

    temperature: float | Tensor = 1.0
    top_k: TopK = None
    top_p: TopP = None

    def as_tensors(self, rows: Tensor) -> tuple[Tensor, Tensor | None, Tensor | None]:
        def full(value: float | Tensor, dtype: torch.dtype) -> Tensor:
            return value if isinstance(value, Tensor) else rows.new_full(rows.shape[:1], value, dtype=dtype)

        return (
            full(self.temperature, torch.float32),
            None if self.top_k is None else full(self.top_k, torch.int32),
            None if self.top_p is None else full(self.top_p, torch.float32),
        )


def checked_rows(name: str, rows: Tensor) -> Tensor:
    """`rows` without its autograd history, or ValueError if no op can take it."""
    if not isinstance(rows, Tensor) or rows.dim() != 2 or rows.shape[1] == 0:
        raise ValueError(f"{name} must be a tensor of shape [rows, vocab >= 1], got {_describe(rows)}")
    if rows.dtype not in checks.FLOAT_DTYPES or not (rows.is_cuda or rows.is_cpu):
        raise ValueError(f"{name} must be bfloat16, float16 or float32 on cpu or cuda, got {_describe(rows)}")
    return rows.detach() if rows.requires_grad else rows


def checked_filters(
    rows: Tensor, temperature: Temperature = None, top_k: TopK = None, top_p: TopP = None
) -> FilterArgs:
    t = 1.0 if temperature is None else _checked_real("temperature", temperature, rows, math.inf)
    k = None if top_k is None else _checked_top_k(top_k, rows)
    p = None if top_p is None else _checked_real("top_p", top_p, rows, 1.0)
    return FilterArgs(t, k, None if isinstance(p, float) and p == 1 else p)


def sanitize_top_k(top_k: Tensor, vocab_size: int) -> Tensor:
    """A new int32 tensor with `vocab_size` for every k that means "off": below 1, or past the vocabulary."""
    if not isinstance(top_k, Tensor) or top_k.dtype not in checks.TOP_K_DTYPES:
        raise ValueError(f"top_k must be an int32 or int64 tensor, got {_describe(top_k)}")
    return torch.where(top_k > 0, top_k.clamp(max=vocab_size), vocab_size).to(torch.int32)


def seed_and_offset(
    device: torch.device, generator: torch.Generator | None, seed: Tensor | None, offset: Tensor | None, rows: int = 1
) -> tuple[Tensor, Tensor]:
    """The caller's pair once it is checked, or else a pair drawn from the generator. Each has 1 or `rows` values."""
    if seed is None and offset is None:
        if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            raise ValueError(
                f"seed and offset are required while a CUDA graph is captured, got generator={generator!r}"
            )
        pair = torch.randint(1 << 62, (2,), generator=checked_generator(generator, device), device=device)
        return pair[:1], pair[1:]
    return _checked_counter("seed", seed, device, rows), _checked_counter("offset", offset, device, rows)


def checked_generator(generator: torch.Generator | None, device: torch.device) -> torch.Generator | None:
    if generator is not None and checks.instance("generator", generator, torch.Generator).device.type != device.type:
        raise ValueError(f"generator must be on {device}, got one on {generator.device}")
    return generator


def _checked_counter(name: str, value: Tensor | None, device: torch.device, rows: int) -> Tensor:
    if isinstance(value, Tensor) and value.dtype is torch.int64 and value.device == device:
        shape = value.shape
        if len(shape) == 1 and (shape[0] == 1 or shape[0] == rows):
            return value
    shapes = "[1]" if rows == 1 else f"[1] or [{rows}]"
    raise ValueError(
        f"seed and offset must both be int64 tensors of shape {shapes} on {device}, got {name}={_describe(value)}"
    )


def _checked_top_k(top_k: int | Tensor, rows: Tensor) -> TopK:
    if isinstance(top_k, Tensor):
        is_ready = top_k.dtype in checks.TOP_K_DTYPES and _fits(top_k, rows)
        return top_k if is_ready else checks.per_row("top_k", top_k, rows, checks.TOP_K_DTYPES)
    if isinstance(top_k, bool) or not isinstance(top_k, _INTEGERS) or top_k < -1:
        raise ValueError(f"top_k must be None, an integer >= -1 or a tensor, got {checks.shown(top_k)}")
    return int(top_k) if 0 < top_k < rows.shape[1] else None


def _checked_real(name: str, value: float | Tensor, rows: Tensor, most: float) -> float | Tensor:
    if isinstance(value, Tensor):
        is_ready = value.dtype is torch.float32 and not value.requires_grad and _fits(value, rows)
        return value if is_ready else checks.floats_per_row(name, value, rows)
    if isinstance(value, bool) or not isinstance(value, _REALS) or not 0 <= value <= most:
        raise ValueError(f"{name} must be None, a number in [0, {most}] or a tensor, got {checks.shown(value)}")
    return float(min(value, MAX_TEMPERATURE))


def _fits(value: Tensor, rows: Tensor) -> bool:
    """Whether it has a value for each row. `checks` takes twice as long to tell, and is left to say what is wrong."""
    return value.device == rows.device and value.shape == (rows.shape[0],)


def _describe(value: object) -> str:
    if isinstance(value, Tensor):
        return f"a {value.dtype} tensor of shape {list(value.shape)} on {value.device}"
    return checks.shown(value)
