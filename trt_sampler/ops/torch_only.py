"""The ops that need nothing but torch. They run on the CPU and on CUDA, and never sync."""

import torch
from torch import Tensor

from trt_sampler.ops import torch_impl
from trt_sampler.ops.arguments import Temperature, TopK, TopP, checked_filters, checked_generator, checked_rows


def greedy_search_sampling_batch(logits: Tensor, *, return_probs: bool = True) -> tuple[Tensor, Tensor | None]:
    """Each row's lowest best id, as int64 [rows], and the one-hot fp32 [rows, vocab] that says so.

    logits: [rows, vocab] in bf16, fp16 or fp32, read only. A bad row (NaN, +inf or all -inf) gives -1 and zeros.
    With `return_probs=False` the second result is None.
    """
    logits = checked_rows("logits", logits)
    peak, tokens = logits.max(1)
    is_good, probs = peak.isfinite(), None
    if return_probs:
        probs = logits.new_zeros(logits.shape, dtype=torch.float32)
        probs.scatter_(1, tokens[:, None], is_good[:, None].float())
    return tokens.where(is_good, -1), probs


def top_k_top_p_sampling_batch(
    logits: Tensor,
    *,
    temperature: Temperature = 1.0,
    top_k: TopK = None,
    top_p: TopP = 1.0,
    generator: torch.Generator | None = None,
) -> tuple[Tensor, Tensor]:
    """One token a row, as int64 [rows], and the fp32 distribution [rows, vocab] that it was drawn from.

    The distribution is that of `compute_probs_from_logits`; `top_k=None` and `top_p=1` switch off.
    A bad row (NaN, +inf or all -inf) gives -1 and zeros.
    """
    logits = checked_rows("logits", logits)
    probs = torch_impl.compute_probs(logits, checked_filters(logits, temperature, top_k, top_p))
    return torch_impl.multinomial(probs, checked_generator(generator, probs.device)), probs


def safely_apply_temperature_inplace(logits: Tensor, temperature: Temperature) -> Tensor:
    """Divide each row of `logits` [rows, vocab] by its temperature, in place, and return `logits`.

    temperature: a number or a float tensor [rows]. Greedy rows are left as they are. A row whose best
    logit would overflow the dtype is first shifted to peak at 0, which leaves its softmax the same.
    """
    rows = checked_rows("logits", logits)
    divisor = torch_impl.divisor(checked_filters(rows, temperature).as_tensors(rows)[0])[0][:, None]
    peak = rows.amax(1, keepdim=True)
    overflows = (peak / divisor).to(rows.dtype).isinf() & peak.isfinite()
    rows.sub_(peak.masked_fill(~overflows, 0.0)).div_(divisor)
    return logits
