"""An LM head to run before a step. It pushes the sampler's code and state out of the caches, as a model does."""

import torch

WIDTH = 4096


class Head:
    def __init__(self, vocab, device):
        rng = torch.Generator(device).manual_seed(0)
        self._weights = torch.randn(vocab, WIDTH, generator=rng, device=device, dtype=torch.bfloat16)

    def writing(self, logits):
        """A call that writes these bf16 logits again: each row's hidden state picks a column that holds the row."""
        self._weights[:, : len(logits)] = logits.T
        hidden = torch.eye(len(logits), WIDTH, device=logits.device, dtype=logits.dtype)
        return lambda: torch.mm(hidden, self._weights.T, out=logits)
