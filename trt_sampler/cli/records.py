"""A finished generation as a JSON object."""

import json
import math
from typing import Any

from trt_sampler.executor import Generation
from trt_sampler.integrations.xgrammar import GrammarConstraint
from trt_sampler.layout import FinishReason

_CUT_BY: dict[FinishReason | None, str] = {
    FinishReason.LENGTH: "max_tokens",
    FinishReason.REPETITION: "repetition detection",
}


def failure(generation: Generation) -> str | None:
    """Why the answer is not what was asked for. JSON that was cut short or broken counts."""
    grammar = next((each for each in generation.constraints if isinstance(each, GrammarConstraint)), None)
    if generation.error is not None or grammar is None:
        return generation.error
    params = generation.request.params
    forces = params.forced_token_ids or params.thinking_token_budget is not None
    for completion in generation.completions:
        reason, ids = completion.finish_reason, completion.token_ids
        if (reason is FinishReason.END_ID and not forces) or grammar.accepts(completion.text):
            continue
        if forces and (reason is FinishReason.END_ID or not grammar.follow(ids)):
            return "the text does not follow the schema, which gives way to a forced token"
        return f"the JSON is incomplete: {_CUT_BY.get(reason, 'a stop')} ended it after {len(ids)} tokens"
    return None


def drawn_with(generation: Generation) -> int | None:
    """The seed that repeats the answer, unless nothing was drawn."""
    params = generation.request.params
    return None if params.greedy or params.use_beam_search else generation.request.seed


def record(generation: Generation) -> dict[str, Any]:
    """Leaves out what was not asked for."""
    request, error = generation.request, failure(generation)
    outputs = [
        _present({**vars(c), "finish_reason": c.finish_reason and c.finish_reason.name.lower()})
        for c in generation.completions
    ]
    if error is not None and not any(output["token_ids"] for output in outputs):
        return {"error": error}
    return _present(
        {
            "outputs": outputs,
            "seed": drawn_with(generation),
            "prompt_token_ids": None if request.params.prompt_logprobs is None else request.prompt_ids,
            "prompt_logprobs": request.prompt_logprobs,
            "prompt_top_logprobs": request.prompt_top_logprobs,
            "error": error,
        }
    )


def dumps(value: dict[str, Any]) -> str:
    """One line of ASCII. JSON has no NaN or infinity, so they become null."""
    return json.dumps(_finite(value))


def _finite(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_finite, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _present(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}
