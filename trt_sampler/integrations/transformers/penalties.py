"""The presence and frequency penalties as a transformers processor, for calls whose processors run in torch."""

import torch
from torch import Tensor


class OutputPenalties:
    def __init__(self, presence: float, frequency: float, prompt_length: int) -> None:
        self._presence, self._frequency, self._prompt_length = presence, frequency, prompt_length

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        # Only the padding of a finished row can lie outside the vocabulary.
        output = input_ids[:, self._prompt_length :].clamp(0, scores.shape[1] - 1)
        counts = torch.zeros_like(scores).scatter_add_(1, output, scores.new_ones(output.shape))
        return scores - counts * self._frequency - counts.sign() * self._presence
