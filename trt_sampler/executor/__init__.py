"""A small continuous-batching loop over a transformers model. It needs the `transformers` extra to run."""

from trt_sampler.executor.cached_model import CachedModel
from trt_sampler.executor.executor import DraftStats, Executor
from trt_sampler.executor.generation import Generation
from trt_sampler.executor.loading import load_model, load_tokenizer
from trt_sampler.text import Completion, Constraint, Vocabulary

__all__ = [
    "CachedModel",
    "Completion",
    "Constraint",
    "DraftStats",
    "Executor",
    "Generation",
    "Vocabulary",
    "load_model",
    "load_tokenizer",
]
