"""Which step of the pipeline removes each token.

No rule is restated here. The CPU sampler takes the same row once for each step, with the settings up to that
step switched on, and reports its processed logprobs.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import Any

import torch
from torch import Tensor

from trt_sampler.common import checks
from trt_sampler.common.bitmask import bitmask_width
from trt_sampler.features import FEATURES, SETTINGS
from trt_sampler.features import Stage as Pipeline
from trt_sampler.params import SamplingParams
from trt_sampler.request import Request
from trt_sampler.sampler import TorchSampler
from trt_sampler.step.sizing import list_limits

MAX_TOP = 1024


def _steps(first: Pipeline, last: Pipeline) -> list[list[str]]:
    """The steps of these stages, in order. Each is a setting, and then those that qualify it."""
    names = [
        s.name for feature in FEATURES if first <= feature.stage <= last for s in feature.settings if not s.qualifies
    ]
    return [[name, *(other for other, setting in SETTINGS.items() if name in setting.qualifies)] for name in names]


_BEFORE_BITMASK = _steps(Pipeline.BIAS, Pipeline.BAN)
_AFTER_BITMASK = _steps(Pipeline.FORCE, Pipeline.DRAW)


@dataclass(frozen=True)
class Stage:
    """The distribution after one step: how many tokens it has, and the logprobs of those being explained."""

    name: str
    num_kept: int
    logprobs: dict[int, float]


@dataclass(frozen=True)
class Explanation:
    """token_ids: the model's best tokens, best first, and then any others among the best at the end.
    stages:    "model", then each step that the settings switch on.
    drawn:     the token that the sampler draws with `seed`, or None with the reason in `error`.
    """

    token_ids: list[int]
    stages: list[Stage]
    drawn: int | None
    seed: int | None
    error: str | None

    def removed_by(self, token_id: int) -> str | None:
        """The name of the stage from which on the token is gone, or None if it can be drawn."""
        gone = list(takewhile(lambda stage: stage.logprobs[token_id] == -math.inf, reversed(self.stages)))
        return gone[-1].name if gone else None


def explain(
    logits: Tensor,
    prompt_ids: Sequence[int],
    params: SamplingParams,
    *,
    output_ids: Sequence[int] = (),
    bitmasks: Mapping[str, Tensor] | None = None,
    top: int = 10,
) -> Explanation:
    """Explains the next draw from `logits`, [vocab_size] on any device. With `n` samples, the first one's.

    bitmasks: int32 rows of ceil(vocab_size / 32) words, each under the name that its stage shall have.
    """
    if checks.instance("params", params, SamplingParams).use_beam_search:
        raise ValueError("beam search draws nothing, so there is no draw to explain")
    so_far = Request(prompt_ids, replace(params, n=1, best_of=None), output_ids=output_ids)
    if reason := so_far.outputs[0].finish_reason:
        raise ValueError(f"the output has already ended with {reason.name}, so there is no draw to explain")
    top = checks.integer("top", top, 1, MAX_TOP)
    if not isinstance(logits, Tensor) or logits.dim() != 1:
        raise checks.wrong_type("logits", logits, "a tensor of shape [vocab_size]")
    names, settings, masks = zip(*_stages(params, bitmasks or {}, len(logits)), strict=True)
    limits: dict[str, Any] = {**list_limits([params]), "max_logprobs": top, "max_logprob_token_ids": 2 * top}
    sampler = TorchSampler(
        TorchSampler.Args(
            vocab_size=len(logits),
            max_num_sequences=len(names),
            max_seq_len=len(prompt_ids) + len(output_ids) + 1,
            device="cpu",
            **limits,
        )
    )
    seed = sampler.seed if params.seed is None else params.seed

    def draw(**scores: Any) -> list[Request]:
        common = {"seed": seed, "logprobs_mode": "processed", "return_kept_ids": True, **scores}
        requests = [Request(prompt_ids, SamplingParams(**s, **common), output_ids=output_ids) for s in settings]
        for request in requests:
            sampler.add_request(request)
        rows = logits.cpu().expand(len(requests), -1)
        sampler.update_requests(sampler.sample_async(requests, rows, bitmask=torch.stack(masks)))
        for request in requests:
            sampler.cancel(request)
        return requests

    ranking = draw(logprobs=top)
    first, last = ranking[0], ranking[-1]
    token_ids = list(dict.fromkeys(_best(first)[:top] + _best(last)))  # with the drawn token, up to 2 * top + 1
    parts = [draw(logprob_token_ids=token_ids[at : at + 2 * top]) for at in range(0, max(len(token_ids), 1), 2 * top)]
    stages = [_stage(name, requests, token_ids) for name, *requests in zip(names, *parts, strict=True)]
    drawn = None if last.error else last.outputs[0].token_ids[-1]
    return Explanation(token_ids, stages, drawn, None if params.greedy else seed, last.error)


def _stages(
    params: SamplingParams, bitmasks: Mapping[str, Tensor], vocab_size: int
) -> Iterator[tuple[str, dict[str, Any], Tensor]]:
    """Each stage's name, with all settings and bitmasks up to it."""
    settings: dict[str, Any] = {"temperature": 1.0}
    mask = torch.full((bitmask_width(vocab_size),), -1, dtype=torch.int32, device="cpu")
    yield "model", settings, mask
    for step in (*_BEFORE_BITMASK, *bitmasks, *_AFTER_BITMASK):
        if isinstance(step, str):
            given = checks.instance(f"bitmasks[{checks.shown(step)}]", bitmasks[step], Tensor).cpu()
            checks.tensor(f"bitmasks[{checks.shown(step)}]", given, (len(mask),), mask.device, contiguous=False)
            mask = mask & given
            yield step, settings, mask
        elif any(getattr(params, name) is not None for name in step if name == step[0] or SETTINGS[name].starts_step):
            settings = settings | {field: getattr(params, field) for field in step}
            yield step[0], settings, mask
    if params.greedy and not SamplingParams(**settings).greedy:
        yield "greedy", settings | {"temperature": 0.0}, mask


def _best(request: Request) -> list[int]:
    """The best tokens that its draw kept, and the one drawn."""
    logprobs = {} if request.error else _latest(request.outputs[0].top_logprobs)
    return [token for token, logprob in logprobs.items() if logprob > -math.inf]


def _stage(name: str, requests: list[Request], token_ids: list[int]) -> Stage:
    """Each request reports the same draw, and some of the tokens."""
    if requests[0].error:
        return Stage(name, 0, dict.fromkeys(token_ids, -math.inf))
    outputs = [request.outputs[0] for request in requests]
    logprobs = {token: logprob for output in outputs for token, logprob in _latest(output.named_logprobs).items()}
    return Stage(name, _latest(outputs[0].kept_sets).count, logprobs)


def _latest(values: list[Any] | None) -> Any:
    assert values is not None
    return values[-1]
