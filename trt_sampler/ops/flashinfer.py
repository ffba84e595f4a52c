"""Every call into FlashInfer's `sampling` module.

Rows are CUDA tensors and are never written. Except in `mask_top_k`, the parameters come from a guard, and rows are
fp32 and none is bad: a NaN makes some of these kernels spin or read out of bounds.
`top_k_top_p_sampling_from_logits` is left alone on purpose. It takes its softmax in the logits' dtype,
and at some sizes it turns to the `topk` module, which has another rule for ties and a build of its own.
The draws skip the public functions for those of `get_sampling_module()`, which take the same arguments in 0.6.4 and in
0.7.8. The layer below those does not.
"""

import functools
import importlib
import inspect
import sys
import threading
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from trt_sampler.ops.gate import diagnose_build_failure, flashinfer_is_at_least
from trt_sampler.ops.scratch import reused

MAX_ELEMENTS = (1 << 31) - 1  # row offsets are 32-bit
_MAX_ROWS = (1 << 16) - 1  # the radix top-p has its rows on the grid's y axis

# Before this version a block of the top-k mask can reset a barrier that another still waits at, which hangs the stream.
_SAFE_MASK_VERSION = "0.6.14"
_FEW_SMS = 16  # with no more, a top-k mask whose row needs several blocks is refused, or can hang

# Before this version all streams of a device share the top-k mask's scratch buffer, so each call brings its own.
_SCRATCH_PER_STREAM_VERSION = "0.7.8"
_SCRATCH_BYTES = 1 << 20
_SCRATCH_LOCK = threading.Lock()  # from that version on, two threads that allocate a stream's scratch at once fail

_EARLY_LAUNCH_VERSION = "0.7.8"  # its softmax may start before the kernel in front has ended, and waits before it reads

# From this version on, the top-p draw on sm_90 spreads a row over a cluster of blocks, which hold it in shared memory.
# The plain draw gives a row one block, whatever its width.
_CLUSTER_DRAW_VERSION = "0.7.4"
_CLUSTER_DRAW_WIDTHS = range(1 << 16, 400_000)  # one block is soon through fewer, and a cluster cannot hold many more
_PROBS_PER_SM = 48 << 10  # what shared memory holds. The rows of a larger batch would take turns.

_TOP_P_OFF = 16.0  # no mass reaches it
_NUMBERS_PER_CHUNK = 1 << 48

_softmax_scratch = reused(lambda device: torch.empty(_SCRATCH_BYTES, dtype=torch.uint8, device=device))


def build() -> None:
    """Load the module, compiling it if need be. It allocates nothing on the device."""
    with diagnose_build_failure():
        _sampling().get_sampling_module()


def wait(device: torch.device) -> None:
    """For the launches so far, so that a kernel that cannot run fails here."""
    with diagnose_build_failure():
        torch.cuda.synchronize(device)


def can_mask_top_k(logits: Tensor) -> bool:
    """Whether `mask_top_k` may be launched with this version of FlashInfer, on this GPU."""
    return flashinfer_is_at_least(_SAFE_MASK_VERSION) and _gpu(logits.get_device()).multi_processor_count > _FEW_SMS


def top_k_if_off() -> int:
    """The k that `mask_top_k` must get for a row whose top-k is off, or 0 where it survives any int32.

    Old versions may skip a row with k >= vocab by clearing a histogram that other blocks still read for the row
    before. So there such a row is masked like any other, and a guard then puts it back.
    """
    return 0 if flashinfer_is_at_least(_SCRATCH_PER_STREAM_VERSION) else 1


