"""The limits in `Args` that given settings need, for callers that build a sampler around their requests."""

from collections.abc import Iterable

from trt_sampler.args import Args, largest
from trt_sampler.params import SamplingParams, as_ids


def list_needs(params: SamplingParams) -> dict[str, int]:
    """The least that each limit on a list must be for `add_request` to take these settings."""
    stops, bad = params.stop_token_ids or (), params.bad_token_ids or ()
    lengths = (len(as_ids(word)) for word in (*stops, *bad))
    return {
        "max_logit_bias": len(params.logit_bias or ()),
        "max_stop_words": len(params.end_ids) + len(stops) + len(as_ids(params.top_p_reset_ids)),
        "max_bad_words": len(bad),
        "max_word_tokens": sum(length for length in lengths if length > 1),
        "max_logprobs": max(params.logprobs or 0, params.prompt_logprobs or 0),
        "max_logprob_token_ids": len(params.logprob_token_ids or ()),
    }


def list_limits(settings: Iterable[SamplingParams]) -> dict[str, int]:
    """Fields of `Args` that admit all of these settings, as far as any `Args` can.

    Each default comes on top, as room for what is added later, such as a model's end ids.
    """
    most: dict[str, int] = {}
    for params in settings:
        for name, need in list_needs(params).items():
            most[name] = max(most.get(name, 0), need)
    return {name: min(getattr(Args, name) + need, largest(name)) for name, need in most.items()}
