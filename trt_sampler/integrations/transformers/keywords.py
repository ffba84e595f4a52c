"""The keywords that this sampler adds to `model.generate`: its own settings, its scores, and a seed for each prompt."""

from dataclasses import replace
from typing import Any

import torch
import transformers as hf

from trt_sampler.args import Args, largest
from trt_sampler.common import checks
from trt_sampler.features import FEATURES, SETTINGS, WARPERS, Stage
from trt_sampler.integrations.params.generation_config import OUTPUT_PENALTIES
from trt_sampler.params import SamplingParams

# A setting that transformers has under the same name reaches us through its config.
OWN_SETTINGS = tuple(name for name in SETTINGS if name not in vars(hf.GenerationConfig()))
KEYWORDS = (*OWN_SETTINGS, "max_kept_ids")

_STAGES = {setting.name: feature.stage for feature in FEATURES for setting in feature.settings}
_NEED_A_DRAW = (*WARPERS, "watermark_key")
_REFUSED = {  # transformers has sized the batch, the cache and the padding before it calls us
    "n": "use num_return_sequences",
    "best_of": "use num_return_sequences, and choose by the logprobs",
    "use_beam_search": "use num_beams",
    "beam_width_array": "use num_beams",
    "max_tokens": "use max_new_tokens",
    "end_id": "use eos_token_id",
    "prompt_logprobs": "it computes no logits for the prompt",
}


class SamplerKeywords:
    """Takes this sampler's keywords out of `arguments`. Raises ValueError for one that is wrong or cannot be honoured.

    in_config:    those that a `GenerationConfig` may hold too, and that replace its entries.
    max_kept_ids: the width of the kept sets, if they are asked for.
    """

    def __init__(self, arguments: dict[str, Any], config: Any, num_rows: int) -> None:
        given = {name: value for name in KEYWORDS if (value := arguments.pop(name, None)) is not None}
        for name in given.keys() & _REFUSED.keys():
            raise ValueError(f"trt_sampler does not support {name} in generate(): {_REFUSED[name]}")
        self.num_rows = num_rows
        self._num_prompts = num_rows // max(config.num_beams, config.num_return_sequences)
        self._seeds = self._checked_seeds(given.pop("seed", getattr(config, "seed", None)))
        if "max_kept_ids" in given:
            given.setdefault("return_kept_ids", True)
        width = given.pop("max_kept_ids", Args.max_kept_ids)
        self.max_kept_ids = checks.integer("max_kept_ids", width, 0, largest("max_kept_ids"))
        self.in_config: dict[str, Any] = {
            "seed": None,
            **{name: given.pop(name) for name in OUTPUT_PENALTIES if name in given},
        }
        self._settings = {name: SETTINGS[name].check(name, value) for name, value in given.items()}

    def acting(self, first: Stage, last: Stage) -> list[str]:
        """The given settings that act at these stages or between them."""
        return [name for name in self._settings if first <= _STAGES[name] <= last]

    def added_to(self, params: SamplingParams) -> SamplingParams:
        """Biases and bans come on top of transformers' own. Any other setting takes the place of its counterpart."""
        settings = dict(self._settings)
        if params.bad_token_ids and "bad_token_ids" in settings:
            settings["bad_token_ids"] = (*params.bad_token_ids, *settings["bad_token_ids"])
        if (biases := params.logit_bias) and "logit_bias" in settings:
            sums = {token: bias + biases.get(token, 0) for token, bias in settings["logit_bias"].items()}
            settings["logit_bias"] = {**biases, **sums}
        if params.temperature is None and (drawing := [name for name in settings if name in _NEED_A_DRAW]):
            raise ValueError(f"{', '.join(drawing)} needs do_sample=True")
        return replace(params, **settings) if settings else params

    def seeds(self, greedy: bool) -> list[int]:
        """One for each prompt. Without any given, a sampled call takes them from torch's default generator."""
        if self._seeds is not None:
            return self._seeds
        if greedy:
            return [0] * self._num_prompts
        return torch.randint(1 << 62, (self._num_prompts,), device="cpu").tolist()

    def _checked_seeds(self, seed: Any) -> list[int] | None:
        if seed is None:
            return None
        if not isinstance(seed, list | tuple | range) and not getattr(seed, "ndim", 0):
            return [checks.seed("seed", seed)] * self._num_prompts
        seeds = [checks.seed(f"seed[{at}]", each) for at, each in enumerate(checks.items("seed", seed))]
        if len(seeds) != self._num_prompts:
            raise ValueError(f"seed must have an entry for each of the {self._num_prompts} prompts, got {len(seeds)}")
        return seeds
