"""`logit_bias`, and the checks on `embedding_bias`, which the table holds by address."""

import numpy as np

from trt_sampler.args import Args
from trt_sampler.common import checks
from trt_sampler.params import SamplingParams
from trt_sampler.state.record import Record


def capacity(args: Args) -> int:
    return 2 * args.max_logit_bias


def encode(record: Record, params: SamplingParams, args: Args) -> None:
    if params.embedding_bias is not None and len(params.embedding_bias) != args.vocab_size:
        raise ValueError(f"embedding_bias must have shape [{args.vocab_size}], got {list(params.embedding_bias.shape)}")
    if not params.logit_bias:
        return
    checks.within_limit("logit_bias", len(params.logit_bias), "max_logit_bias", args.max_logit_bias)
    checks.in_vocabulary("logit_bias", max(params.logit_bias), args.vocab_size)
    pairs = np.empty((len(params.logit_bias), 2), np.int32)
    pairs[:, 0] = list(params.logit_bias)
    with np.errstate(over="ignore"):  # a bias below the fp32 range is a ban
        pairs.view(np.float32)[:, 1] = list(params.logit_bias.values())
    record.header.num_biases = len(pairs)
    record.header.biases_at = record.append(pairs)