def _in_chunks(launch: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Calls `launch(rows, *others)` on dense runs of rows that the kernels can address, and diagnoses its failures.

    Those of `others` that have a value for each row are split with the rows.
    """
    _, *names = inspect.signature(launch).parameters

    def call(rows: Tensor, *others: Any) -> Tensor:
        count, width = rows.shape
        try:
            if count <= _MAX_ROWS and count * width <= MAX_ELEMENTS:
                return launch(_dense(rows, width), *others)
            results, step = [], min(_MAX_ROWS, MAX_ELEMENTS // width)
            for chunk, start in enumerate(range(0, count, step)):
                run = slice(start, start + step)
                parts = [each[run] if isinstance(each, Tensor) and len(each) == count else each for each in others]
                if "offset" in names:  # a row's noise follows its number within the call, which starts again
                    parts[names.index("offset")] = parts[names.index("offset")] + chunk * _NUMBERS_PER_CHUNK
                results.append(launch(_dense(rows[run], width), *parts))
            return torch.cat(results)
        except Exception:
            with diagnose_build_failure():  # entered only now, which costs a good call nothing
                raise

    return call


@_in_chunks
def mask_top_k(logits: Tensor, top_k: Tensor | int) -> Tensor:
    """Dense logits in their own dtype, with -inf below each row's k-th largest."""
    if flashinfer_is_at_least(_SCRATCH_PER_STREAM_VERSION):
        with _SCRATCH_LOCK:
            return _sampling().top_k_mask_logits(logits, top_k)
    scratch = logits.new_zeros(_SCRATCH_BYTES, dtype=torch.uint8)
    return _sampling().get_sampling_module().top_k_mask_logits(logits, *_tensor_and_number(top_k), scratch)


@_in_chunks
def softmax(scaled: Tensor) -> Tensor:
    """Of rows that peak at 0."""
    # The public function shares scratch between streams on some GPUs, and builds a module of its own there.
    launches_early = _gpu(scaled.get_device()).major >= 9 and flashinfer_is_at_least(_EARLY_LAUNCH_VERSION)
    return _sampling().get_sampling_module().softmax(_softmax_scratch(scaled), scaled, None, 1.0, launches_early)


@_in_chunks
def renorm_top_p(probs: Tensor, top_p: Tensor) -> Tensor:
    """Keep each token that has less than p of the mass strictly above it, and renormalise."""
    return _repeatable(_sampling().top_p_renorm_probs)(probs, top_p)


@_in_chunks
def draw(
    probs: Tensor, seed: Tensor, offset: Tensor, top_k: Tensor | None = None, top_p: Tensor | float | None = None
) -> Tensor:
    """int32 [rows], drawn from rows that sum to 1, under at most one of the two filters.

    `offset` counts random numbers. It and `seed` each have one value, or one for each row.
    """
    # The arguments are the rows, no indices, the filter, `deterministic`, no generator, the seed and the offset.
    module, seed = _sampling().get_sampling_module(), seed.contiguous()
    if top_k is not None:
        return module.top_k_sampling_from_probs(probs, None, top_k, 0, True, None, seed, offset)
    if top_p is not None:
        return module.top_p_sampling_from_probs(probs, None, *_tensor_and_number(top_p), True, None, seed, offset)
    return module.sampling_from_probs(probs, None, True, None, seed, offset)


def draw_soonest(probs: Tensor, seed: Tensor, offset: Tensor) -> Tensor:
    """`draw` without a filter, by the kernel that is expected to be faster for these rows.

    With a p that no mass reaches, the top-p kernel accepts its first candidate, which is a draw from the whole row.
    """
    (count, width), gpu = probs.shape, _gpu(probs.get_device())
    by_cluster = (
        gpu.major == 9
        and gpu.multi_processor_count > _FEW_SMS
        and width in _CLUSTER_DRAW_WIDTHS
        and count * width <= gpu.multi_processor_count * _PROBS_PER_SM
        and flashinfer_is_at_least(_CLUSTER_DRAW_VERSION)
    )
    return draw(probs, seed, offset, None, _TOP_P_OFF if by_cluster else None)


def _tensor_and_number(value: Tensor | float) -> tuple[Tensor | None, float]:
    return (value, 0) if isinstance(value, Tensor) else (None, value)


def _sampling() -> ModuleType:
    return sys.modules.get("flashinfer.sampling") or importlib.import_module("flashinfer.sampling")


@functools.cache
def _gpu(index: int) -> Any:
    return torch.cuda.get_device_properties(index)


@functools.cache
def _repeatable(kernel: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """The versions that sum with float atomics have a switch against it; the others need none."""
    if "is_deterministic" in inspect.signature(kernel).parameters:
        return functools.partial(kernel, is_deterministic=True)
    return kernel


def _dense(rows: Tensor, width: int) -> Tensor:
    """The kernels load 16 bytes at a time and know no strides."""
    if rows.stride() == (width, 1) and rows.data_ptr() % 16 == 0:
        return rows
    return rows.clone(memory_format=torch.contiguous_format)
