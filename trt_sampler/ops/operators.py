"""The ops' bodies, which take checked arguments and run in `cuda_impl` or in `torch_impl`.

Results are contiguous. A bad row gives token -1, probabilities of 0, and logits of -inf.
`torch.compile` sees each body as a single call, and an eager call does not pay for the dispatcher.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from trt_sampler.ops import cuda_impl, torch_impl
from trt_sampler.ops.arguments import FilterArgs
from trt_sampler.ops.gate import require_flashinfer, require_seed_support

Body = TypeVar("Body", bound=Callable[..., Any])


def _operator(
    on_gpu: Body,
    fake: Callable[[Tensor], Any],
    gate: Callable[..., object] = require_flashinfer,
    rest: str = "",
    returns: str = "Tensor",
) -> Body:
    """Joins `on_gpu(rows, filters, *rest)` and its namesake in `torch_impl`, and registers them under that name.

    fake:          makes empty results from the rows.
    gate:          takes `rest`, and raises where FlashInfer will not do. It holds on every device.
    rest, returns: the schema of the further arguments, each after a comma, and of the results.
    """
    in_torch = getattr(torch_impl, on_gpu.__name__)

    def run(rows: Tensor, filters: FilterArgs, others: tuple[Any, ...]) -> Any:
        gate(*others)
        return (on_gpu if rows.is_cuda and rows.numel() else in_torch)(rows, filters, *others)

    registered = torch.library.custom_op(
        f"trt_sampler::{on_gpu.__name__}",
        lambda rows, temperature, top_k, top_p, *others: run(rows, FilterArgs(temperature, top_k, top_p), others),
        mutates_args=(),
        schema=f"(Tensor rows, Tensor temperature, Tensor? top_k, Tensor? top_p{rest}) -> {returns}",
    )
    registered.register_fake(lambda rows, *_: fake(rows))

    def call(rows: Tensor, filters: FilterArgs, *others: Any) -> Any:
        if torch.compiler.is_compiling():
            return registered(rows, *filters.as_tensors(rows), *others)
        return run(rows, filters, others)

    return cast(Body, call)


def _fake_tokens(rows: Tensor) -> Tensor:
    return rows.new_empty(rows.shape[:1], dtype=torch.int32)


_fake_logits = partial(torch.empty_like, memory_format=torch.contiguous_format)
_fake_probs = partial(_fake_logits, dtype=torch.float32)

mask_top_k = _operator(cuda_impl.mask_top_k, _fake_logits)
filter_logits = _operator(cuda_impl.filter_logits, _fake_logits)
softmax = _operator(cuda_impl.softmax, _fake_probs)
compute_probs = _operator(cuda_impl.compute_probs, _fake_probs)
renorm_top_p = _operator(cuda_impl.renorm_top_p, _fake_probs)
draw_from_probs = _operator(
    cuda_impl.draw_from_probs, _fake_tokens, require_seed_support, ", Tensor seed, Tensor offset, bool check_nan"
)
draw_from_logits = _operator(
    cuda_impl.draw_from_logits,
    lambda logits: (_fake_tokens(logits), _fake_probs(logits)),
    require_seed_support,
    ", Tensor seed, Tensor offset, bool filters_make_greedy",
    "(Tensor, Tensor)",
)
