"""Between tokens and text: prompts, incremental detokenising, stop strings, and rules on the text as bitmasks."""

from trt_sampler.text.constraints import Constraint, build_bitmask, string_bans
from trt_sampler.text.detokenizer import Completion, Delta, Detokenizer
from trt_sampler.text.vocabulary import Vocabulary

__all__ = ["Completion", "Constraint", "Delta", "Detokenizer", "Vocabulary", "build_bitmask", "string_bans"]
