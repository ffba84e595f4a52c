"""What a request wants to know about each draw: logprobs, entropy and the kept set."""

from collections.abc import Iterable
from functools import partial
from typing import Any

from trt_sampler.args import Args
from trt_sampler.common import checks
from trt_sampler.features.feature import INT, LIST, Feature, Need, Setting, Stage
from trt_sampler.features.fields import Params
from trt_sampler.features.record import Record
from trt_sampler.layout import Score

MODES = {"raw": 0, "tempered": int(Score.TEMPERED), "processed": int(Score.PROCESSED)}
NEEDS_KEPT_SET = int(Score.PROCESSED | Score.KEPT_IDS)


class Scores(Feature):
    stage = Stage.RESULTS
    settings = (
        Setting("logprobs", checks.integer, "int", "report each token's logprob, and the best N"),
        Setting(
            "logprobs_mode",
            partial(checks.choice, options=tuple(MODES)),
            tuple(MODES),
            "report logprobs of the model (raw, the default), after the temperature, or after all settings",
            with_beams=("tempered",),
        ),
        Setting("logprob_token_ids", checks.integers, "json", "report the logprobs of these ids"),
        Setting("prompt_logprobs", checks.integer, "int", "report each prompt token's logprob, and the best N"),
        Setting("return_entropy", checks.boolean, "switch", "report each draw's entropy", with_beams=()),
        Setting("return_kept_ids", checks.boolean, None, with_beams=()),
    )
    parameters = (("named_ids", LIST), ("num_named", INT), ("num_top", INT), ("score_flags", INT))
    from_tensors = True

    def needs(self, params: Params) -> Iterable[Need]:
        needs = []
        if params.logprobs or params.prompt_logprobs:
            count, name = max((params.logprobs or 0, "logprobs"), (params.prompt_logprobs or 0, "prompt_logprobs"))
            needs.append(("max_logprobs", name, count))
        if params.logprob_token_ids:
            needs.append(("max_logprob_token_ids", "logprob_token_ids", len(params.logprob_token_ids)))
        return needs

    def room(self, args: Args) -> int:
        return args.max_logprob_token_ids

    def encode(self, params: Params, record: Record) -> bool:
        if not params.wants_scores:
            return False
        header, named = record.header, params.logprob_token_ids or ()
        header.named_ids, header.num_named = record.append_ids("logprob_token_ids", named), len(named)
        header.num_top = params.logprobs or 0
        header.score_flags = (
            MODES[params.logprobs_mode]
            | Score.LOGPROBS * params.wants_logprobs
            | Score.RAW_LOGPROB * params.picks_best
            | Score.ENTROPY * params.return_entropy
            | Score.KEPT_IDS * params.return_kept_ids
        )
        return True

    def settle(self, header: Any, vocab_size: int) -> int:
        return header.score_flags != 0
