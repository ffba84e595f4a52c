"""A transformers model behind a KV cache that is addressed by content."""

import inspect
from array import array
from bisect import bisect_left
from collections.abc import Sequence
from itertools import groupby
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trt_sampler.common.extras import import_extra
from trt_sampler.executor.prefixes import nearest

_WIDTH = 4  # a row is kept as the bytes of its int32 ids, which copy and compare at the speed of memory
_CACHE_ARGUMENTS = {"cache", "past_key_values"}  # transformers renamed it within version 5
PLAIN_LAYERS = {"DynamicLayer", "DynamicSlidingWindowLayer"}  # keys and values by position, and nothing else


class CachedModel:
    """Maps token sequences to logits in one forward pass, and computes only what the last call did not.

    Each sequence takes over the cached row that shares its longest prefix. That one rule admits and retires
    requests, forks samples, reorders beams and rolls back rejected drafts.

    The cached part of a row is padded on the left and the new part on the right, so that its tokens stay
    adjacent, as sliding windows need.
    """

    def __init__(self, model: Any) -> None:
        self._new_cache = import_extra("transformers").DynamicCache
        arguments = set(inspect.signature(model.forward).parameters) & _CACHE_ARGUMENTS
        layers = {type(layer).__name__ for layer in self._new_cache(config=model.config).layers}
        if model.config.is_encoder_decoder or not arguments or not layers <= PLAIN_LAYERS:
            raise ValueError(f"{type(model).__name__} is not a decoder whose only state is a KV cache")
        self._cache_argument = min(arguments)
        config = model.config.get_text_config(decoder=True)
        self.model = model
        self.device: torch.device = model.device
        self.vocab_size: int = config.vocab_size
        self.max_length: int | None = getattr(config, "max_position_embeddings", None)
        self._cache: Any = None
        self._rows: list[bytes] = []  # sorted
        self._starts = np.zeros(0, np.int64)  # the column of each row's first token

    @torch.inference_mode()
    def __call__(self, sequences: Sequence[Sequence[int]], counts: Sequence[int] | None = None) -> Tensor:
        """[sum(counts), vocab_size]: the logits after each sequence's last `count` tokens, by default 1."""
        packed = [array("i", tokens).tobytes() for tokens in sequences]
        asked = list(zip(packed, counts or [1] * len(sequences), strict=True))
        distinct = [pair for pair, _ in groupby(sorted(asked))]  # a dict would hash every token
        rows = [row for row, _ in distinct]
        sources, cached = np.array(self._match([row[: -count * _WIDTH] for row, count in distinct])).T
        cache = self._gather(sources, cached)
        places = [bisect_left(distinct, pair) for pair in asked]
        wanted = [
            (place, len(row) // _WIDTH - cached[place] - back)
            for place, (row, count) in zip(places, asked, strict=True)
            for back in range(count, 0, -1)
        ]
        logits = self._forward(rows, cached, cache, self._upload(np.array(wanted).T))
        self._cache, self._rows, self._starts = cache, rows, cached.max() - cached
        return logits

    def _match(self, prefixes: list[bytes]) -> list[tuple[int, int]]:
        """For each prefix, a cached row and how many tokens they share."""
        if not self._rows:
            return [(0, 0)] * len(prefixes)
        ordered = [(row, None) for row in self._rows]
        return [(at, shared // _WIDTH) for at, shared in (nearest(ordered, prefix) for prefix in prefixes)]

    def _gather(self, sources: np.ndarray, cached: np.ndarray) -> Any:
        """Gives up the cache, rearranged to hold each source row's first `cached` tokens, right-aligned."""
        cache, starts, size = self._cache, self._starts, len(self._rows)
        self._cache, self._rows = None, []  # a forward pass that raises leaves the layers half written
        width = int(cached.max())
        if not width:
            return self._new_cache()
        ends = starts[sources] + cached
        if np.array_equal(sources, np.arange(size)) and (ends == width).all():
            for layer in cache.layers:
                layer.keys, layer.values = layer.keys[:, :, :width], layer.values[:, :, :width]
            return cache
        offsets = np.arange(-width, 0)
        rows, columns = self._upload(sources[:, None]), self._upload((ends[:, None] + offsets).clip(min=0))
        # Masked attention still multiplies by padding, so another row's NaN must not get into it.
        padding = self._upload(offsets < -cached[:, None])[:, :, None, None]
        for layer in cache.layers:
            layer.keys, layer.values = (
                states[rows, :, columns].masked_fill_(padding, 0).transpose(1, 2)
                for states in (layer.keys, layer.values)
            )
        return cache

    def _forward(self, rows: list[bytes], cached: np.ndarray, cache: Any, wanted: Tensor) -> Tensor:
        new = _padded([np.frombuffer(row, np.int32)[count:] for row, count in zip(rows, cached, strict=True)])
        positions = np.where(new >= 0, cached[:, None] + np.arange(new.shape[1]), 0)
        mask = np.hstack([np.arange(-cached.max(), 0) >= -cached[:, None], new >= 0])

        def keep_wanted(_: object, inputs: tuple[Tensor, ...]) -> Tensor:
            return inputs[0][wanted[0], wanted[1]][None] if in_this_pass else inputs[0]

        in_this_pass = True
        try:
            # `logits_to_keep` takes the same columns of every row; this spares the head all other positions.
            with self.model.get_output_embeddings().register_forward_pre_hook(keep_wanted):
                return self.model(
                    input_ids=self._upload(new.clip(min=0)),
                    position_ids=self._upload(positions),
                    attention_mask=self._upload(mask.astype(np.int64)),
                    use_cache=True,
                    **{self._cache_argument: cache},
                ).logits[0]
        finally:
            in_this_pass = False  # a Ctrl-C while the hook is added or removed leaves it on the model

    def _upload(self, values: np.ndarray) -> Tensor:
        return torch.from_numpy(values).to(self.device)


def _padded(rows: list[np.ndarray]) -> np.ndarray:
    table = np.full((len(rows), max(map(len, rows))), -1, np.int64)
    for line, tokens in zip(table, rows, strict=True):
        line[: len(tokens)] = tokens
    return table
