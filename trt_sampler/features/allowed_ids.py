"""Bans all but some tokens, which a record holds as a bitmask and an engine as a list."""

from typing import Any

from trt_sampler.args import Args
from trt_sampler.common import checks
from trt_sampler.common.bitmask import bitmask_width
from trt_sampler.features.feature import INT, LIST, Feature, Setting, Stage
from trt_sampler.features.fields import Params
from trt_sampler.features.record import Record


class AllowedIds(Feature):
    stage = Stage.BAN
    settings = (Setting("allowed_token_ids", checks.some_integers, "json", "allow only these ids, as in [10, 11]"),)
    parameters = (("allowed_bitmask", LIST), ("allowed_ids", LIST), ("num_allowed", INT))
    from_tensors = True

    def room(self, args: Args) -> int:
        return bitmask_width(args.vocab_size)

    def encode(self, params: Params, record: Record) -> bool:
        if params.allowed_token_ids is None:
            return False
        record.header.allowed_bitmask = record.append_bitmask("allowed_token_ids", params.allowed_token_ids)
        return True

    def lookback(self, params: Params, record: Record) -> int:
        return 0

    def settle(self, header: Any, vocab_size: int) -> int:
        return header.num_allowed > 0
