"""Bans each token that would repeat an n-gram of the prompt and output."""

from trt_sampler.common import checks
from trt_sampler.common.constants import MAX_REPEAT
from trt_sampler.features.feature import INT, Feature, Setting, Stage
from trt_sampler.features.fields import Params
from trt_sampler.features.record import Record


class Ngram(Feature):
    stage = Stage.BAN
    settings = (
        Setting("no_repeat_ngram_size", checks.integer, "int", "never write the same sequence of N tokens twice"),
        Setting(
            "no_repeat_ngram_window",
            checks.integer,
            "int",
            "make --no-repeat-ngram-size see only the last N tokens",
            qualifies=("no_repeat_ngram_size",),
        ),
    )
    parameters = (("ngram", INT), ("ngram_window", INT))
    in_engines = True

    def encode(self, params: Params, record: Record) -> bool:
        if not params.no_repeat_ngram_size:
            return False
        record.header.ngram = checks.integer("no_repeat_ngram_size", params.no_repeat_ngram_size, 1, MAX_REPEAT)
        record.header.ngram_window = record.window(params.no_repeat_ngram_window)
        return True
