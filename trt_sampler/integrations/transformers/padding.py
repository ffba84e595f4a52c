"""Moves a batch's padding to the left, so that a decoder-only model continues each prompt and not its padding."""

from typing import Any

import torch
from torch import Tensor
from transformers.generation import utils

_BY_TOKEN = ("_ids", "_mask", "_embeds")  # how the names of a model's inputs with an entry for each token end


def pad_on_left(input_ids: Tensor, model_kwargs: dict[str, Any]) -> Tensor:
    """Returns the ids, and replaces the other inputs. Raises ValueError if a cache already holds some of the tokens."""
    mask = model_kwargs.get("attention_mask")
    if not isinstance(mask, Tensor) or mask.dim() != 2 or mask[:, -1].all():
        return input_ids
    caches = [model_kwargs.get(name) for name in utils.ALL_CACHE_NAMES]
    if any(cache is not None and cache.get_seq_length() > 0 for cache in caches):
        raise ValueError("with a cache that holds tokens, a batch must be padded on the left")
    trailing = (mask.flip(1) != 0).int().argmax(1, keepdim=True)
    order = (torch.arange(mask.shape[1], device=mask.device) - trailing) % mask.shape[1]

    def rolled(values: Tensor, dim: int) -> Tensor:
        """`dim` is that of the tokens, and the batch's comes before it."""
        shape = (1,) * (dim - 1) + order.shape + (1,) * (values.dim() - dim - 1)
        return values.take_along_dim(order.to(values.device).view(shape), dim)

    for name, values in model_kwargs.items():
        if name == "position_ids" and values is not None:  # it may have a leading dimension for an image's axes
            model_kwargs[name] = rolled(values, values.dim() - 1)
        elif name.endswith(_BY_TOKEN) and isinstance(values, Tensor) and values.shape[:2] == mask.shape:
            model_kwargs[name] = rolled(values, 1)
    return rolled(input_ids, 1) if input_ids.shape == mask.shape else input_ids
