"""The limits in `Args` that given settings need."""

from collections.abc import Iterable

from trt_sampler.args import Args, largest
from trt_sampler.common import checks
from trt_sampler.features import FEATURES
from trt_sampler.features.feature import Feature, Need
from trt_sampler.params import SamplingParams

_WITH_LISTS = [feature for feature in FEATURES if type(feature).needs is not Feature.needs]


def _needs(params: SamplingParams) -> list[Need]:
    return [need for feature in _WITH_LISTS for need in feature.needs(params)]


def list_needs(params: SamplingParams) -> dict[str, int]:
    """The least that each limit on a list must be for `add_request` to take these settings. Others may be 0."""
    totals: dict[str, int] = {}
    for limit, _, amount in _needs(params):
        totals[limit] = totals.get(limit, 0) + amount
    return totals


def check_limits(params: SamplingParams, args: Args) -> None:
    for limit, total in list_needs(params).items():
        if total > getattr(args, limit):
            shares = {setting: amount for each, setting, amount in _needs(params) if each == limit and amount}
            first, *others = sorted(shares, key=shares.__getitem__, reverse=True)
            name = f"{first}, with {' and '.join(others)}," if others else first
            checks.within_limit(name, total, limit, getattr(args, limit))


def list_limits(settings: Iterable[SamplingParams]) -> dict[str, int]:
    """Fields of `Args` that admit all of these settings, as far as any `Args` can.

    Each default comes on top, as room for what is added later, such as a model's end ids.
    """
    most: dict[str, int] = {}
    for params in settings:
        for name, need in list_needs(params).items():
            most[name] = max(most.get(name, 0), need)
    return {name: min(getattr(Args, name) + need, largest(name)) for name, need in most.items()}


def most_edits(args: Args) -> int:
    """The most tokens of a row that its features can change or ban in one step."""
    history = args.max_seq_len + args.max_draft_len
    return min(history + sum(feature.extra_edits(args) for feature in FEATURES), args.vocab_size)
