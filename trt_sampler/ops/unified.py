"""The ops that draw tokens through FlashInfer, with one way to give them randomness."""

from torch import Generator, Tensor

from trt_sampler.common import checks
from trt_sampler.ops import operators
from trt_sampler.ops.arguments import (
    FilterArgs,
    Temperature,
    TopK,
    TopP,
    checked_filters,
    checked_rows,
    seed_and_offset,
)


def sampling_from_probs_op(
    probs: Tensor,
    *,
    generator: Generator | None = None,
    seed: Tensor | None = None,
    offset: Tensor | None = None,
    check_nan: bool = True,
) -> Tensor:
    """Draw one token from each row of `probs`. Returns int32 [rows].

    probs:        [rows, vocab] in bf16, fp16 or fp32, any strides, read only. A row need not sum to 1.
                  A bad row (NaN, infinite, negative or all 0) gives -1.
    seed, offset: int64 [1] or [rows] on the device of `probs`, both or neither, read only. The same pair gives
                  the same tokens; add 1 to `offset` for new ones. They win over `generator`.
    generator:    used without them; None is the device's default generator.
    check_nan:    False promises that no row is bad and each sums to 1, and skips the guard's pass over the rows.
                  FlashInfer may hang or read out of bounds on a row that breaks the promise.
    Never syncs. With `seed` and `offset` it can be captured in a CUDA graph and compiled.
    Raises ValueError on a wrong shape, dtype, device or number, in a capture without `seed` and `offset`, and on
    a seed or an offset for each row where FlashInfer is too old to read them; ImportError without FlashInfer;
    RuntimeError if its kernels do not build.
    """
    checked = _checked("probs", probs, (None, None, None), generator, seed, offset, check_nan)
    return operators.draw_from_probs(*checked, bool(check_nan))


def top_k_sampling_from_probs_op(
    probs: Tensor,
    top_k: TopK,
    *,
    generator: Generator | None = None,
    seed: Tensor | None = None,
    offset: Tensor | None = None,
    check_nan: bool = True,
) -> Tensor:
    """`sampling_from_probs_op` among each row's k most likely tokens and their ties.

    top_k: an integer or an integer tensor [rows]. None, 0, -1 and k >= vocab switch it off.
    """
    checked = _checked("probs", probs, (None, top_k, None), generator, seed, offset, check_nan)
    return operators.draw_from_probs(*checked, bool(check_nan))


def top_p_sampling_from_probs_op(
    probs: Tensor,
    top_p: TopP,
    *,
    generator: Generator | None = None,
    seed: Tensor | None = None,
    offset: Tensor | None = None,
    check_nan: bool = True,
) -> Tensor:
    """`sampling_from_probs_op` among each row's most likely tokens whose mass reaches p, and their ties.

    top_p: a number or a float tensor [rows]. None and 1 switch it off; 0 keeps the most likely alone.
    """
    checked = _checked("probs", probs, (None, None, top_p), generator, seed, offset, check_nan)
    return operators.draw_from_probs(*checked, bool(check_nan))


def top_k_top_p_sampling_from_logits_op(
    logits: Tensor,
    top_k: TopK,
    top_p: TopP,
    *,
    generator: Generator | None = None,
    seed: Tensor | None = None,
    offset: Tensor | None = None,
    check_nan: bool = True,
) -> Tensor:
    """Top-k, an fp32 softmax, top-p, then a draw as in `sampling_from_probs_op`. Both filters keep ties.

    logits:       [rows, vocab] in bf16, fp16 or fp32, any strides, read only. -inf bans a token.
                  A bad row (NaN, +inf or all -inf) gives -1.
    top_k, top_p: None (off), a number or a tensor [rows].
    check_nan:    changes nothing here, since the pass that filters the rows also finds the bad ones.
    """
    checked = _checked("logits", logits, (None, top_k, top_p), generator, seed, offset, check_nan)
    return operators.draw_from_logits(*checked, False)[0]


def sampling_batch_spec_dec_one_model(
    logits: Tensor,
    temperatures: Temperature,
    top_k: TopK,
    top_p: TopP,
    *,
    generator: Generator | None = None,
    seed: Tensor | None = None,
    offset: Tensor | None = None,
    check_nan: bool = True,
) -> Tensor:
    """Draw int32 [rows] from `compute_probs_from_logits(logits, temperatures, top_k, top_p)`.

    Greedy and sampled rows mix freely, and no branch depends on a tensor's values, so one captured graph
    serves every mix. Randomness and errors are those of `sampling_from_probs_op`.
    """
    checked = _checked("logits", logits, (temperatures, top_k, top_p), generator, seed, offset, check_nan)
    return operators.draw_from_logits(*checked, True)[0]


def sampling_batch_spec_dec_one_model_for_rejection(
    logits: Tensor,
    temperatures: Temperature,
    top_k: TopK,
    top_p: TopP,
    *,
    generator: Generator | None = None,
    seed: Tensor | None = None,
    offset: Tensor | None = None,
    check_nan: bool = True,
) -> tuple[Tensor, Tensor]:
    """The tokens of `sampling_batch_spec_dec_one_model`, and the fp32 [rows, vocab] that they were drawn from."""
    checked = _checked("logits", logits, (temperatures, top_k, top_p), generator, seed, offset, check_nan)
    return operators.draw_from_logits(*checked, True)


def _checked(
    name: str,
    rows: Tensor,
    filters: tuple[Temperature, TopK, TopP],
    generator: Generator | None,
    seed: Tensor | None,
    offset: Tensor | None,
    check_nan: bool,
) -> tuple[Tensor, FilterArgs, Tensor, Tensor]:
    rows = checked_rows(name, rows)
    checked = checked_filters(rows, *filters)
    checks.boolean("check_nan", check_nan)
    return rows, checked, *seed_and_offset(rows.device, generator, seed, offset, rows.shape[0])
