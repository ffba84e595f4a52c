"""A bias for a few tokens."""

from collections.abc import Iterable, Mapping
from typing import Any

from trt_sampler.args import Args
from trt_sampler.common import checks
from trt_sampler.features.feature import INT, LIST, Feature, Need, ReadOnly, Setting, Stage
from trt_sampler.features.fields import Params
from trt_sampler.features.record import Record


def _check(name: str, value: Any) -> ReadOnly:
    if not isinstance(value, Mapping):
        raise checks.wrong_type(name, value, "a dict from token id to bias")
    return ReadOnly((checks.integer(f"{name} id", id_), checks.bias(f"{name}[{id_}]", x)) for id_, x in value.items())


class LogitBias(Feature):
    stage = Stage.BIAS
    settings = (Setting("logit_bias", _check, "json", 'add to logits, as in {"13": -5}'),)
    parameters = (("bias_ids", LIST), ("biases", LIST), ("num_biases", INT))
    from_tensors = True

    def needs(self, params: Params) -> Iterable[Need]:
        return [("max_logit_bias", "logit_bias", len(params.logit_bias))] if params.logit_bias else ()

    def room(self, args: Args) -> int:
        return 2 * args.max_logit_bias

    def extra_edits(self, args: Args) -> int:
        return args.max_logit_bias

    def encode(self, params: Params, record: Record) -> bool:
        if not params.logit_bias:
            return False
        record.header.num_biases = len(params.logit_bias)
        record.header.bias_ids = record.append_ids("logit_bias", list(params.logit_bias))
        record.header.biases = record.append(params.logit_bias.values(), "f")  # one below the fp32 range is a ban
        return True

    def settle(self, header: Any, vocab_size: int) -> int:
        return header.num_biases > 0
