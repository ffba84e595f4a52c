"""Until the output is long enough, bans what would end it."""

from collections.abc import Iterable
from typing import Any

from trt_sampler.args import Args
from trt_sampler.common import checks
from trt_sampler.features.feature import INT, LIST, Feature, Need, Setting, Stage
from trt_sampler.features.fields import Params, as_ids
from trt_sampler.features.record import Record


class MinTokens(Feature):
    stage = Stage.BAN
    settings = (
        Setting("min_tokens", checks.integer, "int", "do not end before N tokens"),
        Setting(
            "min_tokens_banned_ids",
            checks.id_or_ids,
            "json",
            "more ids to ban until --min-tokens, as in [2]",
            qualifies=("min_tokens",),
        ),
    )
    # If it `yields`, it is lifted where it alone leaves nothing to draw.
    parameters = (("early_ids", LIST), ("num_early_ids", INT), ("min_length", INT), ("yields", INT))
    from_tensors = True

    def check(self, params: Params) -> None:
        if params.max_tokens is not None and (params.min_tokens or 0) > params.max_tokens:
            raise ValueError(f"min_tokens must be at most max_tokens={params.max_tokens}, got {params.min_tokens}")

    def needs(self, params: Params) -> Iterable[Need]:
        ids = params.min_tokens_banned_ids
        return () if ids is None else [("max_stop_words", "min_tokens_banned_ids", len(as_ids(ids)))]

    def extra_edits(self, args: Args) -> int:
        return args.max_stop_words

    def encode(self, params: Params, record: Record) -> bool:
        if not params.min_tokens:
            return False
        header, ids = record.header, as_ids(params.min_tokens_banned_ids)
        header.min_length = min(header.prompt_length + params.min_tokens, header.max_length)
        header.early_ids, header.num_early_ids = record.append_ids("min_tokens_banned_ids", ids), len(ids)
        header.yields = not params.use_beam_search  # a beam that cannot go on gives way to the others
        return True

    def lookback(self, params: Params, record: Record) -> int:
        return 0  # the stops have their own

    def settle(self, header: Any, vocab_size: int) -> int:
        return header.num_early_ids > 0
