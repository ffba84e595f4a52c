"""Two drafters for the request layer: prompt lookup, and a smaller model."""

import math
from collections.abc import Callable, Sequence
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from trt_sampler.common import checks
from trt_sampler.common.transfer import upload
from trt_sampler.layout import DraftKind
from trt_sampler.request import Request
from trt_sampler.speculative.worker import SpecWorkerBase

BitmaskFor = Callable[[Sequence[Sequence[int]]], Tensor | None]


class Drafter(Protocol):
    max_length: int | None
    """The longest sequence that it can continue, if there is a limit."""

    def propose(
        self, worker: SpecWorkerBase, requests: Sequence[Request], budgets: Sequence[int], bitmask: BitmaskFor
    ) -> None:
        """Sets each request's `draft_ids`, at most its budget of them. The requests have one sample each.

        bitmask: maps one prefix for each request to the tokens that may follow, or to None for all.
        """


class LanguageModel(Protocol):
    """Such as `executor.CachedModel`, which also rolls its KV cache back past rejected drafts."""

    vocab_size: int
    max_length: int | None

    def __call__(self, sequences: Sequence[Sequence[int]]) -> Tensor:
        """The logits after each sequence, on the sampler's device."""


class PromptLookup:
    """Drafts what last followed the longest n-gram that ends the text and has occurred before."""

    max_length: int | None = None

    def __init__(self, max_ngram: int = 3) -> None:
        self._max_ngram = checks.integer("max_ngram", max_ngram, low=1)

    def propose(
        self, worker: SpecWorkerBase, requests: Sequence[Request], budgets: Sequence[int], bitmask: BitmaskFor
    ) -> None:
        for request, budget in zip(requests, budgets, strict=True):
            request.draft_ids = self.continuation(request.row_prefixes()[0], budget)

    def continuation(self, token_ids: Sequence[int], count: int) -> list[int]:
        """`count` drafts, or none. A match near the end is taken as a loop, and repeated."""
        tokens = np.array(token_ids)
        ends = np.flatnonzero(tokens[:-1] == tokens[-1])
        if not len(ends):
            return []
        for back in range(1, min(self._max_ngram, len(tokens))):
            longer = ends[ends >= back]
            longer = longer[tokens[longer - back] == tokens[-1 - back]]
            if not len(longer):
                break
            ends = longer
        return np.resize(tokens[ends[-1] + 1 :], count).tolist()


class DraftModel:
    """Draws drafts from a smaller model with the same tokenizer. Their embeddings may be padded differently.

    Under "rejection" and "block" acceptance it hands over its probabilities. Otherwise it draws under all of
    the request's settings.
    """

    def __init__(self, model: LanguageModel) -> None:
        self._model = model
        self.max_length = model.max_length

    def propose(
        self, worker: SpecWorkerBase, requests: Sequence[Request], budgets: Sequence[int], bitmask: BitmaskFor
    ) -> None:
        sampler = worker.sampler
        with_probs = sampler.core.draft_kind is DraftKind.TEMPERED
        prefixes = [request.row_prefixes()[0] for request in requests]
        slots = upload([request.slots[0] for request in requests], sampler.device)
        drafts = slots.new_empty(len(requests), 0)
        distributions = []
        sequences = prefixes
        for depth in range(max(budgets)):
            tokens, probs = worker.sample_draft_tokens(
                self._logits(sequences, sampler.vocab_size),
                slots,
                drafts if depth else None,
                bitmask=None if with_probs else bitmask(sequences),
                return_probs=with_probs,
            )
            drafts = torch.cat([drafts, tokens[:, None]], dim=1)
            if probs is not None:
                distributions.append(probs)
            # A request past its budget stays in the batch, unchanged, so that its KV cache is kept.
            sequences = [
                prefix + row[:budget] for prefix, row, budget in zip(prefixes, drafts.tolist(), budgets, strict=True)
            ]
        stacked = torch.stack(distributions, dim=1) if distributions else None
        for index, request in enumerate(requests):
            request.draft_ids = sequences[index][len(prefixes[index]) :]
            if stacked is not None and budgets[index]:
                request.draft_probs = stacked[index, : budgets[index]]

    def _logits(self, sequences: list[list[int]], vocab_size: int) -> Tensor:
        own = self._model.vocab_size
        if own >= vocab_size:
            return self._model(sequences)
        logits = self._model([[token if token < own else 0 for token in tokens] for tokens in sequences])
        return torch.nn.functional.pad(logits, (0, vocab_size - own), value=-math.inf)
