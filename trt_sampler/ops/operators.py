"""Lets `torch.compile` see an op's body as a single call, without costing an eager call the dispatcher's time."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from trt_sampler.ops.arguments import FilterArgs

Body = TypeVar("Body", bound=Callable[..., Any])


def operator(
    name: str, fake: Callable[[Tensor], Any], rest: str = "", returns: str = "Tensor"
) -> Callable[[Body], Body]:
    """Registers `body(rows, filters, *rest)` as `trt_sampler::name`, through which only a compiled call goes.

    fake:          makes empty results from the rows.
    rest, returns: the schema of the further arguments, each after a comma, and of the results.
    """

    def register(body: Body) -> Body:
        def from_tensors(rows: Tensor, temperature: Tensor, top_k: Any, top_p: Any, *others: Any) -> Any:
            return body(rows, FilterArgs(temperature, top_k, top_p), *others)

        schema = f"(Tensor rows, Tensor temperature, Tensor? top_k, Tensor? top_p{rest}) -> {returns}"
        registered = torch.library.custom_op(f"trt_sampler::{name}", from_tensors, mutates_args=(), schema=schema)
        registered.register_fake(lambda rows, *_: fake(rows))

        def call(rows: Tensor, filters: FilterArgs, *others: Any) -> Any:
            if torch.compiler.is_compiling():
                return registered(rows, *filters.as_tensors(rows), *others)
            return body(rows, filters, *others)

        return cast(Body, call)

    return register


def fake_tokens(rows: Tensor) -> Tensor:
    return rows.new_empty(rows.shape[:1], dtype=torch.int32)


def fake_probs(rows: Tensor) -> Tensor:
    return rows.new_empty(rows.shape, dtype=torch.float32)


def fake_logits(rows: Tensor) -> Tensor:
    return rows.new_empty(rows.shape)
