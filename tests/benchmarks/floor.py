"""The floor: one kernel that reads every logit and does next to nothing with it."""

import torch
import triton
import triton.language as tl

BLOCK = 8192
POLICIES = ("", "evict_first")  # for L2. This sampler uses both, so the floor is the quicker


@triton.jit
def _read_once(logits, out, count, BLOCK: tl.constexpr, POLICY: tl.constexpr):
    offsets = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    tl.store(
        out + tl.program_id(0), tl.max(tl.load(logits + offsets, mask=offsets < count, other=0, eviction_policy=POLICY))
    )


def read_once(logits, policy):
    blocks = triton.cdiv(logits.numel(), BLOCK)
    out = torch.empty(blocks, device=logits.device)
    return lambda: _read_once[(blocks,)](logits, out, logits.numel(), BLOCK, policy, num_warps=8)
