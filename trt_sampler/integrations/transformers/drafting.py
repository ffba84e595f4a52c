"""`prompt_lookup_num_tokens` and `assistant_model`: where the drafts come from.

They are verified strictly, so the tokens are those of the same call without drafts.
"""

from typing import Any

import transformers as hf
from torch import Tensor

from trt_sampler.args import largest
from trt_sampler.common import checks
from trt_sampler.common.transfer import upload
from trt_sampler.executor import CachedModel
from trt_sampler.speculative import SpecWorkerBase
from trt_sampler.speculative.drafters import PromptLookup

_DEFAULT_NGRAM = 2  # as in transformers
_REFUSED = ("output_attentions", "output_hidden_states", "assistant_ensemble_weight", "speculation_type")


class LookupDrafter:
    name = "prompt_lookup_num_tokens"

    def __init__(self, config: Any) -> None:
        self.max_drafts = _count(self.name, config.prompt_lookup_num_tokens)
        self._lookup = PromptLookup(_count("max_matching_ngram_size", config.max_matching_ngram_size or _DEFAULT_NGRAM))

    def draft(self, worker: SpecWorkerBase, slots: Tensor, text: list[int], budget: int) -> list[int]:
        """At most `budget` drafts that may follow the text so far."""
        return self._lookup.continuation(text, budget)


class AssistantDrafter:
    """Draws on the target's own noise, under the call's settings, until it is unsure of a draft."""

    name = "assistant_model"

    def __init__(self, model: Any, assistant: Any, config: Any) -> None:
        def setting(name: str) -> Any:
            own = getattr(assistant.generation_config, name)
            return getattr(config, name) if own is None else own

        self._model = CachedModel(checks.instance(self.name, assistant, hf.PreTrainedModel))
        vocab_size = model.config.get_text_config(decoder=True).vocab_size
        if self._model.vocab_size != vocab_size:
            raise ValueError(
                f"assistant_model must have the model's vocabulary of {vocab_size} tokens, got {self._model.vocab_size}"
            )
        self.max_drafts = _count("num_assistant_tokens", int(setting("num_assistant_tokens")))
        self._least_confidence = setting("assistant_confidence_threshold") or 0

    def draft(self, worker: SpecWorkerBase, slots: Tensor, text: list[int], budget: int) -> list[int]:
        drafts: list[int] = []
        if self._model.max_length is not None:
            budget = min(budget, self._model.max_length - len(text) + 1)
        while len(drafts) < budget:
            logits = self._model([text + drafts]).to(slots.device)
            earlier = upload(drafts, slots.device)[None] if drafts else None
            drafts.append(int(worker.sample_draft_tokens(logits, slots, earlier)[0]))
            if self._least_confidence and logits[0].float().softmax(0)[drafts[-1]] < self._least_confidence:
                break
        return drafts


Drafter = LookupDrafter | AssistantDrafter


def drafter_for(model: Any, assistant: Any, config: Any, num_rows: int) -> Drafter | None:
    """The drafter that a call asks for, if any. Raises ValueError for what cannot go with drafts."""
    drafter: Drafter
    if config.prompt_lookup_num_tokens is not None and config.num_beams == 1:  # transformers' beams ignore it too
        drafter = LookupDrafter(config)
    elif assistant is not None:
        drafter = AssistantDrafter(model, assistant, config)
    else:
        return None
    refused = [name for name in _REFUSED if getattr(config, name, None)]
    if config.guidance_scale not in (None, 1):  # its processor has a cache, which rejected drafts would get into
        refused.append("guidance_scale")
    if config.num_beams > 1:
        refused.append("num_beams > 1")
    elif num_rows > 1:
        refused.append(f"a batch of {num_rows} sequences")
    if refused:
        raise ValueError(f"trt_sampler does not support {drafter.name} with {', '.join(refused)}")
    return drafter


def _count(name: str, value: Any) -> int:
    return min(checks.integer(name, value, 1), largest("max_draft_len"))
