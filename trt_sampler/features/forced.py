"""Forces the first tokens of the output."""

from collections.abc import Iterable

from trt_sampler.args import Args
from trt_sampler.common import checks
from trt_sampler.features.feature import INT, LIST, Feature, Need, Setting, Stage
from trt_sampler.features.fields import Params
from trt_sampler.features.record import Record


class Forced(Feature):
    stage = Stage.FORCE
    settings = (Setting("forced_token_ids", checks.integers, "json", "begin the output with these ids", with_beams=()),)
    parameters = (("forced_ids", LIST), ("num_forced", INT))
    in_engines = True

    def needs(self, params: Params) -> Iterable[Need]:
        ids = params.forced_token_ids
        return [("max_forced_tokens", "forced_token_ids", len(ids))] if ids else ()

    def room(self, args: Args) -> int:
        return min(args.max_forced_tokens, args.max_seq_len)

    def encode(self, params: Params, record: Record) -> bool:
        if not params.forced_token_ids:
            return False
        record.check_ids("forced_token_ids", params.forced_token_ids)
        ids = params.forced_token_ids[: record.header.max_length - record.header.prompt_length]
        record.header.forced_ids, record.header.num_forced = record.append(ids), len(ids)
        return True
