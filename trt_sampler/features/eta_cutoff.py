"""Keeps the tokens with a probability of min(eta, sqrt(eta) exp(-entropy)) or more, and the best."""

from trt_sampler.features.feature import FLOAT, Fraction, Setting, Stage, fraction


class EtaCutoff(Fraction):
    stage = Stage.FILTER
    settings = (
        Setting(
            "eta_cutoff",
            fraction,
            "float",
            "like --epsilon-cutoff, with a cutoff that falls as the entropy grows",
            with_beams=(0,),
        ),
    )
    parameters = (("eta_cutoff", FLOAT),)
    off = 0.0

    def use(self, value: float, vocab_size: int) -> int:
        return value > 0
