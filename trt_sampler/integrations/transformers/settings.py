"""Divides one call's settings between the kernel and transformers' own processors and criteria."""

from collections import deque
from dataclasses import replace
from typing import Any

import transformers as hf
from torch import Tensor

from trt_sampler.integrations.params import GENERATION_CONFIG_PROCESSORS, from_generation_config
from trt_sampler.params import SamplingParams, as_ids

_KERNEL_PROCESSORS = (
    hf.RepetitionPenaltyLogitsProcessor,
    hf.NoRepeatNGramLogitsProcessor,
    hf.NoBadWordsLogitsProcessor,
    hf.SuppressTokensLogitsProcessor,
    hf.MinLengthLogitsProcessor,
    hf.MinNewTokensLengthLogitsProcessor,
)
_WARPERS = (hf.TemperatureLogitsWarper, hf.TopKLogitsWarper, hf.TopPLogitsWarper, hf.MinPLogitsWarper)
_KERNEL_CRITERIA = (hf.MaxLengthCriteria, hf.EosTokenCriteria)
_DONE_BY_GENERATE = ("stop_strings", "max_time", "token_healing")


class Settings:
    """Raises ValueError for what neither can do.

    params:     the kernel's part.
    processors: to run before the kernel. Their order matters, so if the kernel lacks one of those that come
                before the temperature, or `scores` must show their result, all of them are here; else none.
    warpers:    transformers' temperature and filters, which serve only to report `scores`.
    criteria:   those beyond the length and the end token.
    """

    def __init__(
        self, config: Any, processors: Any, users: Any, criteria: Any, prompt_length: int, seed: int | None
    ) -> None:
        built = [not any(processor is own for own in users) for processor in processors]
        split = next(
            (at for at, processor in enumerate(processors) if built[at] and type(processor) in _WARPERS),
            len(processors),
        )
        self.wants_scores = bool(config.return_dict_in_generate and config.output_scores)
        in_kernel = all(built) and all(map(_kernel_has, processors[:split])) and not self.wants_scores
        self.processors = hf.LogitsProcessorList([] if in_kernel else processors[:split])
        self.warpers = hf.LogitsProcessorList(processors[split:])
        self.criteria = hf.StoppingCriteriaList(c for c in criteria if type(c) not in _KERNEL_CRITERIA)
        self.processed_rows: deque[Tensor] = deque()

        # The user's criteria take the place of the config's length and end token.
        ends = [end for c in criteria if type(c) is hf.EosTokenCriteria for end in c.eos_token_id.view(-1).tolist()]
        longest = min(c.max_length for c in criteria if type(c) is hf.MaxLengthCriteria)
        fields = {**vars(config), "eos_token_id": ends, "max_new_tokens": max(longest - prompt_length, 1)}
        ignore = (*_DONE_BY_GENERATE, *(() if in_kernel else GENERATION_CONFIG_PROCESSORS))
        self.params = replace(from_generation_config(fields, prompt_length=prompt_length, ignore=ignore), seed=seed)
        # As in transformers, a row is padded after its end only where there is an end token.
        self.pad_id = int(config._pad_token_tensor) if ends and config._pad_token_tensor is not None else None

        refused = [type(w).__name__ for w in self.warpers if type(w) not in (*_WARPERS, hf.LogitNormalization)]
        if self.params.use_beam_search:
            refused += [
                f"{type(c).__name__} with num_beams > 1" for c in self.criteria if type(c) is not hf.MaxTimeCriteria
            ]
        if refused:
            raise ValueError(f"trt_sampler does not support {', '.join(refused)}")

    def params_for(self, vocab_size: int) -> SamplingParams:
        """Without the end tokens and bans that the model cannot emit, which transformers lets pass."""
        return replace(
            self.params,
            end_id=[end for end in self.params.end_ids if end < vocab_size],
            bad_token_ids=[word for word in self.params.bad_token_ids or () if max(as_ids(word)) < vocab_size],
        )

    def next_processed_row(self, token_ids: list[int], logprobs: Tensor) -> Tensor:
        """A request's logits processor. transformers' work on whole batches, so their rows are queued for it."""
        return self.processed_rows.popleft()


def _kernel_has(processor: Any) -> bool:
    if type(processor) is hf.SequenceBiasLogitsProcessor:
        return all(len(ids) == 1 for ids in processor.sequence_bias)
    return type(processor) in _KERNEL_PROCESSORS
