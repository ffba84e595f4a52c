"""Between tokens and text: prompts, incremental detokenising, stop strings, and rules on the text as bitmasks."""

from trt_sampler.text.breakers import breaker_ids
from trt_sampler.text.constraints import Constraint, build_bitmask, string_bans
from trt_sampler.text.detokenizer import Completion, Delta, Detokenizer
from trt_sampler.text.structured import StructuredAnswer
from trt_sampler.text.thinking import thinking_tags
from trt_sampler.text.vocabulary import Vocabulary

__all__ = [
    "Completion",
    "Constraint",
    "Delta",
    "Detokenizer",
    "StructuredAnswer",
    "Vocabulary",
    "breaker_ids",
    "build_bitmask",
    "string_bans",
    "thinking_tags",
]
