"""Lowers top-p with each token since the last reset id."""

from collections.abc import Iterable
from functools import partial

from trt_sampler.common import checks
from trt_sampler.features.feature import FLOAT, INT, LIST, MEMO, Feature, Need, Setting, Stage, fraction
from trt_sampler.features.fields import Params, as_ids
from trt_sampler.features.record import Record
from trt_sampler.features.top_p import decays, round_down


class TopPDecay(Feature):
    stage = Stage.FILTER
    settings = (
        Setting(
            "top_p_decay",
            partial(checks.real, low=1e-30, high=1),
            "float",
            "multiply top-p by X after each token",
            qualifies=("top_p",),
            starts_step=True,
            with_beams=(1,),
        ),
        Setting("top_p_min", fraction, "float", "the floor of --top-p-decay", qualifies=("top_p",)),
        Setting(
            "top_p_reset_ids",
            checks.id_or_ids,
            "json",
            "ids that restart --top-p-decay, as in [13]",
            qualifies=("top_p",),
        ),
    )
    parameters = (
        ("latest_reset", MEMO),
        ("reset_ids", LIST),
        ("num_reset_ids", INT),
        ("top_p_decay", FLOAT),
        ("top_p_min", FLOAT),
    )
    suits_shards = True

    def needs(self, params: Params) -> Iterable[Need]:
        ids = params.top_p_reset_ids
        return () if ids is None else [("max_stop_words", "top_p_reset_ids", len(as_ids(ids)))]

    def encode(self, params: Params, record: Record) -> bool:
        if params.top_p_reset_ids is not None:
            ids = sorted(as_ids(params.top_p_reset_ids))  # the kernel bisects them
            record.header.reset_ids, record.header.num_reset_ids = record.append_ids("top_p_reset_ids", ids), len(ids)
        if not decays(params, record):
            return False
        record.header.top_p_decay = params.top_p_decay
        record.header.top_p_min = min(round_down(params.top_p_min or 0.0), record.header.top_p)
        return True
