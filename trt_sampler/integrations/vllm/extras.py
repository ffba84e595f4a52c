"""Gives each request that vLLM admits its extra settings, and takes over what vLLM would do for them."""

import logging
from typing import Any

from vllm import SamplingParams as VllmParams

from trt_sampler.engine import Extras
from trt_sampler.integrations.vllm_front_end import ExtraReader, counts_penalties
from trt_sampler.params import SamplingParams

_NEUTRAL = {"repetition_penalty": 1.0, "frequency_penalty": 0.0, "presence_penalty": 0.0}
MEMBERS = (
    *("req_states.prompt_len.np", "thinking_budget_state.add_request"),
    *(f"penalties_state.{name}.np" for name in _NEUTRAL),
)


class Admission:
    """sampler: vLLM's, which has already taken the request into its own state."""

    def __init__(self, sampler: Any, extras: Extras, config: Any, logger: logging.Logger) -> None:
        self._sampler, self._extras, self._logger = sampler, extras, logger
        self._reader, self._without_budget = ExtraReader(config), VllmParams()

    def admit(self, slot: int, request: Any) -> None:
        """It raises for no request, since an error in a worker ends the engine."""
        sampler = self._sampler
        prompt_length = int(sampler.req_states.prompt_len.np[slot])
        try:
            params = self._reader.read(request)
            if params is None:
                self._extras.clear(slot)
                return
            self._extras.set(slot, params, prompt_length=prompt_length)
        except ValueError as error:
            self._end(slot, request, prompt_length, error)
            return
        # vLLM's code still edits the rows that a custom logits processor takes, and must not do these twice.
        if params.thinking_token_budget is not None:
            sampler.thinking_budget_state.add_request(slot, self._without_budget)
        if counts_penalties(vars(params)):
            for name, value in _NEUTRAL.items():
                getattr(sampler.penalties_state, name).np[slot] = value

    def _end(self, slot: int, request: Any, prompt_length: int, error: ValueError) -> None:
        """For a request that no front end has checked. A worker cannot fail it, but can make it stop."""
        stops = [request.eos_token_id, *(request.stop_token_ids or ())]
        stops = [token for token in stops if token is not None and 0 <= token < self._extras.limits.vocab_size]
        self._extras.set(slot, SamplingParams(forced_token_ids=stops[:1]), prompt_length=prompt_length)
        self._logger.error(
            "trt_sampler %s: %s. vLLM's front end refuses such a request if it has loaded the plug-in trt_sampler.",
            "ends a request at its first token" if stops else "runs a request without its extra settings",
            error,
        )
