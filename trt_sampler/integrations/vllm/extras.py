"""Settings that vLLM has no tensors for: `extra_args`, a thinking budget, and the server's watermark key."""

import os
from collections.abc import Mapping
from typing import Any

from vllm import SamplingParams as VllmParams
from vllm.reasoning import ReasoningParserManager
from vllm.tokenizers import cached_tokenizer_from_config

from trt_sampler.common import checks
from trt_sampler.common.constants import MAX_SORTED
from trt_sampler.engine.extras import ExtraLimits, Extras
from trt_sampler.features import Flag
from trt_sampler.integrations import watermark_key
from trt_sampler.integrations.params.extra_args import extra_settings
from trt_sampler.integrations.plug_in import VLLM
from trt_sampler.integrations.vllm import known
from trt_sampler.params import SamplingParams

_NEUTRAL = {"repetition_penalty": 1.0, "frequency_penalty": 0.0, "presence_penalty": 0.0}
_TAGS = ("thinking_start_ids", "thinking_end_ids", "thinking_forced_ids")
MEMBERS = (
    *("req_states.prompt_len.np", "req_states.index_to_req_id", "thinking_budget_state.add_request"),
    *(f"penalties_state.{name}.np" for name in _NEUTRAL),
)


def server_key() -> int | None:
    """It comes from the environment, since vLLM logs its options."""
    return watermark_key.from_environment() if os.environ.get(watermark_key.VARIABLE) else None


class ExtraReader:
    """The front end and the worker both ask this class, and so agree.

    config: a `VllmConfig`.
    key:    the server's watermark key, if it has one.
    tags:   the engine's thinking tags. They are empty if it has none, or has some that only its own code can serve.
    """

    def __init__(self, config: Any, key: int | None) -> None:
        model = config.model_config
        self.key, self.tags = key, _tags_of(config.reasoning_config)
        self._exits = _exits_of(config) if self.tags else ()
        self.unknown_fields = VLLM.unknown_fields(known.NAMES, VllmParams)
        self._limits = ExtraLimits(vocab_size=model.get_vocab_size(), max_seq_len=model.max_model_len)
        self._scores_follow_settings = model.logprobs_mode.startswith("processed")

    def refuse_unknown_fields(self, request: Any) -> None:
        VLLM.refuse_fields(self.unknown_fields, request)

    def read(self, request: Any) -> SamplingParams | None:
        """From vLLM's `SamplingParams`. None if there are none, or only a thinking budget that is left to vLLM."""
        fields, budget = extra_settings(request.extra_args), request.thinking_token_budget
        vllm_processes = self._scores_follow_settings and not 0 <= (request.logprobs or 0) <= MAX_SORTED
        if fields:
            names = " and ".join(fields)
            if request.trace_decode_token_ids:
                raise ValueError(f"{names} cannot go with trace_decode_token_ids")
            if vllm_processes:
                raise ValueError(f"{names} cannot go with more than {MAX_SORTED} processed logprobs")
            if fields.get("forced_token_ids") and request.structured_outputs is not None:
                raise ValueError("forced_token_ids cannot go with structured_outputs, whose grammar it could break")
        if _counts_penalties(fields):
            fields |= {name: getattr(request, name) for name in _NEUTRAL}
        if budget is not None and not vllm_processes:
            tags = {name: fields[name] for name in _TAGS if name in fields} or self.tags
            if tags:
                fields |= {"thinking_token_budget": min(budget, checks.INT32_MAX), **tags}
                end = () if request.eos_token_id is None else (request.eos_token_id,)  # it ends an earlier turn
                fields["thinking_exit_ids"] = (*fields.get("thinking_exit_ids", self._exits), *end) or None
        fields |= self._watermark(request, fields)
        return SamplingParams(**fields) if fields else None

    def check(self, request: Any, prompt: Any) -> None:
        """Raises ValueError for extra settings that the worker could not serve."""
        params = self.read(request)
        if params is not None and self._limits.encode(params, 0).header.flags & Flag.ADJUSTING:
            # Some models read more ids than they have logits for.
            checks.in_vocabulary("the prompt", max(prompt, default=0), self._limits.vocab_size)

    def _watermark(self, request: Any, fields: Mapping[str, Any]) -> dict[str, Any]:
        """Only a request that draws can carry a mark. A temperature among the extra settings says that it does."""
        if self.key is not None and (own := [name for name in fields if name.startswith("watermark_")]):
            raise ValueError(f"{own[0]} cannot be set, since this server marks all text with a key of its own")
        key = fields.get("watermark_key", self.key)
        draws = request.temperature != 0 and request.top_k != 1 and not request.trace_decode_token_ids
        return {"watermark_key": key, "temperature": 1.0} if draws and key is not None else {}


class ExtrasWriter:
    """Gives each request that vLLM admits its extra settings, and takes over what vLLM would do for them.

    sampler: vLLM's, which has already taken the request into its own state.
    """

    def __init__(self, sampler: Any, extras: Extras, reader: ExtraReader) -> None:
        self._sampler, self._extras, self._reader = sampler, extras, reader
        self._reads_all = reader.key is not None or bool(reader.unknown_fields)
        self._without_budget = VllmParams()
        self._refused: dict[str, str] = {}

    def admit(self, slot: int, request: Any) -> None:
        """It raises for no request, since an error in a worker ends the engine."""
        if request.extra_args or request.thinking_token_budget is not None or self._reads_all:
            try:
                self._reader.refuse_unknown_fields(request)
                if (params := self._reader.read(request)) is not None:
                    self._write(slot, params)
                    return
            except ValueError as error:
                if request_id := self._sampler.req_states.index_to_req_id.get(slot):  # vLLM's profile has none
                    self._refused[request_id] = str(error)
        if slot in self._extras.slots:  # vLLM tells nobody when a request leaves its slot
            self._extras.clear(slot)

    def take_refused(self) -> dict[str, str] | None:
        """By request id, why it cannot serve those admitted since the last call. No front end had checked them."""
        if not self._refused:
            return None
        refused, self._refused = self._refused, {}
        return refused

    def _write(self, slot: int, params: SamplingParams) -> None:
        sampler = self._sampler
        self._extras.set(slot, params, prompt_length=int(sampler.req_states.prompt_len.np[slot]))
        # vLLM's code still edits the rows that a custom logits processor takes, and must not do these twice.
        if params.thinking_token_budget is not None:
            sampler.thinking_budget_state.add_request(slot, self._without_budget)
        if _counts_penalties(vars(params)):
            for name, value in _NEUTRAL.items():
                getattr(sampler.penalties_state, name).np[slot] = value


def _counts_penalties(fields: Mapping[str, Any]) -> bool:
    """Whether these fields of `SamplingParams` need the penalties counted from the tokens, not vLLM's tables."""
    return fields.get("penalty_last_n") is not None or fields.get("prompt_ignore_length") is not None


def _tags_of(reasoning: Any) -> dict[str, tuple[int, ...]]:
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


def _exits_of(config: Any) -> tuple[int, ...]:
    """The tokens with which the reasoning parser ends a thought without its end tag, such as a tool call's first."""
    if not (name := config.reasoning_config.reasoning_parser):
        return ()
    if plug_in := config.structured_outputs_config.reasoning_parser_plugin:  # no worker has loaded it
        ReasoningParserManager.import_reasoning_parser(plug_in)
    parser = ReasoningParserManager.get_reasoning_parser(name)(cached_tokenizer_from_config(config.model_config))
    return tuple(sorted(parser.implicit_reasoning_end_token_ids))
