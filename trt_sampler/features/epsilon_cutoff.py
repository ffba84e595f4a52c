"""Keeps the tokens with a probability of epsilon or more, and the best."""

from trt_sampler.features.feature import FLOAT, Fraction, Setting, Stage, fraction


class EpsilonCutoff(Fraction):
    stage = Stage.FILTER
    settings = (
        Setting("epsilon_cutoff", fraction, "float", "keep tokens whose probability is at least X", with_beams=(0,)),
    )
    parameters = (("epsilon_cutoff", FLOAT),)
    off = 0.0

    def use(self, value: float, vocab_size: int) -> int:
        return value > 0
