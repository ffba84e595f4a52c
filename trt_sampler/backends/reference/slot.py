"""A readable view of one slot's record."""

import ctypes
from collections.abc import Iterator

import numpy as np
import torch

from trt_sampler.layout import WORD_INTS, FinishReason, Header, WordKind


class Slot:
    """Writes to `header` and to the arrays go to the record itself."""

    def __init__(self, record: np.ndarray) -> None:
        self.record = record
        self.header = Header.from_buffer(record.data)
        self.tokens = record[self.header.tokens_at :]

    def history(self) -> list[int]:
        return self.tokens[: self.header.length].tolist()

    def section(self, at: int, size: int) -> np.ndarray:
        return self.record[at : at + size]

    def embedding_bias(self, vocab_size: int) -> torch.Tensor:
        return torch.frombuffer(
            (ctypes.c_float * vocab_size).from_address(self.header.embedding_bias), dtype=torch.float32
        )

    def words(self) -> Iterator[tuple[WordKind, list[int], int]]:
        """Each word's kind, its tokens but the last, and the last."""
        entries = self.section(self.header.words_at, WORD_INTS * self.header.num_words).reshape(-1, WORD_INTS)
        for last, kind, at, length in entries.tolist():
            yield WordKind(kind), self.section(at, length).tolist(), last

    def completions(self, history: list[int]) -> Iterator[tuple[WordKind, int]]:
        """The tokens that would complete a word. Bad words see the prompt; the others only the output."""
        for kind, prefix, last in self.words():
            start = len(history) - len(prefix)
            if start >= (0 if kind is WordKind.BAD else self.header.prompt_length) and history[start:] == prefix:
                yield kind, last

    def finish_reasons(self, history: list[int], tokens: list[int]) -> list[int]:
        """For each possible next token, why it would end the sequence, or 0."""
        endings: dict[int, int] = {}
        for kind, last in self.completions(history):
            if kind in (WordKind.END, WordKind.STOP):
                endings[last] = min(endings.get(last, kind), kind)
        otherwise = FinishReason.LENGTH if len(history) + 1 >= self.header.max_length else 0
        return [int(endings.get(token, otherwise)) for token in tokens]
