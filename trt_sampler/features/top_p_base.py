"""Makes top-p's mass a share of more than the other filters leave, as other libraries do."""

from functools import partial
from typing import Any

from trt_sampler.common import checks
from trt_sampler.features.feature import INT, Feature, Setting, Stage
from trt_sampler.features.fields import Params
from trt_sampler.features.record import Record
from trt_sampler.features.top_p import decays
from trt_sampler.layout import MassBase

BASES = {base.name.lower(): base.value for base in MassBase}


class TopPBase(Feature):
    stage = Stage.FILTER
    settings = (
        Setting(
            "top_p_base",
            partial(checks.choice, options=tuple(BASES)),
            tuple(BASES),
            "what top-p takes a share of: what the other filters left (default), what top-k left, or all tokens",
            qualifies=("top_p",),
        ),
    )
    parameters = (("top_p_base", INT),)
    from_tensors = True

    def encode(self, params: Params, record: Record) -> bool:
        if params.top_p_base == "filtered":
            return False
        record.header.top_p_base = BASES[params.top_p_base]
        return record.header.top_p < 1 or decays(params, record)

    def settle(self, header: Any, vocab_size: int) -> int:
        return header.top_p_base != MassBase.FILTERED and 0 < header.top_p < 1
