"""`Request(output_ids=...)`: goes on from tokens that were generated elsewhere."""

from typing import Any

import numpy as np

from trt_sampler.backends.reference.slot import ends_in_loop, open_thought
from trt_sampler.common import checks
from trt_sampler.features.fields import as_ids
from trt_sampler.features.thinking import exit_ids
from trt_sampler.layout import FinishReason
from trt_sampler.request.state import RequestState
from trt_sampler.request.token_array import token_array


def rebuild(state: RequestState, output_ids: Any) -> None:
    """Gives each sample its tokens, and ends those whose last token completes a stop or a loop."""
    params, outputs = state.params, [output_ids]
    if params.num_slots > 1 or params.use_beam_search:
        if not (outputs := checks.items("output_ids", output_ids)):
            return
        if params.picks_best or params.use_beam_search:
            raise ValueError("output_ids has no logprobs to rank beams or best_of by: add the preempted request again")
        if len(outputs) != params.n or np.isscalar(outputs[0]):
            raise checks.wrong_type("output_ids", outputs, f"n={params.n} lists of ids, each that of one sample")
    for sample, ids in zip(state.all_samples(), outputs, strict=True):
        sample.resume_from(token_array("output_ids", ids))
        sample.finish_reason = _finish_reason(state, sample.tokens) if sample.tokens else None
    state.drop_finished()


def _finish_reason(state: RequestState, tokens: list[int]) -> FinishReason | None:
    params = state.params
    if tokens[-1] in params.end_ids:
        return FinishReason.END_ID
    if any(tuple(tokens[-len(word) :]) == word for word in map(as_ids, params.stop_token_ids or ())):
        return FinishReason.STOP_WORDS
    if (rule := params.repetition_detection) and (params.min_tokens or 0) <= len(tokens) != params.max_tokens:
        loops = ends_in_loop(tokens, rule["min_pattern_size"], rule["max_pattern_size"], rule["min_count"])
        return FinishReason.REPETITION if loops and not _is_thinking(state, tokens) else None
    return None


def _is_thinking(state: RequestState, tokens: list[int]) -> bool:
    params = state.params
    if not (params.thinking_start_ids and params.thinking_end_ids):
        return False
    start, end, exits = list(params.thinking_start_ids), list(params.thinking_end_ids), list(exit_ids(params))
    return open_thought([*state.prompt_ids, *tokens], start, end, exits) is not None
