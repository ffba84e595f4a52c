"""XTC: now and then drops the likely tokens, all but the least likely of them."""

from trt_sampler.features.feature import FLOAT, Fraction, Setting, Stage, fraction
from trt_sampler.features.fields import Params
from trt_sampler.features.record import Record


class XtcProbability(Fraction):
    stage = Stage.FILTER
    settings = (
        Setting(
            "xtc_probability",
            fraction,
            "float",
            "XTC (exclude top choices): with probability X, drop all likely tokens but the least likely",
            with_beams=(0,),
        ),
        Setting(
            "xtc_threshold",
            fraction,
            "float",
            "the probability from which XTC counts a token as likely (default: 0.1)",
            qualifies=("xtc_probability",),
        ),
    )
    parameters = (("xtc_probability", FLOAT), ("xtc_threshold", FLOAT))
    off = 0.0

    def use(self, value: float, vocab_size: int) -> int:
        return value > 0

    def encode(self, params: Params, record: Record) -> bool:
        if not super().encode(params, record):
            return False
        record.header.xtc_threshold = params.xtc_threshold
        return True
