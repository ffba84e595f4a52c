"""Logprobs, ranks and entropy of rows that are split by vocabulary, without gathering them.

The fused kernel reduces each shard to its maximum, log-sums, entropy and best tokens, and the ranks combine
those. A token's rank takes a second exchange, because at first only one shard knows its logit.
"""

import math

import torch
from torch import Tensor

from trt_sampler.backends.slotless import backend_for
from trt_sampler.features import Flag
from trt_sampler.integrations.distributed.collective import Collective
from trt_sampler.layout import Score, ScoreColumn
from trt_sampler.step import StepOutputs, columns
from trt_sampler.step.outputs import step_layout

_FLAGS = Score.LOGPROBS | Score.TEMPERED | Score.RAW_LOGPROB | Score.ENTROPY


def write_shard_scores(
    collective: Collective, shard: Tensor, offset: int, ids: Tensor, temperature: Tensor, out: StepOutputs
) -> None:
    """Fills `out.scores`, alike on every rank.

    shard:       [N, width >= 1], this rank's raw logits from id `offset` on.
    ids:         int64 [N, 1 + named], each row's token and then its named ids.
    temperature: fp32 [N], 1 for raw logprobs.
    """
    assert out.scores is not None
    stacked = collective.stack(_summarize(shard, offset, ids, temperature, out.num_top))
    peaks, log_sums, raw_log_sums, entropies, picked, top_ids, top_logits = stacked.split(
        [1, 1, 1, 1, ids.shape[1], out.num_top, out.num_top], 2
    )
    peak, picked, scale = peaks.amax(0), picked.amax(0), temperature[:, None]
    masses = (peaks - peak) / scale + log_sums
    log_sum = masses.logsumexp(0)
    shares = (masses - log_sum).exp().nan_to_num(0.0)

    def logprobs(logits: Tensor, scale: Tensor | float = scale, log_sum: Tensor = log_sum) -> Tensor:
        return ((logits - peak) / scale - log_sum).where(logits > -math.inf, -math.inf)

    floats, picked_logprobs = out.scores.view(torch.float32), logprobs(picked)
    out.logprobs.copy_(picked_logprobs[:, 0])
    out.named_logprobs.copy_(picked_logprobs[:, 1:])
    floats[:, ScoreColumn.RAW_LOGPROB] = logprobs(picked, 1.0, (peaks - peak + raw_log_sums).logsumexp(0))[:, 0]
    out.entropies.copy_((shares * entropies - shares.xlogy(shares)).sum(0)[:, 0])
    out.scores[:, ScoreColumn.NAMED_AT].fill_(out.named_at)

    # Shards come in the order of their ids, so a stable sort breaks ties by id.
    best, places = top_logits.transpose(0, 1).flatten(1).sort(dim=1, descending=True, stable=True)
    out.top_ids.copy_(top_ids.transpose(0, 1).flatten(1).gather(1, places[:, : out.num_top]))
    out.top_logprobs.copy_(logprobs(best[:, : out.num_top]))

    logit = picked[:, :1].to(shard.dtype)
    earlier = torch.arange(offset, offset + shard.shape[1], device=shard.device) < ids[:, :1]
    ahead = torch.where(earlier, shard >= logit, shard > logit).sum(1, dtype=torch.int32)
    out.ranks.copy_(1 + collective.stack(ahead).sum(0))


def _summarize(shard: Tensor, offset: int, ids: Tensor, temperature: Tensor, num_top: int) -> Tensor:
    """One fp32 row of statistics for each row. Ids have 20 bits, so fp32 holds them exactly."""
    best = shard.argmax(1)
    buffer, own = step_layout(len(shard), 1, True, num_top, 0, 0, False).allocate(shard.device)
    buffer.fill_(-1)  # a failed row keeps it, which is NaN as a float
    fields = columns.of(
        flags=Flag.TEMPERATURE | Flag.SCORES, temperature=temperature, score_flags=_FLAGS, num_top=num_top
    )
    backend_for(shard.device, shard.shape[1]).sample_rows(shard, fields, own, best.int())
    assert own.scores is not None
    # The best token's logprob is minus the log-sum. A shard with no finite logit has NaN, and no mass.
    raw_logprobs = own.scores.view(torch.float32)[:, ScoreColumn.RAW_LOGPROB]
    sums = torch.stack([-own.logprobs, -raw_logprobs, own.entropies], 1).nan_to_num(0.0)
    top_ids = own.top_ids.long()
    return torch.cat(
        [
            _pick(shard, best[:, None]),
            sums,
            _pick(shard, ids - offset),
            (top_ids + offset).where(top_ids >= 0, -1).float(),
            _pick(shard, top_ids),
        ],
        1,
    )


def _pick(shard: Tensor, places: Tensor) -> Tensor:
    """The logits at these columns, and -inf outside the shard. Adding 0 makes -0 tie with 0 in a sort."""
    inside = places.clamp(0, shard.shape[1] - 1)
    return (shard.gather(1, inside).float() + 0.0).where(inside == places, -math.inf)
