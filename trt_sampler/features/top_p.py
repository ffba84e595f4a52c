"""Keeps the fewest best tokens whose share of the mass reaches p."""

from trt_sampler.features.feature import FLOAT, Setting, Stage, Use, Warper, fp32, fraction, within_fraction
from trt_sampler.features.fields import Params
from trt_sampler.features.record import Record


class TopP(Warper):
    stage = Stage.FILTER
    settings = (
        Setting("top_p", fraction, "float", "keep the fewest best tokens whose probability reaches X", with_beams=(1,)),
    )
    parameters = (("top_p", FLOAT),)
    off = 1.0
    routable = suits_shards = True

    def use(self, value: float, vocab_size: int) -> int:
        return value < 1 if value > 0 else Use.GREEDY

    def rounded(self, value: float) -> float:
        return round_down(value)

    def encode(self, params: Params, record: Record) -> bool:
        return super().encode(params, record) or decays(params, record)


def round_down(top_p: float) -> float:
    """To fp32, so that 0.3 keeps three of ten equal tokens; the nearest fp32 would keep four."""
    nearest = fp32(top_p)
    return within_fraction(top_p, nearest if nearest <= top_p else fp32(nearest * (1 - 2**-24)))


def decays(params: Params, record: Record) -> bool:
    return params.top_p_decay not in (None, 1) and record.draws
