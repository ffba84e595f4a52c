"""Every call into Cake, FlashInfer's fused top-k and top-p over fp32 probabilities. It keeps exactly k."""

import importlib
from types import ModuleType

import torch
from torch import Tensor

from trt_sampler.ops import flashinfer, guard
from trt_sampler.ops.arguments import FilterArgs
from trt_sampler.ops.gate import diagnose_build_failure, flashinfer_is_at_least

MAX_TOP_K = 1024
_FIRST_VERSION = "0.7.1"

Workspace = tuple[Tensor, Tensor, Tensor]


def make_workspace(max_rows: int, device: torch.device) -> Workspace:
    """The probabilities, ids and count of each row's best tokens. Otherwise Cake keeps one for every batch size."""
    probs = torch.empty(1 << (max_rows - 1).bit_length(), MAX_TOP_K, dtype=torch.float32, device=device)
    return probs, torch.empty_like(probs, dtype=torch.int32), probs.new_empty(len(probs), dtype=torch.int32)


def serves(logits: Tensor, top_k_max: int) -> bool:
    """Whether Cake itself would take these CUDA rows. Where it would not, it falls back without a word."""
    if not (0 < logits.numel() <= flashinfer.MAX_ELEMENTS and flashinfer_is_at_least(_FIRST_VERSION)):
        return False
    probs = logits.new_empty(logits.shape, dtype=torch.float32)
    with diagnose_build_failure():
        return _cake().cake_sampling_route(probs, top_k_max) == "pipeline"


def draw(logits: Tensor, filters: FilterArgs, top_k_max: int, workspace: Workspace, seed: int, offset: int) -> Tensor:
    """int32 [rows], with -1 for a bad row. `seed` and `offset` are host values, which a captured graph would freeze."""
    # Cake sizes its buffers by `top_k_max`, and the guard caps k at the width of the rows that it sees.
    _, top_k, top_p = guard.limit(logits[:, :top_k_max], filters)
    scaled, is_bad = guard.scale(logits, filters.temperature)
    with diagnose_build_failure():
        tokens = _cake().top_k_top_p_sampling_from_probs(
            flashinfer.softmax(scaled),
            top_k,
            1.0 if top_p is None else top_p,
            top_k_max=top_k_max,
            philox_seed=seed,
            philox_offset=offset,
            workspace=tuple(buffer[: len(logits)] for buffer in workspace),
        )
    guard.mark_bad_rows(is_bad, tokens, None)
    return tokens


def _cake() -> ModuleType:
    return importlib.import_module("flashinfer.cake_sampling")
