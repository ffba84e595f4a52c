"""Gives the same probe requests to SGLang's sampler and to ours, and compares their kept sets and logprobs."""

from typing import Any

import torch
from sglang.srt.layers.logits_processor import LogitsProcessorOutput
from sglang.srt.runtime_context import get_exec
from sglang.srt.sampling.sampling_batch_info import SamplingBatchInfo, SamplingFacts
from torch import Tensor

from trt_sampler.integrations.plug_in import SGLANG

_WIDTH = 16  # so many tokens have a finite logit
_GREEDY = {"temperature": 1.0, "top_k": 1, "top_p": 1.0, "min_p": 0.0}
_PROBES = (
    _GREEDY,
    _GREEDY | {"temperature": 0.7, "top_k": 5},
    _GREEDY | {"top_k": 6, "top_p": 0.7},  # it keeps another set if top-p is a share of what top-k left
    _GREEDY | {"temperature": 1.4, "top_k": 12, "min_p": 0.3},
)


def run(ours: Any, theirs: Any, vocab_size: int, device: torch.device) -> None:
    """Raises UnsupportedEngine where the two disagree. Their noise differs, so only a greedy token can be compared."""
    with SGLANG.self_check(), get_exec().kernel.override(sampling_backend="pytorch"):
        logits = torch.full((1, vocab_size), -torch.inf, device=device)
        logits[0, :_WIDTH] = torch.arange(_WIDTH) * -0.25
        for probe in _PROBES:
            found, expected = (_answer(sampler, probe, logits.clone()) for sampler in (ours, theirs))
            for what in found:
                SGLANG.require_agreement(what, probe, found[what], expected[what])


def _answer(sampler: Any, probe: dict[str, Any], logits: Tensor) -> dict[str, Any]:
    top_k, first = probe["top_k"], logits.new_zeros(1, dtype=torch.int64)
    info = SamplingBatchInfo(
        vocab_size=logits.shape[1],
        device=logits.device.type,
        temperatures=logits.new_tensor([[probe["temperature"]]]),
        top_ks=logits.new_tensor([top_k], dtype=torch.int32),
        top_ps=logits.new_tensor([probe["top_p"]]),
        min_ps=logits.new_tensor([probe["min_p"]]),
        sampling_mask_batch_indices=first,
        sampling_support_logprobs_capture_indices=first,
        sampling_mask_top_ks=[top_k],
        facts=SamplingFacts.from_top_ks(top_k, top_k, need_top_p=probe["top_p"] < 1, need_min_p=probe["min_p"] > 0),
    )
    output = LogitsProcessorOutput(next_token_logits=logits)
    sampler(output, info, True, [_WIDTH], [None], first)
    kept = output.sampling_mask_output
    size = int(kept.lengths[0])
    return {
        "kept sets": kept.token_ids[0, :size],  # a greedy row's is its token
        "kept logprobs": kept.support_logprobs[0, :size],
        "best tokens": output.next_token_top_logprobs_idx[0],
        "logprobs": output.next_token_top_logprobs_val[0],
    }
