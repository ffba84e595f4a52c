"""The ops that draw tokens through FlashInfer, with one way to give them randomness.

The work is done by two registered operators, so that `torch.compile` sees each op as a single call.
"""

import torch
from torch import Generator, Tensor

from trt_sampler.ops import distribution
from trt_sampler.ops.arguments import (
    Temperature,
    TopK,
    TopP,
    checked_rows,
    seed_and_offset,
    temperature_per_row,
    top_k_per_row,
    top_p_per_row,
)


def sampling_from_probs_op(
    probs: Tensor,
    *,
    generator: Generator | None = None,
    seed: Tensor | None = None,
    offset: Tensor | None = None,
) -> Tensor:
    """Draw one token from each row of `probs`. Returns int32 [rows].

    probs:        [rows, vocab] in bf16, fp16 or fp32, any strides, read only. A row need not sum to 1.
                  A bad row (NaN, infinite, negative or all 0) gives token 0.
    seed, offset: int64 [1] on the device of `probs`, both or neither, read only. The same pair gives the
                  same tokens; add 1 to `offset` for new ones. They win over `generator`.
    generator:    used without them; None is the device's default generator.
    Never syncs. With `seed` and `offset` it can be captured in a CUDA graph and compiled.
    Raises ValueError on a wrong shape, dtype, device or number, and in a capture without `seed` and
    `offset`; ImportError without FlashInfer; RuntimeError if its kernels do not build.
    """
    probs = checked_rows("probs", probs)
    return _draw_from_probs(probs, None, None, *seed_and_offset(probs.device, generator, seed, offset))


def top_k_sampling_from_probs_op(
    probs: Tensor,
    top_k: TopK,
    *,
    generator: Generator | None = None,
    seed: Tensor | None = None,
    offset: Tensor | None = None,
) -> Tensor:
    """`sampling_from_probs_op` among each row's k most likely tokens and their ties.

    top_k: an integer or an integer tensor [rows]. None, 0, -1 and k >= vocab switch it off.
    """
    probs = checked_rows("probs", probs)
    k = top_k_per_row(top_k, probs)
    return _draw_from_probs(probs, k, None, *seed_and_offset(probs.device, generator, seed, offset))


def top_p_sampling_from_probs_op(
    probs: Tensor,
    top_p: TopP,
    *,
    generator: Generator | None = None,
    seed: Tensor | None = None,
    offset: Tensor | None = None,
) -> Tensor:
    """`sampling_from_probs_op` among each row's most likely tokens whose mass reaches p, and their ties.

    top_p: a number or a float tensor [rows]. None and 1 switch it off; 0 keeps the most likely alone.
    """
    probs = checked_rows("probs", probs)
    p = top_p_per_row(top_p, probs)
    return _draw_from_probs(probs, None, p, *seed_and_offset(probs.device, generator, seed, offset))


def top_k_top_p_sampling_from_logits_op(
    logits: Tensor,
    top_k: TopK,
    top_p: TopP,
    *,
    generator: Generator | None = None,
    seed: Tensor | None = None,
    offset: Tensor | None = None,
) -> Tensor:
    """Top-k, an fp32 softmax, top-p, then a draw as in `sampling_from_probs_op`. Both filters keep ties.

    logits:       [rows, vocab] in bf16, fp16 or fp32, any strides, read only. -inf bans a token.
                  A bad row (NaN, +inf or all -inf) gives token 0.
    top_k, top_p: None (off), a number or a tensor [rows].
    """
    logits = checked_rows("logits", logits)
    t, k, p = temperature_per_row(None, logits), top_k_per_row(top_k, logits), top_p_per_row(top_p, logits)
    return _draw_from_logits(logits, t, k, p, None, *seed_and_offset(logits.device, generator, seed, offset))


def sampling_batch_spec_dec_one_model(
    logits: Tensor,
    temperatures: Temperature,
    top_k: TopK,
    top_p: TopP,
    *,
    generator: Generator | None = None,
    seed: Tensor | None = None,
    offset: Tensor | None = None,
) -> Tensor:
    """Draw int32 [rows] from `compute_probs_from_logits(logits, temperatures, top_k, top_p)`.

    Greedy and sampled rows mix freely, and no branch depends on a tensor's values, so one captured graph
    serves every mix. Randomness and errors are those of `sampling_from_probs_op`.
    """
    logits = checked_rows("logits", logits)
    t = temperature_per_row(temperatures, logits)
    k, p = top_k_per_row(top_k, logits), top_p_per_row(top_p, logits)
    greedy = distribution.is_greedy(t, k, p)
    return _draw_from_logits(logits, t, k, p, greedy, *seed_and_offset(logits.device, generator, seed, offset))


@torch.library.custom_op("trt_sampler::draw_from_probs", mutates_args=())
def _draw_from_probs(probs: Tensor, top_k: Tensor | None, top_p: Tensor | None, seed: Tensor, offset: Tensor) -> Tensor:
    bodies = distribution.bodies_for(probs)
    return bodies.draw(distribution.from_weights(probs), top_k, top_p, seed, offset)


@torch.library.custom_op("trt_sampler::draw_from_logits", mutates_args=())
def _draw_from_logits(
    logits: Tensor,
    temperature: Tensor,
    top_k: Tensor | None,
    top_p: Tensor | None,
    greedy: Tensor | None,
    seed: Tensor,
    offset: Tensor,
) -> Tensor:
    bodies = distribution.bodies_for(logits)
    probs = distribution.from_logits(bodies, logits, temperature, top_k, greedy).probs
    return bodies.draw(probs, None, top_p, seed, offset)


@_draw_from_probs.register_fake
@_draw_from_logits.register_fake
def _one_token_a_row(rows: Tensor, *_: Tensor | None) -> Tensor:
    return rows.new_empty(rows.shape[:1], dtype=torch.int32)
