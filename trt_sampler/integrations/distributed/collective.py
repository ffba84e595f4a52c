"""How ranks talk: one collective, and the agreement on a seed at start-up."""

import secrets
from dataclasses import replace
from typing import Protocol, runtime_checkable

import torch
import torch.distributed as dist
from torch import Tensor

from trt_sampler import backends
from trt_sampler.args import Args


@runtime_checkable
class Collective(Protocol):
    """An engine with its own communicator can pass this in place of a process group."""

    rank: int

    def stack(self, tensor: Tensor) -> Tensor:
        """An all-gather: every rank's contiguous `tensor`, as a contiguous [ranks, *tensor.shape]."""


class TorchCollective:
    """On a `torch.distributed` group, by default the world."""

    def __init__(self, group: dist.ProcessGroup | None = None) -> None:
        self._group = group
        self.rank, self._size = dist.get_rank(group), dist.get_world_size(group)
        # Newer versions of torch have renamed it.
        self._all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor

    def stack(self, tensor: Tensor) -> Tensor:
        stacked = tensor.new_empty(self._size, *tensor.shape)
        self._all_gather(stacked.view(-1), tensor.view(-1), self._group)
        return stacked


Group = dist.ProcessGroup | Collective | None


def as_collective(group: Group) -> Collective:
    return group if isinstance(group, Collective) else TorchCollective(group)


def stack_integers(collective: Collective, values: list[int], args: Args) -> list[list[int]]:
    """Every rank's `values`, on the host. It waits for the device, so it is for start-up."""
    device = backends.resolve_device(args.device)
    return collective.stack(torch.tensor(values, dtype=torch.int64, device=device)).tolist()


def broadcast_seed(args: Args, group: Group = None) -> Args:
    """`args` with the seed of the group's first rank, which takes the system's entropy if it has none.

    Every rank must call it. Samplers built from the results draw the same tokens from the same logits.
    """
    seed = secrets.randbits(63) if args.seed is None else args.seed
    high, low = stack_integers(as_collective(group), list(divmod(seed, 2**32)), args)[0]
    return replace(args, seed=high * 2**32 + low)
