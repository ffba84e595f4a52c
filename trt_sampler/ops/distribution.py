"""From checked rows and settings to distributions and tokens, by the same steps on either set of bodies."""

from types import ModuleType
from typing import NamedTuple

import torch
from torch import Tensor

from trt_sampler.backends.slotless import backend_for
from trt_sampler.common.constants import MAX_VOCAB_SIZE
from trt_sampler.features import flags_of
from trt_sampler.layout import Ties
from trt_sampler.ops import flashinfer, guard, twins
from trt_sampler.ops.arguments import NO_LIMITS, Limits, Settings
from trt_sampler.ops.gate import require_flashinfer
from trt_sampler.step import columns

_FLAGS = columns.constant("flags", flags_of(lambda feature: feature.name in Settings._fields))
_TOP_K_OFF, _TOP_P_OFF = columns.constant("top_k", 0), columns.constant("top_p", 1)


class Bodies(NamedTuple):
    guard: ModuleType
    flashinfer: ModuleType


KERNELS, TWINS = Bodies(guard, flashinfer), Bodies(twins, twins)


def bodies_for(rows: Tensor) -> Bodies:
    """The kernels or their torch twins. The gate holds for both."""
    require_flashinfer()
    return KERNELS if rows.is_cuda and rows.shape[0] else TWINS


def masked_logits(bodies: Bodies, logits: Tensor, settings: Settings) -> tuple[Tensor, Limits]:
    """The logits after FlashInfer's top-k mask, with -inf throughout a bad row."""
    masked, limits = _raw_mask(bodies, logits, settings)
    return bodies.guard.mend(logits, logits.new_empty(logits.shape) if masked is None else masked, settings), limits


def staged_probs(bodies: Bodies, logits: Tensor, settings: Settings, ties: Ties = Ties.KEPT) -> Tensor:
    """FlashInfer's top-k mask, softmax and top-p, one after another."""
    masked, limits = _raw_mask(bodies, logits, settings)
    probs = bodies.flashinfer.softmax(bodies.guard.scale(logits, masked, settings, ties is Ties.KEPT))
    return probs if limits.top_p is None else bodies.flashinfer.renorm_top_p(probs, limits.top_p)


def filtered_logits(bodies: Bodies, logits: Tensor, settings: Settings) -> Tensor:
    """The logits that top-k and top-p keep, with all their ties, and -inf elsewhere."""
    if _fuses(bodies, logits):
        return _fused_filter(logits, settings, Ties.ALL_KEPT, None, as_probs=False)[0]
    masked, limits = masked_logits(bodies, logits, settings)
    if limits.top_p is None:
        return masked
    probs = bodies.flashinfer.renorm_top_p(staged_probs(bodies, masked, Settings()), limits.top_p)
    # Where top-p is off, a token whose probability underflows to 0 must stay.
    return masked.masked_fill_((probs == 0) & (limits.top_p[:, None] < 1), -torch.inf)


def draw_from_logits(
    bodies: Bodies, logits: Tensor, settings: Settings, ties: Ties, seed: Tensor, offset: Tensor
) -> tuple[Tensor, Tensor]:
    """The tokens that FlashInfer draws from the filtered probabilities, and those probabilities."""
    if _fuses(bodies, logits):
        probs, limits = _fused_filter(logits, settings, ties, offset, as_probs=True)
    else:
        probs, limits = staged_probs(bodies, logits, settings, ties), bodies.guard.limit(logits, Settings(), offset)
    return bodies.flashinfer.draw_soonest(probs, seed, limits.offset), probs


def inputs_of_cake(
    bodies: Bodies, logits: Tensor, settings: Settings, top_k_max: int
) -> tuple[Tensor, Tensor, Tensor | None]:
    """The probabilities before any filter, top-k and top-p. No k is above `top_k_max`, which is below the vocabulary.

    Cake chooses its kernel, and sizes its buffers, by `top_k_max`. The guard caps k at the width of the rows it sees.
    """
    top_k, top_p, _ = bodies.guard.limit(logits[:, :top_k_max], settings)
    assert top_k is not None
    return bodies.flashinfer.softmax(bodies.guard.scale(logits, None, Settings(settings.temperature))), top_k, top_p


def _raw_mask(bodies: Bodies, logits: Tensor, settings: Settings) -> tuple[Tensor | None, Limits]:
    """Rows that are bad or whose k is off may hold anything: `guard.scale` and `guard.mend` pass them over."""
    if settings.top_k is None:
        return None, NO_LIMITS if settings.top_p is None else bodies.guard.limit(logits, settings)
    limits = bodies.guard.limit(logits, settings, top_k_if_off=bodies.flashinfer.top_k_if_off())
    return bodies.flashinfer.mask_top_k(logits, limits.top_k), limits


def _fuses(bodies: Bodies, logits: Tensor) -> bool:
    return bodies is KERNELS and logits.shape[1] <= MAX_VOCAB_SIZE


def _fused_filter(
    logits: Tensor, settings: Settings, ties: Ties, offset: Tensor | None, *, as_probs: bool
) -> tuple[Tensor, Limits]:
    """The fused kernel finds bad rows itself. Its rules for values out of range differ, so it gets the guard's."""
    logits = logits if logits.stride(1) == 1 else logits.contiguous()
    limits, temperature = guard.limit(logits, settings, offset, top_p_if_zero=0.0), settings.temperature
    fields = (
        _FLAGS
        + (_TOP_K_OFF if limits.top_k is None else columns.values("top_k", limits.top_k))
        + (_TOP_P_OFF if limits.top_p is None else columns.values("top_p", limits.top_p))
    )
    if isinstance(temperature, Tensor):
        fields += columns.values("temperature", temperature)
    else:
        fields += columns.constant("temperature", temperature)
    out = torch.empty_like(logits, dtype=torch.float32 if as_probs else None, memory_format=torch.contiguous_format)
    backend_for(logits.device, logits.shape[1]).filter_rows(logits, fields, out, ties, as_probs=as_probs)
    return out, limits
