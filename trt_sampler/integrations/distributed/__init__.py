"""Tensor parallelism: `broadcast_seed` for replicated logits, and `ShardedSampler` for logits split by vocabulary."""

from trt_sampler.integrations.distributed.collective import Collective, broadcast_seed
from trt_sampler.integrations.distributed.sampler import ShardedSampler

__all__ = ["Collective", "ShardedSampler", "broadcast_seed"]
