"""A small continuous-batching loop over a transformers model. It needs the `transformers` extra to run."""

from trt_sampler.executor.cached_model import CachedModel
from trt_sampler.executor.executor import Executor
from trt_sampler.executor.generation import Generation
from trt_sampler.executor.loading import end_ids, load_model, load_tokenizer

__all__ = ["CachedModel", "Executor", "Generation", "end_ids", "load_model", "load_tokenizer"]
