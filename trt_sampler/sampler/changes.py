"""Which of a request's settings may change in the middle of its generation."""

from collections.abc import Callable

from trt_sampler.common import checks
from trt_sampler.features import NAMED
from trt_sampler.params import SamplingParams
from trt_sampler.request.sequence import Sequence
from trt_sampler.request.state import RequestState

# The slots, the noise and the scores that the request already has all follow from these.
_FIXED = ("n", "best_of", "seed", *(setting.name for name in ("beams", "scores") for setting in NAMED[name].settings))


def check_fixed(old: SamplingParams, new: SamplingParams) -> None:
    for name in _FIXED:
        if (before := getattr(old, name)) != (after := getattr(new, name)):
            change = f"from {checks.shown(before)} to {checks.shown(after)}"
            raise ValueError(f"update_params cannot change {name}, {change}: make a new request")
    if old.use_beam_search:  # a beam's record has only as many of its tokens as the old settings read
        raise ValueError("update_params cannot change a request with use_beam_search=True: make a new request")


def check_room(state: RequestState, max_tokens: int | None, most_tokens: Callable[[Sequence], int]) -> None:
    """Only a step ends a sample at its length, so a lower `max_tokens` must leave each one another token.

    most_tokens: how many a sample can have once the steps that have been launched are done.
    """
    before = state.params.max_tokens
    if max_tokens is None or (before is not None and max_tokens >= before):
        return
    if (most := max(map(most_tokens, state.live), default=-1)) >= max_tokens:
        raise ValueError(
            f"max_tokens={max_tokens} leaves no room: with the steps in flight a sample has up to {most} tokens. "
            "Give more, or end it with stop or cancel"
        )
