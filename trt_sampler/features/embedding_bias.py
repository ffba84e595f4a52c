"""A bias for every token. The slot table keeps the tensor alive, and writes its address."""

import ctypes
from typing import Any

from trt_sampler.common import checks
from trt_sampler.common.lazy import torch
from trt_sampler.features.feature import Feature, Setting, Stage
from trt_sampler.features.fields import Params
from trt_sampler.features.record import Record


def _check(name: str, value: Any) -> "torch.Tensor":
    if not isinstance(value, torch.Tensor) or not value.is_floating_point() or value.dim() != 1:
        raise checks.wrong_type(name, value, "a floating-point tensor of shape [vocab_size]")
    return value


class EmbeddingBias(Feature):
    stage = Stage.BIAS
    settings = (Setting("embedding_bias", _check, None),)
    parameters = (("embedding_bias", ctypes.c_uint64),)

    def encode(self, params: Params, record: Record) -> bool:
        bias, vocab_size = params.embedding_bias, record.args.vocab_size
        if bias is not None and len(bias) != vocab_size:
            raise ValueError(f"embedding_bias must have shape [{vocab_size}], got {list(bias.shape)}")
        return bias is not None
