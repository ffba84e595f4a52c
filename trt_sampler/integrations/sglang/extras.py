"""Settings that SGLang lacks, from a request's `custom_params`. Those that read its tokens cannot be served."""

from typing import Any

from trt_sampler.engine.extras import ExtraLimits
from trt_sampler.integrations.params.extra_args import extra_settings
from trt_sampler.integrations.sglang.hooks import wrap
from trt_sampler.params import SamplingParams

MAX_FORCED_IDS = 1024


def read(request: Any) -> SamplingParams | None:
    """The `custom_params` of a request that has a custom logit processor are that processor's."""
    fields = None if request.custom_logit_processor else extra_settings(request.sampling_params.custom_params)
    return SamplingParams(**fields) if fields else None


def check_requests(scheduler: Any, limits: ExtraLimits, verifies_elsewhere: bool) -> None:
    """Has the scheduler refuse a request whose settings cannot be served, whichever front end it came through."""

    def check(request: Any) -> None:
        params = request.sampling_params
        if request.custom_logit_processor or not (fields := extra_settings(params.custom_params)):
            return
        limits.encode(SamplingParams(temperature=1.0, **fields), 0)  # or a watermark would be refused as greedy
        has_grammar = params.json_schema or params.regex or params.ebnf or params.structural_tag
        conflicts = {
            "drafts that SGLang verifies": verifies_elsewhere,
            "beam_width": (params.beam_width or 1) > 1,
            "SGLang's top-p, which is a share of the whole row": fields.get("top_p_base", "row") != "row",
            "a grammar": has_grammar and "forced_token_ids" in fields,
        }
        for other, is_present in conflicts.items():
            if is_present:
                raise ValueError(f"{' and '.join(fields)} cannot go with {other}")

    def enqueue(original: Any, request: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            check(request)
        except (TypeError, ValueError) as error:
            request.sampling_params.custom_params = None
            request.set_finish_with_abort(f"trt_sampler cannot serve these custom_params: {error}")
        return original(request, *args, **kwargs)

    wrap(scheduler, "_add_request_to_queue", enqueue)
