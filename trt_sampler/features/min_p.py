"""Keeps the tokens that are at least `min_p` times as likely as the best."""

from trt_sampler.features.feature import FLOAT, Fraction, Setting, Stage, Use, fraction


class MinP(Fraction):
    stage = Stage.FILTER
    settings = (
        Setting("min_p", fraction, "float", "keep tokens at least X times as likely as the best", with_beams=(0,)),
    )
    parameters = (("min_p", FLOAT),)
    off = 0.0
    suits_shards = True

    def use(self, value: float, vocab_size: int) -> int:
        return value > 0 if value < 1 else Use.GREEDY
