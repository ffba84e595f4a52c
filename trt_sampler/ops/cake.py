"""Every call into Cake, FlashInfer's fused top-k and top-p over fp32 probabilities. It keeps exactly k."""

import importlib
from types import ModuleType
from typing import NamedTuple

import torch
from torch import Tensor

from trt_sampler.ops.flashinfer import MAX_ELEMENTS
from trt_sampler.ops.gate import diagnose_build_failure, flashinfer_is_at_least

MAX_TOP_K = 1024
_FIRST_VERSION = "0.7.1"


class Workspace(NamedTuple):
    """Where Cake sorts each row's best tokens. Left to itself it keeps one for every batch size it meets."""

    probs: Tensor  # fp32 [capacity, MAX_TOP_K]
    ids: Tensor  # int32 [capacity, MAX_TOP_K]
    counts: Tensor  # int32 [capacity]

    @classmethod
    def for_rows(cls, rows: int, device: torch.device) -> "Workspace":
        capacity = 1 << (rows - 1).bit_length()
        return cls(
            torch.empty(capacity, MAX_TOP_K, dtype=torch.float32, device=device),
            torch.empty(capacity, MAX_TOP_K, dtype=torch.int32, device=device),
            torch.empty(capacity, dtype=torch.int32, device=device),
        )


def serves(logits: Tensor, top_k_max: int) -> bool:
    """Whether Cake itself would take these rows. Where it would not, it falls back without a word."""
    if not (logits.is_cuda and 0 < logits.numel() <= MAX_ELEMENTS and flashinfer_is_at_least(_FIRST_VERSION)):
        return False
    probs = logits.new_empty(logits.shape, dtype=torch.float32)
    with diagnose_build_failure():
        return _cake().cake_sampling_route(probs, top_k_max) == "pipeline"


def draw(
    probs: Tensor,
    top_k: Tensor,
    top_p: Tensor | None,
    *,
    top_k_max: int,
    workspace: Workspace,
    seed: int,
    offset: int,
    kept_probs: Tensor | None = None,
) -> Tensor:
    """int32 [rows]. `seed` and `offset` are host values, which a captured graph would freeze.

    No k may be above `top_k_max`. `kept_probs`, fp32 [rows, MAX_TOP_K], receives the probabilities that go with
    `workspace.ids`.
    """
    rows = probs.shape[0]
    with diagnose_build_failure():
        return _cake().top_k_top_p_sampling_from_probs(
            probs,
            top_k,
            1.0 if top_p is None else top_p,
            top_k_max=top_k_max,
            philox_seed=seed,
            philox_offset=offset,
            renorm_out=kept_probs,
            workspace=tuple(buffer[:rows] for buffer in workspace),
        )


def kept_ids(probs: Tensor, top_k: Tensor, top_p: Tensor | None, *, top_k_max: int) -> Tensor:
    """int64 [rows, top_k_max]: the ids that both filters keep, padded with the row's best. Graph-safe."""
    workspace = Workspace.for_rows(len(probs), probs.device)
    kept = probs.new_zeros(len(probs), MAX_TOP_K)
    draw(probs, top_k, top_p, top_k_max=top_k_max, workspace=workspace, seed=0, offset=0, kept_probs=kept)
    ids = workspace.ids[: len(probs), :top_k_max]
    return torch.where(kept[:, :top_k_max] > 0, ids, ids[:, :1]).long()


def _cake() -> ModuleType:
    return importlib.import_module("flashinfer.cake_sampling")
