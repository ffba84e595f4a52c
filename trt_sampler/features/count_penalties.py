"""The same three penalties for an engine, which keeps a table of counts in place of the tokens."""

from typing import Any

from trt_sampler.features.feature import FLOAT, LIST, Feature, Stage


class CountPenalties(Feature):
    stage = Stage.PENALTY
    parameters = (
        ("output_counts", LIST),
        ("prompt_bitmask", LIST),
        ("count_repetition", FLOAT),
        ("count_frequency", FLOAT),
        ("count_presence", FLOAT),
    )
    from_columns = True

    def settle(self, header: Any, vocab_size: int) -> int:
        return (header.count_repetition, header.count_frequency, header.count_presence) != (1, 0, 0)
