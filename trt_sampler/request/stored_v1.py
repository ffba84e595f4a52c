"""Reads version 1 of a stored request, which was its objects as they lay in memory, into the plain data of version 2.

The columns and attribute names here are those of that version, and do not follow the rest of the package.
"""

import sys
from types import ModuleType
from typing import Any

import numpy as np

from trt_sampler.request.stored import Plain, reason_name

_LOGPROB, _RANK, _RAW_LOGPROB, _ENTROPY, _KEPT_COUNT, _NAMED_AT, _TOP = range(7)  # of a row of scores
_BEAM_CUMULATIVE, _BEAM_LOGPROB = range(2)
_ERROR_ROW = 2  # of a status
_OWN_ATTRIBUTES = (
    *("_prompt_ids", "_prompt", "_params", "_processors", "_prompt_scores", "_samples", "_unmade", "_live", "_beams"),
    *("_drafts", "_draft_probs", "_draft_parents", "_accepted", "_owner", "_ever_added", "_ended_by", "_unusual"),
    "_score_needs",
)


class Attributes:
    """Stands in for each internal class that such a pickle names."""


def register_modules(sequence_output: type) -> None:
    """Lets `pickle` find the two modules of that version that are gone. It imports `Request` before it needs them."""
    for name, classes in (
        ("outputs", {"SequenceOutput": sequence_output, "PromptScores": Attributes, "TokenScores": Attributes}),
        ("beam_log", dict.fromkeys(("BeamLog", "BeamStep", "_Tip"), Attributes)),
    ):
        module = sys.modules[f"trt_sampler.{name}"] = ModuleType(f"trt_sampler.{name}")
        vars(module).update(classes)


def request(old: Plain) -> Plain:
    params = old["_params"]
    return {
        "version": 2,
        "prompt_ids": old["_prompt_ids"],
        "params": params,
        "logits_processors": old["_processors"],
        "prompt_scores": _prompt_scores(old["_prompt_scores"].__dict__),
        "samples": [output.__getstate__() for output in old["_samples"]],  # each has been through `sequence`
        "beams": None if old["_beams"] is None else _beams(old["_beams"].__dict__, params),
        "drafts": {"ids": old["_drafts"], "probs": old["_draft_probs"], "parents": old["_draft_parents"]},
        "accepted": old["_accepted"],
        "was_added": old["_ever_added"],
        "ended_by": reason_name(old["_ended_by"]),
        "attributes": {name: value for name, value in old.items() if name not in _OWN_ATTRIBUTES},
    }


def sequence(old: Plain) -> Plain:
    params = old["_params"]
    return {
        "params": params,
        "index": old["index"],
        "tokens": old["_tokens"],
        "finish_reason": reason_name(old["finish_reason"]),
        "scores": [
            _scores(row, params.logprobs, params.logprob_token_ids) for row in old["_rows"] if params.wants_scores
        ],
        "kept_ids": [np.frombuffer(row, np.int32).tolist() for row in old["_kept"] if params.return_kept_ids],
        "beam": old["_beam"],
    }


def _scores(row: bytes, num_top: int | None, named_ids: Any = None) -> Plain:
    if not row:
        return {}
    ints, floats = np.frombuffer(row, np.int32).tolist(), np.frombuffer(row, np.float32).tolist()
    return {
        "logprob": floats[_LOGPROB],
        "raw_logprob": floats[_RAW_LOGPROB],
        "rank": ints[_RANK],
        "entropy": floats[_ENTROPY],
        "kept_count": ints[_KEPT_COUNT],
        "top": {ints[at]: floats[at + 1] for at in range(_TOP, _TOP + 2 * (num_top or 0), 2) if ints[at] >= 0},
        "named": dict(zip(named_ids or (), floats[ints[_NAMED_AT] :], strict=False)),
    }


def _prompt_scores(old: Plain) -> dict[int, Plain]:
    rows = dict(old["_rows"])
    for first, out in old["_pending"]:
        for at, (row, error) in enumerate(
            zip(out.scores.cpu().numpy(), out.status[_ERROR_ROW].tolist(), strict=True), first
        ):
            rows[at] = b"" if error else row.tobytes()
    return {at: _scores(row, old["_num_top"]) for at, row in rows.items()}


def _beams(old: Plain, params: Any) -> Plain:
    return {
        "hypotheses": [{**vars(end), "reason": reason_name(end.reason)} for end in old["_hypotheses"]],
        "steps": [
            {
                "tokens": step.tokens.tolist(),
                "parents": step.parents.tolist(),
                "cumulatives": step.beams.view(np.float32)[:, _BEAM_CUMULATIVE].tolist(),
                "logprobs": step.beams.view(np.float32)[:, _BEAM_LOGPROB].tolist(),
                "scores": {
                    parent: _scores(row.tobytes(), params.logprobs, params.logprob_token_ids)
                    for parent, row in enumerate(step.scores if params.wants_scores else ())
                },
                "is_last": old["_done"] and number == len(old["steps"]),
            }
            for number, step in enumerate(old["steps"], 1)
        ],
    }
