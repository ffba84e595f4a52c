"""Bans all but some tokens, which an engine holds as a list of ids."""

from typing import Any

from trt_sampler.features.feature import INT, LIST, Feature, Stage


class AllowedList(Feature):
    stage = Stage.BAN
    parameters = (("allowed_ids", LIST), ("num_allowed", INT))
    from_columns = True

    def settle(self, header: Any, vocab_size: int) -> int:
        return header.num_allowed > 0
