"""What a request wants to know about each draw: logprobs, entropy and the kept set."""

from trt_sampler.args import Args
from trt_sampler.common import checks
from trt_sampler.layout import Flag
from trt_sampler.params import SamplingParams
from trt_sampler.state.record import Record

MODE_FLAGS = {"raw": 0, "tempered": Flag.TEMPERED, "processed": Flag.PROCESSED}


def capacity(args: Args) -> int:
    return args.max_logprob_token_ids


def encode(record: Record, params: SamplingParams, args: Args) -> None:
    named = params.logprob_token_ids or ()
    checks.within_limit("logprobs", params.logprobs or 0, "max_logprobs", args.max_logprobs)
    checks.within_limit("prompt_logprobs", params.prompt_logprobs or 0, "max_logprobs", args.max_logprobs)
    checks.within_limit("logprob_token_ids", len(named), "max_logprob_token_ids", args.max_logprob_token_ids)
    checks.in_vocabulary("logprob_token_ids", max(named, default=0), args.vocab_size)
    header = record.header
    header.num_top = params.logprobs or 0
    header.num_named = len(named)
    header.named_at = record.append(named)
    header.flags |= (
        MODE_FLAGS[params.logprobs_mode]
        | Flag.LOGPROBS * params.wants_logprobs
        | Flag.RAW_LOGPROB * params.picks_best
        | Flag.ENTROPY * params.return_entropy
        | Flag.KEPT_IDS * params.return_kept_ids
    )
