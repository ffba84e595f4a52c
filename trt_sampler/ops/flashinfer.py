"""Every call into FlashInfer's `sampling` module.

Rows are CUDA tensors and are never written; parameters come from a guard. Except in
`mask_top_k`, rows are fp32 and none is bad: a NaN makes some of these kernels spin or read out of bounds.
`top_k_top_p_sampling_from_logits` is left alone on purpose. It takes its softmax in the logits' dtype,
and at some sizes it turns to the `topk` module, which has another rule for ties and a build of its own.
"""

import functools
import importlib
import inspect
import sys
import threading
from collections.abc import Callable
from types import ModuleType

import torch
from torch import Tensor

from trt_sampler.ops import twins
from trt_sampler.ops.gate import diagnose_build_failure, flashinfer_is_at_least

MAX_ELEMENTS = (1 << 31) - 1  # row offsets are 32-bit
_MAX_ROWS = (1 << 16) - 1  # the radix top-p has its rows on the grid's y axis

# Before this version all streams of a device share the top-k mask's scratch buffer, so each call brings its own.
_SCRATCH_PER_STREAM_VERSION = "0.7.8"
_SCRATCH_BYTES = 1 << 20
_SCRATCH_LOCK = threading.Lock()  # from that version on, two threads that allocate a stream's scratch at once fail
_FEW_SMS = 16  # with no more, a top-k mask whose row needs several blocks is refused, or can hang

_NUMBERS_PER_CHUNK = 1 << 48


def build() -> None:
    """Load the module, compiling it if need be. It allocates nothing on the device."""
    with diagnose_build_failure():
        _sampling().get_sampling_module()


def top_k_if_off() -> int:
    """The k that `mask_top_k` must get for a row whose top-k is off, or 0 where the vocabulary's size will do.

    Old versions may skip a row with k >= vocab by clearing a histogram that other blocks still read for the row
    before. So there such a row is masked like any other, and a guard then puts it back.
    """
    return 0 if flashinfer_is_at_least(_SCRATCH_PER_STREAM_VERSION) else 1


def mask_top_k(logits: Tensor, top_k: Tensor) -> Tensor:
    """Dense logits in their own dtype, with -inf below each row's k-th largest."""

    def launch(_: int, logits: Tensor, top_k: Tensor) -> Tensor:
        if logits.is_cuda and _has_few_sms(logits.get_device()):
            return twins.mask_top_k(logits, top_k)
        if flashinfer_is_at_least(_SCRATCH_PER_STREAM_VERSION):
            with _SCRATCH_LOCK:
                return _sampling().top_k_mask_logits(logits, top_k)
        scratch = logits.new_zeros(_SCRATCH_BYTES, dtype=torch.uint8)
        return _sampling().get_sampling_module().top_k_mask_logits(logits, top_k, 0, scratch)

    return _in_chunks(launch, logits, top_k)


def softmax(scaled: Tensor) -> Tensor:
    """Of rows that peak at 0."""

    def launch(_: int, scaled: Tensor) -> Tensor:
        # The public function shares scratch between streams on some GPUs, and builds a module of its own there.
        scratch = scaled.new_empty(_SCRATCH_BYTES, dtype=torch.uint8)
        return _sampling().get_sampling_module().softmax(scratch, scaled, None, 1.0, False)

    return _in_chunks(launch, scaled)


def renorm_top_p(probs: Tensor, top_p: Tensor) -> Tensor:
    """Keep each token that has less than p of the mass strictly above it, and renormalise."""

    def launch(_: int, probs: Tensor, top_p: Tensor) -> Tensor:
        return _repeatable(_sampling().top_p_renorm_probs)(probs, top_p)

    return _in_chunks(launch, probs, top_p)


def draw(probs: Tensor, top_k: Tensor | None, top_p: Tensor | None, seed: Tensor, offset: Tensor) -> Tensor:
    """int32 [rows], drawn from rows that sum to 1, under at most one of the two filters.

    `offset` counts random numbers. It and `seed` each have one value, or one for each row.
    """
    if top_k is not None:
        return _in_chunks(_draw, probs, seed, offset, top_k, "top_k_sampling_from_probs")
    if top_p is not None:
        return _in_chunks(_draw, probs, seed, offset, top_p, "top_p_sampling_from_probs")
    return _in_chunks(_draw, probs, seed, offset, None, "sampling_from_probs")


def _draw(chunk: int, probs: Tensor, seed: Tensor, offset: Tensor, limit: Tensor | None, kernel: str) -> Tensor:
    # A row's noise follows its number within the call, which starts again in each chunk.
    start = offset + chunk * _NUMBERS_PER_CHUNK if chunk else offset
    arguments = (probs,) if limit is None else (probs, limit)
    return getattr(_sampling(), kernel)(*arguments, deterministic=True, seed=seed.contiguous(), offset=start)


def _sampling() -> ModuleType:
    return sys.modules.get("flashinfer.sampling") or importlib.import_module("flashinfer.sampling")


@functools.cache
def _has_few_sms(device: int) -> bool:
    return torch.cuda.get_device_properties(device).multi_processor_count <= _FEW_SMS


@functools.cache
def _repeatable(kernel: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """The versions that sum with float atomics have a switch against it; the others need none."""
    if "is_deterministic" in inspect.signature(kernel).parameters:
        return functools.partial(kernel, is_deterministic=True)
    return kernel


def _in_chunks(launch: Callable[..., Tensor], rows: Tensor, *others: object) -> Tensor:
    """Join `launch(chunk number, rows, *others)` over runs of rows that the kernels can address.

    Those of `others` that have a value for each row are split with the rows.
    """
    count, width = rows.shape
    step = min(_MAX_ROWS, MAX_ELEMENTS // width)
    with diagnose_build_failure():
        if count <= step:
            return launch(0, _dense(rows), *others)
        results = []
        for chunk, start in enumerate(range(0, count, step)):
            run = slice(start, start + step)
            parts = [each[run] if isinstance(each, Tensor) and len(each) == count else each for each in others]
            results.append(launch(chunk, _dense(rows[run]), *parts))
        return torch.cat(results)


def _dense(rows: Tensor) -> Tensor:
    """The kernels load 16 bytes at a time and know no strides."""
    if rows.stride() == (rows.shape[1], 1) and rows.data_ptr() % 16 == 0:
        return rows
    return rows.clone(memory_format=torch.contiguous_format)
