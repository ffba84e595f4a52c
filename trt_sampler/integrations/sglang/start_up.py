"""What happens when a user has asked for the backend: every check that needs no model, and then the registration."""

import functools
import pkgutil
from typing import Any

from trt_sampler.integrations.plug_in import SGLANG

# The owners are modules of `sglang.srt`, or classes in them. Parameters and members are separated by spaces.
_SIGNATURES = {
    "layers.logprob_processor:LogprobResult": {"write_output_to": "logits_output"},
    "layers.logprob_processor:OutputLogprobProcessor": {
        "compute_logprobs": "logprobs top_logprobs_nums token_ids_logprobs batch_next_token_ids",
    },
    "layers.sampler": {
        "register_sampler_backend": "backend factory",
        "_SamplingMaskCapture": "weights token_ids selected_weight batch_rows",  # what `kept_sets.Capture` stands for
    },
    "layers.sampler:Sampler": {
        "__init__": "",
        "forward": (
            "logits_output sampling_info return_logprob top_logprobs_nums token_ids_logprobs positions logprob_logits"
        ),
        "_sync_token_ids_across_tp": "batch_next_token_ids sampling_info",
        "_build_sampling_mask_output": "batch_next_token_ids sampling_mask_capture support_capture_indices",
        "_build_greedy_sampling_mask_output": "batch_indices batch_next_token_ids support_capture_indices",
    },
    "runtime_context": {"get_device": "", "get_parallel": "", "get_spec": "", "process_model_config": ""},
    "runtime_context:RuntimeContext": {"config_leaf": "name", "override": "source fields"},
}
_MEMBERS = {
    "layers.logits_processor:LogitsProcessorOutput": (
        "next_token_logits next_token_logprobs next_token_top_logprobs_val next_token_top_logprobs_idx "
        "sampling_mask_output"
    ),
    "environ": "envs",
    "sampling.sampling_params:SamplingParams": "normalize",
    "layers.sampler": "SGLANG_RETURN_ORIGINAL_LOGPROB",
    "sampling.sampling_batch_info:SamplingBatchInfo": (
        "temperatures top_ks top_ps min_ps sampling_seeds facts sampling_mask_batch_indices sampling_mask_top_ks "
        "sampling_support_logprobs_capture_indices"
    ),
    "sampling.sampling_batch_info:SamplingFacts": "all_greedy any_greedy need_top_k need_top_p need_min_p",
}
_UNSERVED = {
    "dllm_algorithm": "a diffusion model does not draw its tokens through the sampling backend",
    "elastic_ep_backend": "a rank that rejoins would wait for a seed that the others have already shared",
    "enable_watermark": "a watermark needs one of SGLang's built-in backends",
    "rl_on_policy_target": "it must reproduce a trainer's bf16 rounding of the distribution",
    "use_ray": "Ray's scheduler actors load no plug-ins",
}


def activate(context: Any, backend: str) -> None:
    """`context` is SGLang's `RuntimeContext`. Raises ImportError without FlashInfer, and else UnsupportedEngine."""
    SGLANG.require_flashinfer()
    _require_interfaces()
    _require_settings(context)
    if SGLANG.is_new():
        _require_nothing_unknown(context, backend)

    from sglang.srt.layers.sampler import register_sampler_backend

    from trt_sampler.integrations.sglang.sampler import FusedSampler

    register_sampler_backend(backend, FusedSampler)
    context.override(backend, sampling_backend=backend)  # deterministic mode and the CPU have made it "pytorch"


def _require_interfaces() -> None:
    for owner, signatures in _SIGNATURES.items():
        SGLANG.require_signatures(_find(owner), {name: words.split() for name, words in signatures.items()})
    for owner, members in _MEMBERS.items():
        SGLANG.require_members(_find(owner), members.split())


def _require_settings(context: Any) -> None:
    if (device := context.config_leaf("device")) not in ("cuda", "cpu"):
        raise SGLANG.refusal(f"--device is {device}, and it needs cuda or cpu")
    for setting, cause in _UNSERVED.items():
        if context.config_leaf(setting):
            raise SGLANG.refusal(f"--{setting.replace('_', '-')} is set, and {cause}")


def _require_nothing_unknown(context: Any, backend: str) -> None:
    """In the options now, and in each request that the front end takes. The sampler checks the rest as it is built."""
    from trt_sampler.integrations.sglang import known

    request_class = _find("sampling.sampling_params:SamplingParams")
    SGLANG.require_nothing_unknown(known.NAMES, known.survey_settings(context.server_args))
    unknown, normalize = SGLANG.unknown_fields(known.NAMES, request_class), request_class.normalize

    @functools.wraps(normalize)
    def checked(request: Any, *args: Any, **kwargs: Any) -> Any:
        if context.config_leaf("sampling_backend") == backend:  # a later engine in this process may have another
            SGLANG.refuse_fields(unknown, request)
        return normalize(request, *args, **kwargs)

    request_class.normalize = checked


def _find(owner: str) -> Any:
    try:
        return pkgutil.resolve_name(f"sglang.srt.{owner}")
    except (ImportError, AttributeError) as error:
        raise SGLANG.refusal(f"it has no usable sglang.srt.{owner} ({error})") from error
