"""The extra settings of a vLLM request, and their check in vLLM's front end, which alone can refuse a request.

Once the package is installed, every vLLM process calls `register`, whichever worker its user chose. So this lies
outside the package `vllm`, which imports the worker and insists on a supported version.
"""

import functools
from collections.abc import Mapping
from typing import Any

from trt_sampler.common import checks
from trt_sampler.common.constants import MAX_SORTED
from trt_sampler.engine.extras import ExtraLimits
from trt_sampler.features import Flag
from trt_sampler.integrations.params.vllm import extra_settings
from trt_sampler.integrations.plug_in import VLLM
from trt_sampler.params import SamplingParams

_PENALTIES = ("repetition_penalty", "frequency_penalty", "presence_penalty")
_TAGS = ("thinking_start_ids", "thinking_end_ids", "thinking_forced_ids")


def register() -> None:
    """The `vllm.general_plugins` entry point. It changes nothing for an engine that has one of vLLM's own workers."""
    version = VLLM.installed_version()
    if version is None or not VLLM.supports(version):
        return  # this sampler's worker says so, if it is asked for
    from vllm.exceptions import VLLMValidationError
    from vllm.v1.engine.input_processor import InputProcessor

    process_inputs = InputProcessor.process_inputs
    if hasattr(process_inputs, "checks_extras"):
        return

    @functools.wraps(process_inputs)
    def checked(self: Any, *args: Any, **kwargs: Any) -> Any:
        request = process_inputs(self, *args, **kwargs)
        params, config = request.sampling_params, self.vllm_config
        # Any other worker may have called `install`.
        if params is not None and params.extra_args and not str(config.parallel_config.worker_cls).startswith("vllm."):
            try:
                ExtraReader(config).check(params, request.prompt_token_ids or ())
            except ValueError as error:
                raise VLLMValidationError(str(error), parameter="extra_args") from None
        return request

    checked.checks_extras = True  # type: ignore[attr-defined]
    InputProcessor.process_inputs = checked


def counts_penalties(fields: Mapping[str, Any]) -> bool:
    """Whether these fields of `SamplingParams` need the penalties counted from the tokens, not vLLM's tables."""
    return fields.get("penalty_last_n") is not None or fields.get("prompt_ignore_length") is not None


class ExtraReader:
    """config: a `VllmConfig`. The front end and the worker both ask this class, and so agree."""

    def __init__(self, config: Any) -> None:
        model = config.model_config
        self._limits = ExtraLimits(vocab_size=model.get_vocab_size(), max_seq_len=model.max_model_len)
        self._scores_follow_settings = model.logprobs_mode.startswith("processed")
        self._tags = _tags_of(config.reasoning_config)

    def read(self, request: Any) -> SamplingParams | None:
        """From vLLM's `SamplingParams`. None if there are none, or only a thinking budget that is left to vLLM."""
        fields, budget = extra_settings(request.extra_args), request.thinking_token_budget
        vllm_scores = self._scores_follow_settings and not 0 <= (request.logprobs or 0) <= MAX_SORTED
        if fields:
            names = " and ".join(fields)
            if request.trace_decode_token_ids:
                raise ValueError(f"{names} cannot go with trace_decode_token_ids")
            if vllm_scores:
                raise ValueError(f"{names} cannot go with more than {MAX_SORTED} processed logprobs")
            if fields.get("forced_token_ids") and request.structured_outputs is not None:
                raise ValueError("forced_token_ids cannot go with structured_outputs, whose grammar it could break")
        if counts_penalties(fields):
            fields |= {name: getattr(request, name) for name in _PENALTIES}
        if budget is not None and not vllm_scores:
            tags = {name: fields[name] for name in _TAGS if name in fields} or self._tags
            if tags:
                fields |= {"thinking_token_budget": min(budget, checks.INT32_MAX), **tags}
        return SamplingParams(**fields) if fields else None

    def check(self, request: Any, prompt: Any) -> None:
        """Raises ValueError for a request that the worker could not serve."""
        params = self.read(request)
        if params is not None and self._limits.encode(params, 0).header.flags & Flag.ADJUSTING:
            # Some models read more ids than they have logits for.
            checks.in_vocabulary("the prompt", max(prompt, default=0), self._limits.vocab_size)


def _tags_of(reasoning: Any) -> dict[str, tuple[int, ...]]:
    """Empty where vLLM has none, or has some that break the rule of `thinking_token_budget`."""
    if reasoning is None or not reasoning.enabled:
        return {}
    ids = (
        reasoning.reasoning_start_token_ids,
        reasoning.natural_reasoning_end_token_ids,
        reasoning.reasoning_end_token_ids,
    )
    tags: dict[str, Any] = dict(zip(_TAGS, map(tuple, ids), strict=True))
    try:
        SamplingParams(thinking_token_budget=0, **tags)
    except ValueError:
        return {}
    return tags
