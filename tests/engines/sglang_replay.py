"""Tells from a reply alone whether trt_sampler drew its tokens, by drawing them again on the CPU reference."""

import math

import torch

from trt_sampler import sample_logits

_TOP_K, _SEED = 8, 1234

# So hot that another sampler's noise soon picks another token. The top logprobs give the whole kept set.
REQUEST = {
    "sampling_params": {
        "temperature": 3.0,
        "top_k": _TOP_K,
        "sampling_seed": _SEED,
        "max_new_tokens": 12,
        "ignore_eos": True,
    },
    "return_logprob": True,
    "top_logprobs_num": _TOP_K,
}


def replayed(reply):
    """The tokens that trt_sampler draws from the logprobs in SGLang's reply to `REQUEST`."""
    steps, first = reply["meta_info"]["output_top_logprobs"], reply["meta_info"]["prompt_tokens"]
    logits = torch.full((len(steps), 1 + max(id_ for top in steps for _, id_, _ in top)), -math.inf)
    for row, top in zip(logits, steps, strict=True):
        for logprob, id_, _ in top:
            row[id_] = logprob
    offsets = first + torch.arange(len(steps))
    return sample_logits(logits, seed=torch.full_like(offsets, _SEED), offset=offsets).tokens.tolist()
