"""Every call into Cake, FlashInfer's fused top-k and top-p over fp32 probabilities. It keeps exactly k."""

import importlib
from types import ModuleType
from typing import NamedTuple

import torch
from torch import Tensor

from trt_sampler.ops import flashinfer, guard
from trt_sampler.ops.arguments import FilterArgs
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
    is_addressable = logits.is_cuda and 0 < logits.numel() <= flashinfer.MAX_ELEMENTS
    if not (is_addressable and flashinfer_is_at_least(_FIRST_VERSION)):
        return False
    probs = logits.new_empty(logits.shape, dtype=torch.float32)
    with diagnose_build_failure():
        return _cake().cake_sampling_route(probs, top_k_max) == "pipeline"


def draw(
    logits: Tensor,
    filters: FilterArgs,
    top_k_max: int,
    workspace: Workspace,
    seed: int,
    offset: int,
    kept_probs: Tensor | None = None,
) -> Tensor:
    """int32 [rows], with -1 for a bad row. `seed` and `offset` are host values, which a captured graph would freeze.

    `kept_probs`, fp32 [rows, MAX_TOP_K], receives the probabilities that go with `workspace.ids`.
    """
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
            renorm_out=kept_probs,
            workspace=tuple(buffer[: len(logits)] for buffer in workspace),
        )
    guard.mark_bad_rows(is_bad, tokens, None)
    return tokens


def filter_logits(logits: Tensor, filters: FilterArgs, top_k_max: int) -> Tensor:
    """The logits that both filters keep, and -inf elsewhere. Graph-safe."""
    workspace = Workspace.for_rows(len(logits), logits.device)
    kept = logits.new_zeros(len(logits), MAX_TOP_K, dtype=torch.float32)
    is_bad = draw(logits, filters, top_k_max, workspace, 0, 0, kept)[:, None] < 0
    ids = workspace.ids[: len(logits), :top_k_max]
    ids = torch.where(kept[:, :top_k_max] > 0, ids, ids[:, :1]).long()  # the row's best stands in for the dropped
    values = logits.gather(1, ids).masked_fill_(is_bad, -torch.inf)
    return logits.new_full(logits.shape, -torch.inf).scatter_(1, ids, values)


def _cake() -> ModuleType:
    return importlib.import_module("flashinfer.cake_sampling")
