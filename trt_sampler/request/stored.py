"""A request as plain data: the format of its pickles. docs/engine.md promises that every version stays readable.

It names no class of this package, and no column of the device's outputs. Any change but a new key with a default
needs a new VERSION, a migration from the one before, and a new folder of golden/requests/.
"""

from dataclasses import fields
from typing import Any

import numpy as np

from trt_sampler.layout import BeamColumn, FinishReason
from trt_sampler.params import SamplingParams
from trt_sampler.request.beam_log import BeamLog, BeamStep, Generated, PathEnd
from trt_sampler.request.scores import PromptScores, TokenScores
from trt_sampler.request.sequence import Sequence
from trt_sampler.request.state import Drafts, RequestState

VERSION = 2

Plain = dict[str, Any]


def from_state(state: RequestState) -> Plain:
    params = state.params
    return {
        "version": VERSION,
        "prompt_ids": state.prompt_ids,
        # A caller's own subclass has to be stored as it is.
        "params": {f.name: getattr(params, f.name) for f in fields(params)}
        if type(params) is SamplingParams
        else params,
        "logits_processors": state.processors,
        "prompt_scores": {at: vars(scores) for at, scores in state.prompt_scores.by_position().items()},
        "samples": [from_sequence(sample, 0) for sample in state.samples],
        "beams": None if state.beams is None else _from_beams(state.beams, params),
        "drafts": {"ids": state.drafts.ids, "probs": state.drafts.probs, "parents": state.drafts.parents},
        "accepted": state.accepted,
        "was_added": state.was_added,
        "was_updated": state.was_updated,
        "ended_by": reason_name(state.ended_by),
    }


def to_state(plain: Plain) -> RequestState:
    if plain["version"] != VERSION:
        raise ValueError(
            f"the request was stored in version {plain['version']} of the format, "
            f"and this release reads up to {VERSION}: upgrade trt-sampler"
        )
    params = plain["params"]
    if isinstance(params, dict):  # not by the constructor, which refuses some settings that it once took
        params = SamplingParams.__new__(SamplingParams)
        params.__setstate__(plain["params"])
    state = RequestState(np.array(plain["prompt_ids"], np.int32), params, plain["logits_processors"])
    known = {at: TokenScores(**scores) for at, scores in plain["prompt_scores"].items()}
    state.prompt_scores = PromptScores(params.prompt_logprobs or 0, known)
    state.samples = [to_sequence(params, sample) for sample in plain["samples"]]
    state.live = [sample for sample in state.samples if sample.finish_reason is None]
    state.beams = None if plain["beams"] is None else _to_beams(plain["beams"], params)
    state.drafts, state.accepted, state.was_added = Drafts(**plain["drafts"]), plain["accepted"], plain["was_added"]
    state.ended_by, state.was_updated = _reason(plain["ended_by"]), plain.get("was_updated", False)
    return state


def from_sequence(source: Generated, start: int) -> Plain:
    params = source.params
    return {
        "index": source.index,
        "tokens": source.tokens_from(start),
        "finish_reason": reason_name(source.finish_reason),
        "scores": [vars(scores) for scores in source.scores_from(start)] if params.wants_scores else [],
        "kept_ids": source.kept_ids_from(start) if params.return_kept_ids else [],
        "beam": source.beam,
    }


def to_sequence(params: SamplingParams, plain: Plain) -> Sequence:
    sequence = Sequence(params, plain["index"], plain["tokens"], [TokenScores(**scores) for scores in plain["scores"]])
    sequence.finish_reason, sequence.beam = _reason(plain["finish_reason"]), plain["beam"]
    if plain["kept_ids"]:
        sequence.kept_rows = [np.array(ids, np.int32).tobytes() for ids in plain["kept_ids"]]
    return sequence


def reason_name(reason: FinishReason | None) -> str | None:
    return None if reason is None else reason.name


def _reason(name: str | None) -> FinishReason | None:
    return None if name is None else FinishReason[name]


def _from_beams(log: BeamLog, params: SamplingParams) -> Plain:
    ends = log.hypotheses()
    continued = [{parent for parent in step.parents.tolist() if parent >= 0} for step in log.steps]
    for end in ends:
        continued[end.step].add(end.parent)
    return {
        "hypotheses": [{**vars(end), "reason": reason_name(end.reason)} for end in ends],
        "steps": [
            {
                "tokens": step.tokens.tolist(),
                "parents": step.parents.tolist(),
                "cumulatives": step.floats(BeamColumn.CUMULATIVE).tolist(),
                "logprobs": step.floats(BeamColumn.LOGPROB).tolist(),
                "scores": {parent: vars(step.scores_of(parent, params)) for parent in parents if params.wants_scores},
                "is_last": step.is_last,
            }
            for step, parents in zip(log.steps, continued, strict=True)
        ],
    }


def _to_beams(plain: Plain, params: SamplingParams) -> BeamLog:
    steps = []
    for step in plain["steps"]:
        columns = np.zeros((len(step["tokens"]), len(BeamColumn)), np.float32)
        columns[:, BeamColumn.CUMULATIVE], columns[:, BeamColumn.LOGPROB] = step["cumulatives"], step["logprobs"]
        tokens, parents = np.array([step["tokens"], step["parents"]], np.int32)
        scores = {parent: TokenScores(**each) for parent, each in step["scores"].items()}
        steps.append(BeamStep(tokens, parents, columns.view(np.int32), scores, step["is_last"]))
    return BeamLog(params, steps, [PathEnd(**{**end, "reason": _reason(end["reason"])}) for end in plain["hypotheses"]])
