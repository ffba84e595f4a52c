"""Kept sets, which SGLang calls sampling masks, in the form that its own code packs. `info` is its batch's settings."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from trt_sampler.common.constants import GREEDY_TEMPERATURE_THRESHOLD, MAX_SORTED
from trt_sampler.engine import EngineOutputs


class Capture(NamedTuple):
    """Has the fields that `Sampler._build_sampling_mask_output` reads, for the rows that asked for their set.

    weights:   [rows, width], the probabilities that the token was drawn with, and 0 outside the set.
    token_ids: int32, like `weights`, the likeliest first. Without them `weights` spans the vocabulary.
    """

    weights: Tensor
    token_ids: Tensor | None
    batch_rows: Tensor
    selected_weight: None = None


def width_in_launch(info: Any) -> int | None:
    """The launch's `max_kept_ids`, or None where it need not report any set.

    SGLang admits such a request only with a top-k, which bounds its set. Past the launch's longest list, a width of 1
    makes every larger set come as bits.
    """
    if info.sampling_mask_batch_indices is None or info.facts.all_greedy:
        return None
    return widest if (widest := max(info.sampling_mask_top_ks)) <= MAX_SORTED else 1


def capture(out: EngineOutputs, logits: Tensor, info: Any) -> Capture:
    assert out.kept_counts is not None
    assert out.kept_ids is not None
    assert out.kept_masks is not None
    rows = info.sampling_mask_batch_indices
    tokens, counts, temperatures = out.tokens[rows, None], out.kept_counts[rows, None], info.temperatures[rows]
    # A row that is greedy by its temperature reports the whole vocabulary, though it could only draw one token.
    is_alone = (counts == 1) | (temperatures < GREEDY_TEMPERATURE_THRESHOLD)

    if max(info.sampling_mask_top_ks) > MAX_SORTED:
        is_kept = (_bits(out.kept_masks[rows])[:, : logits.shape[1]] & ~is_alone).scatter_(1, tokens, True)
        return Capture(_weights(logits[rows], is_kept, temperatures), None, rows)

    is_kept = torch.arange(out.kept_ids.shape[1], device=logits.device) < counts.masked_fill(is_alone, 1)
    ids = out.kept_ids[rows].where(is_kept & ~is_alone, tokens)  # the spare columns were never written
    weights, order = _weights(logits[rows[:, None], ids], is_kept, temperatures).sort(descending=True, stable=True)
    return Capture(weights, ids.gather(1, order).int(), rows)


def _bits(masks: Tensor) -> Tensor:
    places = torch.arange(8, dtype=torch.uint8, device=masks.device)
    return (masks[:, :, None] >> places & 1).flatten(1).bool()


def _weights(logits: Tensor, is_kept: Tensor, temperatures: Tensor) -> Tensor:
    return (logits.where(is_kept, -math.inf) / temperatures).softmax(-1)
