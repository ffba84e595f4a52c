"""Samplers that outlive a call. Each serves one call at a time, so threads can generate at once."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import torch

from trt_sampler.args import Args, largest
from trt_sampler.request import Request
from trt_sampler.sampler import SamplerWithoutWarmUp, TorchSampler
from trt_sampler.step.sizing import list_needs

_idle: defaultdict[tuple[torch.device, int], list[TorchSampler]] = defaultdict(list)


@contextmanager
def admitted(
    requests: list[Request], vocab_size: int, device: torch.device, max_drafts: int = 0
) -> Iterator[TorchSampler]:
    """A sampler that holds these requests, whose settings are alike. It is rebuilt only to grow."""
    idle = _idle[device, vocab_size]
    try:
        sampler = idle.pop()
    except IndexError:
        sampler = None
    smallest = Args(vocab_size=vocab_size, max_num_sequences=8, acceptance="strict", device=device)
    args = sampler.args if sampler else smallest
    needs = {**_needs(requests), "max_draft_len": max_drafts}
    short = {name: need for name, need in needs.items() if min(need, largest(name)) > getattr(args, name)}
    if short or sampler is None:
        rounded = {name: min(1 << (need - 1).bit_length(), largest(name)) for name, need in short.items()}
        sampler = SamplerWithoutWarmUp(replace(args, **rounded))  # type: ignore[arg-type]
    try:
        for request in requests:
            sampler.add_request(request)
        yield sampler
    finally:
        sampler.drain()  # an interrupt can leave a step in flight
        for request in requests:
            sampler.cancel(request)
        idle.append(sampler)


def _needs(requests: list[Request]) -> dict[str, int]:
    params = requests[0].params
    return {
        "max_num_sequences": len(requests) * params.num_slots,
        "max_seq_len": max(len(request.prompt_ids) for request in requests) + (params.max_tokens or 0),
        "max_beam_width": params.num_slots if params.use_beam_search else 1,
        **list_needs(params),
    }
