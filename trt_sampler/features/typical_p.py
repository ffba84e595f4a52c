"""Keeps the fewest tokens of mass p whose surprise is nearest to the entropy."""

from trt_sampler.features.feature import FLOAT, Fraction, Setting, Stage, fraction


class TypicalP(Fraction):
    stage = Stage.FILTER
    settings = (
        Setting(
            "typical_p",
            fraction,
            "float",
            "keep tokens whose surprise is nearest the entropy, until their probability reaches X",
            with_beams=(1,),
        ),
    )
    parameters = (("typical_p", FLOAT),)
    off = 1.0

    def use(self, value: float, vocab_size: int) -> int:
        return value < 1
