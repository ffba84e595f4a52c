"""The thinking budget: forces the end of a thinking block once it has so many tokens."""

from collections.abc import Iterable
from functools import partial

from trt_sampler.common import checks
from trt_sampler.common.constants import MAX_MARKER, MAX_THINKING_FORCED
from trt_sampler.features.feature import INT, LIST, MEMO, Feature, Need, Setting, Stage
from trt_sampler.features.fields import Params
from trt_sampler.features.record import Record

_TAG = partial(Setting, check=checks.some_integers, flag="json", qualifies=("thinking_token_budget",), with_beams=())
_LONGEST = {
    "thinking_start_ids": MAX_MARKER,
    "thinking_end_ids": MAX_MARKER,
    "thinking_forced_ids": MAX_THINKING_FORCED,
    "thinking_exit_ids": MAX_MARKER,
}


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
        _TAG("thinking_end_ids", help="the ids that close a thinking block"),
        _TAG(
            "thinking_forced_ids",
            help="the ids that a spent budget forces, ending in --thinking-end-ids (default: those alone)",
        ),
        _TAG("thinking_exit_ids", help="single ids that close a block too, such as the start of a tool call"),
    )
    parameters = (
        ("latest_tag", MEMO),
        ("start_ids", LIST),  # the start sequence, and then the exits, which reach up to `closing_ids`
        ("closing_ids", LIST),  # the forced sequence, whose last `num_end_ids` are the end sequence
        ("num_start_ids", INT),
        ("num_closing_ids", INT),
        ("num_end_ids", INT),
        ("thinking_budget", INT),
    )
    in_engines = True

    def check(self, params: Params) -> None:
        given = [name for name in _LONGEST if getattr(params, name)]
        for name in given:
            checks.at_most_tokens(name, getattr(params, name), _LONGEST[name])
        if params.thinking_token_budget is None:
            if given:
                raise ValueError(f"{' and '.join(given)} cannot act without thinking_token_budget")
            return
        if missing := [name for name in ("thinking_start_ids", "thinking_end_ids") if name not in given]:
            raise ValueError(f"thinking_token_budget needs {' and '.join(missing)}, in order to find a thinking block")
        (_, start), (name, closing), _ = _lists(params)
        end = params.thinking_end_ids or ()
        if start == end:
            raise ValueError(f"thinking_start_ids and thinking_end_ids must differ, got {list(end)} for both")
        if closing[-len(end) :] != end:
            raise ValueError(f"thinking_forced_ids must end with thinking_end_ids={list(end)}, got {list(closing)}")
        if never_closes(params):
            raise ValueError(f"{name} cannot contain thinking_start_ids={list(start)}, which would open a new block")

    def needs(self, params: Params) -> Iterable[Need]:
        if params.thinking_token_budget is None:
            return ()
        return [("max_word_tokens", name, len(ids)) for name, ids in _lists(params)]

    def encode(self, params: Params, record: Record) -> bool:
        if params.thinking_token_budget is None:
            return False
        header, (start, closing, exits) = record.header, _lists(params)
        header.start_ids, header.num_start_ids = record.append_ids(*start), len(start[1])
        record.check_ids("thinking_exit_ids", params.thinking_exit_ids)
        record.append(exits[1])
        header.closing_ids, header.num_closing_ids = record.append_ids(*closing), len(closing[1])
        header.num_end_ids, header.thinking_budget = len(params.thinking_end_ids or ()), params.thinking_token_budget
        return True


def never_closes(params: Params) -> bool:
    """Whether the sequence that is forced to close a block opens another."""
    (_, start), (_, closing), _ = _lists(params)
    return any(closing[at : at + len(start)] == start for at in range(len(closing)))


def exit_ids(params: Params) -> tuple[int, ...]:
    """The tokens that close a block by themselves. An end id does, since in a prompt it ends an earlier turn."""
    in_tags = {*(params.thinking_start_ids or ()), *(params.thinking_forced_ids or params.thinking_end_ids or ())}
    return tuple(sorted({*(params.thinking_exit_ids or ()), *params.end_ids} - in_tags))


def _lists(params: Params) -> list[tuple[str, tuple[int, ...]]]:
    """The start sequence, the forced one and the exits, each with its name."""
    names = "thinking_start_ids", "thinking_forced_ids" if params.thinking_forced_ids else "thinking_end_ids"
    return [*((name, getattr(params, name)) for name in names), ("thinking_exit_ids", exit_ids(params))]
