"""The thinking budget: forces the end of a thinking block once it has so many tokens."""

from collections.abc import Iterable
from functools import partial

from trt_sampler.common import checks
from trt_sampler.common.constants import MAX_MARKER, MAX_THINKING_FORCED
from trt_sampler.features.feature import INT, LIST, MEMO, Feature, Need, Params, Setting, Stage
from trt_sampler.features.record import Record

_TAG = partial(Setting, check=checks.some_integers, flag="json", qualifies=("thinking_token_budget",), with_beams=())
_NAMES = ("thinking_start_ids", "thinking_end_ids", "thinking_forced_ids")


class Thinking(Feature):
    stage = Stage.FORCE
    settings = (
        Setting(
            "thinking_token_budget",
            checks.integer,
            "int",
            "end each thinking block once it has N tokens",
            with_beams=(),
        ),
        _TAG("thinking_start_ids", help="the ids that open a thinking block"),
        _TAG("thinking_end_ids", help="the ids that close it"),
        _TAG("thinking_forced_ids", help="the ids that are forced then, which end with those (default: those alone)"),
    )
    parameters = (
        ("latest_tag", MEMO),
        ("start_ids", LIST),
        ("closing_ids", LIST),  # the forced sequence, whose last `num_end_ids` are the end sequence
        ("num_start_ids", INT),
        ("num_closing_ids", INT),
        ("num_end_ids", INT),
        ("thinking_budget", INT),
    )
    in_engines = True

    def check(self, params: Params) -> None:
        start, end, forced = params.thinking_start_ids, params.thinking_end_ids, params.thinking_forced_ids
        if params.thinking_token_budget is None:
            if start or end or forced:
                given = " and ".join(name for name in _NAMES if getattr(params, name))
                raise ValueError(f"{given} cannot act without thinking_token_budget")
        elif not (start and end):
            missing = " and ".join(name for name in _NAMES[:2] if not getattr(params, name))
            raise ValueError(f"thinking_token_budget needs {missing}, in order to find a thinking block")
        elif start == end:
            raise ValueError(f"thinking_start_ids and thinking_end_ids must differ, got {list(end)} for both")
        elif forced and forced[-len(end) :] != end:
            raise ValueError(f"thinking_forced_ids must end with thinking_end_ids={list(end)}, got {list(forced)}")
        for name, most in zip(_NAMES, (MAX_MARKER, MAX_MARKER, MAX_THINKING_FORCED), strict=True):
            checks.at_most_tokens(name, getattr(params, name) or (), most)

    def needs(self, params: Params) -> Iterable[Need]:
        if params.thinking_token_budget is None:
            return ()
        return [("max_word_tokens", name, len(ids)) for name, ids in _lists(params)]

    def encode(self, params: Params, record: Record) -> bool:
        if params.thinking_token_budget is None:
            return False
        header, (start, closing) = record.header, _lists(params)
        header.start_ids, header.num_start_ids = record.append_ids(*start), len(start[1])
        header.closing_ids, header.num_closing_ids = record.append_ids(*closing), len(closing[1])
        header.num_end_ids, header.thinking_budget = len(params.thinking_end_ids or ()), params.thinking_token_budget
        return True


def _lists(params: Params) -> list[tuple[str, tuple[int, ...]]]:
    """The start sequence and the forced one, each with its name."""
    names = "thinking_start_ids", "thinking_forced_ids" if params.thinking_forced_ids else "thinking_end_ids"
    return [(name, getattr(params, name)) for name in names]
