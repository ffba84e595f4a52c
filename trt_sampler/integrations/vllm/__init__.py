"""vLLM on this sampler: `--worker-cls trt_sampler.integrations.vllm.Worker`. docs/vllm.md says what it covers."""

import vllm  # noqa: F401  where it is missing, this is the error to see

from trt_sampler.integrations.plug_in import VLLM

VLLM.require_version()  # before the imports below, which another version may break in less clear ways

from trt_sampler.integrations.vllm.worker import Worker, install  # noqa: E402

__all__ = ["Worker", "install"]
