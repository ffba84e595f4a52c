"""Logprobs of a prompt's own tokens."""

import torch
from torch import Tensor

from trt_sampler.backends import Backend
from trt_sampler.common import checks
from trt_sampler.common.constants import MAX_SORTED
from trt_sampler.common.transfer import upload
from trt_sampler.features import Flag
from trt_sampler.layout import Score
from trt_sampler.request import Request
from trt_sampler.step import StepOutputs, columns
from trt_sampler.step.checks import check_logits
from trt_sampler.step.outputs import step_layout


def score_prompt(
    backend: Backend, request: Request, logits: Tensor, start: int, vocab_size: int, device: torch.device
) -> StepOutputs:
    """Scores prompt tokens `start + 1` onwards, each under the row before it."""
    checks.instance("request", request, Request)
    params, prompt = request.params, request.internals.prompt
    if params.prompt_logprobs is None:
        raise ValueError("the request did not ask for them: set SamplingParams.prompt_logprobs, got None")
    checks.integer("prompt_logprobs", params.prompt_logprobs, 0, MAX_SORTED)  # it need not have been added
    logits = check_logits(logits, None, vocab_size, device)
    start = checks.integer("start", start, 0, len(prompt))
    if start + len(logits) > len(prompt):
        raise ValueError(f"logits has {len(logits)} rows from start={start}, past the prompt's {len(prompt)} tokens")
    checks.in_vocabulary("prompt_ids", prompt.max(initial=0), vocab_size)
    tokens = upload(prompt[start + 1 : start + 1 + len(logits)], device)
    tempered = params.logprobs_mode != "raw" and not params.greedy
    settings = columns.of(
        flags=Flag.TEMPERATURE | Flag.SCORES,
        temperature=params.temperature or 1.0,
        score_flags=Score.LOGPROBS | Score.TEMPERED * tempered,
        num_top=params.prompt_logprobs,
    )
    out = step_layout(len(tokens), 1, True, params.prompt_logprobs, 0, 0, False).allocate(device)[1]
    backend.sample_rows(logits[: len(tokens)], settings, out, tokens)
    request.internals.prompt_scores.add(start + 1, out)
    return out
