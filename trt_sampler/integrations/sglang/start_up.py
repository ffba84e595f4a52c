"""What happens when a user has asked for the backend: the checks that need no model, and a hook in the scheduler."""

import logging
from functools import partial
from typing import Any

from trt_sampler.integrations.plug_in import SGLANG
from trt_sampler.integrations.sglang import interfaces
from trt_sampler.integrations.sglang.hooks import wrap

logger = logging.getLogger(__package__)

_UNSERVED = {
    "dllm_algorithm": "a diffusion model does not draw its tokens through the sampling backend",
    "elastic_ep_backend": "a rank that rejoins would not draw the noise of the others",
    "enable_watermark": "a watermark needs one of SGLang's built-in backends",
    "rl_on_policy_target": "it must reproduce a trainer's bf16 rounding of the distribution",
    "use_ray": "Ray's scheduler actors load no plug-ins",
}


def activate(context: Any, backend: str) -> None:
    """`context` is SGLang's `RuntimeContext`. Raises ImportError without FlashInfer, and else UnsupportedEngine."""
    SGLANG.require_flashinfer()
    interfaces.SAMPLING.require()
    if (device := context.config_leaf("device")) not in ("cuda", "cpu"):
        raise SGLANG.refusal(f"--device is {device}, and it needs cuda or cpu")
    for setting, cause in _UNSERVED.items():
        if context.config_leaf(setting):
            raise SGLANG.refusal(f"--{setting.replace('_', '-')} is set, and {cause}")
    if SGLANG.is_new():
        _require_nothing_unknown(context, backend)
    wrap(interfaces.find("managers.scheduler:Scheduler"), "init_model_worker", partial(_start_workers, backend))
    context.override(backend, sampling_backend=backend)  # deterministic mode and the CPU have made it "pytorch"


def _require_nothing_unknown(context: Any, backend: str) -> None:
    """In the options now, and in each request that the front end takes. `install` checks the rest."""
    from trt_sampler.integrations.sglang import known

    request_class = interfaces.find("sampling.sampling_params:SamplingParams")
    SGLANG.require_nothing_unknown(known.NAMES, known.survey_settings(context.server_args))
    unknown = SGLANG.unknown_fields(known.NAMES, request_class)

    def normalize(original: Any, request: Any, *args: Any, **kwargs: Any) -> Any:
        if context.config_leaf("sampling_backend") == backend:  # a later engine in this process may have another
            SGLANG.refuse_fields(unknown, request)
        return original(request, *args, **kwargs)

    wrap(request_class, "normalize", normalize)


def _start_workers(backend: str, original: Any, scheduler: Any) -> None:
    """Installs the plug-in once the pools exist, and before any graph is captured.

    Only here does SGLang learn what the backend's name stands for, so it cannot start without this hook.
    """
    from sglang.srt.layers.sampler import Sampler, register_sampler_backend

    from trt_sampler.integrations.sglang.install import install
    from trt_sampler.integrations.sglang.pipeline import Pipeline

    def allocate_and_install(allocate: Any) -> None:
        allocate()
        lines.append(install(scheduler))

    lines: list[tuple[int, str]] = []
    register_sampler_backend(backend, Sampler)  # it draws no token, but packs logprobs and kept sets
    wrap(scheduler, "init_memory_pools", allocate_and_install)
    original(scheduler)
    if not isinstance(scheduler.tp_worker.model_runner.sampling_pipeline, Pipeline):
        raise SGLANG.refusal("its model runner did not keep the sampling pipeline that trt_sampler gave it")
    logger.log(*lines[-1])
