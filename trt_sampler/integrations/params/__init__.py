"""`SamplingParams` from other libraries' settings, each with that library's defaults.

Every function takes a mapping, or an object with the same attributes, and imports nothing of its source. A
field that is None is unset. One that cannot be honoured raises a ValueError that names it, unless the caller
deals with it and says so in `ignore`.
"""

from trt_sampler.integrations.params.generation_config import from_generation_config
from trt_sampler.integrations.params.llama_cpp import from_llama_cpp
from trt_sampler.integrations.params.openai import from_openai
from trt_sampler.integrations.params.sglang import from_sglang
from trt_sampler.integrations.params.vllm import from_vllm

__all__ = ["from_generation_config", "from_llama_cpp", "from_openai", "from_sglang", "from_vllm"]
