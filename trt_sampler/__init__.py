"""An exact token sampler for LLM inference."""
