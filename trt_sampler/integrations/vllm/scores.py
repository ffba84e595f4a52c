"""The logprobs of given tokens, such as a prompt's. They have the very bits that a step reports for the same logits."""

import functools
from collections.abc import Callable
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor
from vllm.v1.worker.gpu.sample import prompt_logprob

from trt_sampler.common.constants import MAX_SORTED
from trt_sampler.engine import EngineSampler
from trt_sampler.integrations.plug_in import VLLM

Scores = tuple[Tensor, Tensor, Tensor]  # ids, logprobs and ranks, as in `EngineOutputs`

_CHUNK_ROWS = 1024  # of a prompt's logits, as in vLLM, whose memory profile allows for so many
_SORT_ROWS = 64  # a sort takes over 20 bytes a logit
_PROMPT_PARAMETERS = ("prompt_token_ids", "prompt_hidden_states", "logits_fn", "num_prompt_logprobs", "logprobs_mode")


def score_prompts(worker: Any, engine: EngineSampler) -> None:
    """worker: vLLM's `PromptLogprobsWorker`. It keeps its books, and calls our functions in place of two of its own."""
    VLLM.require_signatures(prompt_logprob, {"compute_prompt_logprobs_with_chunking": _PROMPT_PARAMETERS})
    _substitute(worker, "compute_prompt_logprobs", "compute_prompt_logprobs_with_chunking", of_prompt, engine)
    _substitute(worker, "compute_prompt_token_id_logprobs", "compute_token_logprobs", of_ids, engine)


def of_prompt(
    engine: EngineSampler, tokens: Tensor, hidden: Tensor, head: Callable[[Tensor], Tensor], count: int, _: str
) -> Scores:
    """`count` is how many of the best tokens to report, or -1 for all."""
    count = engine.vocab_size if count == -1 else min(count, engine.vocab_size)
    if len(tokens) <= _CHUNK_ROWS:
        return of_tokens(engine, head(hidden), tokens, count)
    whole: Any = None
    for start in range(0, len(tokens), _CHUNK_ROWS):
        rows = slice(start, start + _CHUNK_ROWS)
        chunk = of_tokens(engine, head(hidden[rows]), tokens[rows], count)
        whole = whole or tuple(part.new_empty(len(tokens), *part.shape[1:]) for part in chunk)
        torch._foreach_copy_([each[rows] for each in whole], chunk)
    return whole


def of_tokens(engine: EngineSampler, logits: Tensor, tokens: Tensor, count: int) -> Scores:
    """Each row's token, and its `count` best. Past those that the kernel sorts, torch goes on in the same order."""
    out: Any = engine.score(logits, tokens, logprobs=min(count, MAX_SORTED))
    if count <= MAX_SORTED:
        return out.logprob_ids, out.logprobs, out.ranks
    ids, values = (part.new_empty(len(logits), 1 + count) for part in (out.logprob_ids.int(), out.logprobs))
    ids[:, : 1 + MAX_SORTED], values[:, : 1 + MAX_SORTED] = out.logprob_ids, out.logprobs
    for start in range(0, len(logits), _SORT_ROWS):
        rows = slice(start, start + _SORT_ROWS)
        ordered, order = logits[rows, : engine.vocab_size].sort(descending=True, stable=True)
        ids[rows, 1 + MAX_SORTED :] = order[:, MAX_SORTED:count]
        values[rows, 1 + MAX_SORTED :] = ordered[:, MAX_SORTED:count].float() - ordered[:, :1] + out.logprobs[rows, 1:2]
    return ids, values, out.ranks


def of_ids(engine: EngineSampler, logits: Tensor, ids: Tensor) -> Tensor:
    """For several ids a row. Each lies as far below the best token's logprob as its logit does below the best."""
    best: Any = engine.score(logits, ids.new_zeros(len(ids)), logprobs=1)
    return logits.gather(1, ids).float() - logits.gather(1, best.logprob_ids[:, 1:]) + best.logprobs[:, 1:]


def _substitute(owner: Any, method: str, name: str, ours: Callable[..., Any], engine: EngineSampler) -> None:
    """Gives this object a copy of its method that finds `ours` under `name`. Other engines keep vLLM's."""
    VLLM.require_members(type(owner), [f"{method}.__code__"])
    stock = getattr(type(owner), method)
    if name not in stock.__code__.co_names:
        raise VLLM.refusal(f"its {stock.__qualname__} does not call {name}")
    names = stock.__globals__ | {name: functools.partial(ours, engine)}
    setattr(owner, method, MethodType(FunctionType(stock.__code__, names, argdefs=stock.__defaults__), owner))
