"""The bodies of `ops/flashinfer.py` in plain torch, with FlashInfer's rule for ties: all are kept.

Arguments are those of their namesakes there. All but `draw` run on any device without a sync.
"""

import numpy as np
import torch
from torch import Tensor


def mask_top_k(logits: Tensor, top_k: Tensor) -> Tensor:
    ordered = logits.sort(descending=True).values
    return logits.masked_fill(logits < ordered.gather(1, top_k.long()[:, None] - 1), -torch.inf)


def softmax(logits: Tensor, temperature: Tensor) -> Tensor:
    return (logits / temperature[:, None]).softmax(1)


def renorm_top_p(probs: Tensor, top_p: Tensor) -> Tensor:
    ordered = probs.sort(descending=True).values
    mass = ordered.cumsum(1, dtype=torch.float64)
    last_kept = (mass[:, :-1] < top_p[:, None] * mass[:, -1:]).sum(1, keepdim=True)
    kept = probs.masked_fill(probs < ordered.gather(1, last_kept), 0.0)
    return kept / kept.sum(1, keepdim=True)


def draw(probs: Tensor, top_k: Tensor | None, top_p: Tensor | None, seed: Tensor, offset: Tensor) -> Tensor:
    if not len(probs):  # empty CUDA batches come here too, since FlashInfer cannot launch one
        return probs.new_empty(0, dtype=torch.int32)
    if top_k is not None:
        probs = mask_top_k(probs, top_k).clamp_(min=0.0)
    if top_p is not None:
        probs = renorm_top_p(probs, top_p)
    key = torch.cat([seed, offset]).numpy().view(np.uint64)
    uniform = torch.from_numpy(np.random.Generator(np.random.Philox(key=key)).random((len(probs), 1)))
    mass = probs.cumsum(1, dtype=torch.float64)
    # The target lies in (0, total], so the first token to reach it has some mass of its own.
    return (mass < (1 - uniform) * mass[:, -1:]).sum(1, dtype=torch.int32)
