"""For reinforcement learning: rollouts as padded tensors, and their logprobs on the trainer's side."""

from trt_sampler.rl.replay import replay_logprobs
from trt_sampler.rl.rollout import Rollout

__all__ = ["Rollout", "replay_logprobs"]
