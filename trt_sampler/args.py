"""What a sampler is built for: its limits, device and backend."""

from dataclasses import dataclass
from typing import Literal

from trt_sampler.common import checks
from trt_sampler.common.constants import MAX_SORTED, MAX_VOCAB_SIZE
from trt_sampler.common.lazy import torch

BACKENDS = ("auto", "flashinfer")
ON_BUILD_FAILURE = ("raise", "warn")
ACCEPTANCE_RULES = ("auto", "strict", "rejection", "block", "relaxed")

# Where the executor, and so the command, does not take the defaults of `Args`.
DEFAULT_BATCH_SIZE = 16
DEFAULT_DRAFT_LEN = 3
DEFAULT_MAX_NUM_TOKENS = 32_768

# A beam needs a place in the sorted list for its width, and one for each token that could end it.
_RANGES = {
    "vocab_size": (1, MAX_VOCAB_SIZE),
    "max_num_sequences": (1, 1 << 20),
    "max_seq_len": (1, 1 << 24),
    "max_draft_len": (0, 127),
    "max_beam_width": (1, 1024),
    "max_steps_in_flight": (1, 64),
    "max_logit_bias": (0, 4095),
    "max_stop_words": (0, 1024),
    "max_bad_words": (0, 1 << 16),
    "max_word_tokens": (0, 1 << 20),
    "max_logprobs": (0, MAX_SORTED),
    "max_logprob_token_ids": (0, MAX_SORTED),
    "max_kept_ids": (0, MAX_SORTED),
    "max_forced_tokens": (0, 1 << 24),
    "relaxed_topk": (1, MAX_VOCAB_SIZE),
}


def largest(name: str) -> int:
    """The most that this field of `Args` may be."""
    return _RANGES[name][1]


@dataclass(frozen=True, kw_only=True)
class Args:
    """The settings of a `TorchSampler`. docs/settings.md describes each, with its range."""

    vocab_size: int
    max_num_sequences: int = 256
    max_seq_len: int = 8192
    max_draft_len: int = 0
    max_beam_width: int = 1
    device: "str | torch.device" = "cuda"
    backend: Literal["auto", "flashinfer"] = "auto"
    on_build_failure: Literal["raise", "warn"] = "raise"
    seed: int | None = None
    acceptance: Literal["auto", "strict", "rejection", "block", "relaxed"] = "auto"
    relaxed_topk: int = 10
    relaxed_delta: float = 0.6
    max_steps_in_flight: int = 2
    max_logit_bias: int = 1024
    max_stop_words: int = 256
    max_bad_words: int = 512
    max_word_tokens: int = 4096
    max_logprobs: int = 32
    max_logprob_token_ids: int = 128
    max_kept_ids: int = 256
    max_forced_tokens: int = 4096

    def __post_init__(self) -> None:
        for name, (low, high) in _RANGES.items():
            object.__setattr__(self, name, checks.integer(name, getattr(self, name), low, high))
        if self.seed is not None:
            object.__setattr__(self, "seed", checks.seed("seed", self.seed))
        object.__setattr__(self, "relaxed_delta", checks.real("relaxed_delta", self.relaxed_delta, low=0))
        checks.choice("backend", self.backend, BACKENDS)
        checks.choice("on_build_failure", self.on_build_failure, ON_BUILD_FAILURE)
        checks.choice("acceptance", self.acceptance, ACCEPTANCE_RULES)
        try:
            kind = torch.device(self.device).type
        except (RuntimeError, TypeError):
            kind = None
        if kind not in ("cpu", "cuda"):
            raise ValueError(f"device must be 'cpu', 'cuda' or 'cuda:N', got {self.device!r}")
