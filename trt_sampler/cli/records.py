"""A finished generation as a JSON object."""

import json
import math
from typing import Any

from trt_sampler.executor import Generation
from trt_sampler.text import Completion


def drawn_with(generation: Generation) -> int | None:
    """The seed that repeats the answer, unless nothing was drawn."""
    params = generation.request.params
    return None if params.greedy or params.use_beam_search else generation.request.seed


def record(generation: Generation) -> dict[str, Any]:
    """Leaves out what was not asked for."""
    request, error = generation.request, generation.error
    outputs = list(map(_output, generation.completions))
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


def _output(completion: Completion) -> dict[str, Any]:
    reason, fields = completion.finish_reason, dict(vars(completion))
    if completion.kept_sets is not None:
        fields["kept_sets"] = [vars(each) for each in completion.kept_sets]
    return _present(fields | {"finish_reason": reason and reason.name.lower()})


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
