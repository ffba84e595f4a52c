"""Divides one call's settings between the kernel and transformers' own processors and criteria."""

from collections import deque
from dataclasses import replace
from typing import Any

import transformers as hf
from torch import Tensor

from trt_sampler.args import largest
from trt_sampler.common import checks
from trt_sampler.features import Stage
from trt_sampler.features.fields import as_ids
from trt_sampler.integrations.params import from_generation_config
from trt_sampler.integrations.params.generation_config import LACKING_PROCESSORS, OUTPUT_PENALTIES, PROCESSORS
from trt_sampler.integrations.transformers.keywords import SamplerKeywords
from trt_sampler.integrations.transformers.penalties import OutputPenalties
from trt_sampler.params import SamplingParams
from trt_sampler.rl.policy import Policy
from trt_sampler.step.sizing import list_needs

_HISTORY_PROCESSORS = (hf.RepetitionPenaltyLogitsProcessor, hf.NoRepeatNGramLogitsProcessor)
_HISTORY_SETTINGS = ("repetition_penalty", "no_repeat_ngram_size", *OUTPUT_PENALTIES)
_KERNEL_PROCESSORS = (
    *_HISTORY_PROCESSORS,
    hf.NoBadWordsLogitsProcessor,
    hf.SuppressTokensLogitsProcessor,
    hf.MinLengthLogitsProcessor,
    hf.MinNewTokensLengthLogitsProcessor,
)
_MASKING_PROCESSORS = (  # they leave the logits of the tokens that remain as they are
    *(kind for kind in _KERNEL_PROCESSORS if kind is not hf.RepetitionPenaltyLogitsProcessor),
    hf.SuppressTokensAtBeginLogitsProcessor,
    hf.EncoderNoRepeatNGramLogitsProcessor,
    hf.PrefixConstrainedLogitsProcessor,
    hf.ForcedBOSTokenLogitsProcessor,
    hf.ForcedEOSTokenLogitsProcessor,
    hf.InfNanRemoveLogitsProcessor,
)
_WARPERS = {  # each holds its value under the config's name for it
    hf.TemperatureLogitsWarper: "temperature",
    hf.TopKLogitsWarper: "top_k",
    hf.TopPLogitsWarper: "top_p",
    hf.MinPLogitsWarper: "min_p",
}
# The config has the values of the last three, and transformers builds them from nothing else.
_KERNEL_WARPERS = (*_WARPERS, hf.TypicalLogitsWarper, hf.EpsilonLogitsWarper, hf.EtaLogitsWarper)
_NO_WARPERS = {"temperature": 1.0, "top_k": 0, "top_p": None, "min_p": None}
_KERNEL_CRITERIA = (hf.MaxLengthCriteria, hf.EosTokenCriteria)
_DONE_BY_GENERATE = ("stop_strings", "max_time", "token_healing", "prompt_lookup_num_tokens")


class GeneratePlan:
    """Raises ValueError for what neither can do.

    params:     the kernel's part.
    processors: to run before the kernel. Their order matters, so if the kernel cannot do one of those that come
                before the temperature, or `scores` must show their result, all of them are here; else none.
                Beside a bias, penalty or ban of this sampler's own, the penalties and the n-gram ban stay in the
                kernel, since such a setting may come before them or qualify them.
    warpers:    transformers' temperature and filters, which serve only to report `scores`.
    criteria:   those beyond the length and the end token.
    pads:       whether a row that has ended is padded. Without an end token, transformers lets it go on.
    """

    def __init__(
        self, config: Any, processors: Any, users: Any, criteria: Any, prompt_length: int, keywords: SamplerKeywords
    ) -> None:
        built = [not any(processor is own for own in users) for processor in processors]
        split = next(
            (at for at, processor in enumerate(processors) if built[at] and type(processor) in _KERNEL_WARPERS),
            len(processors),
        )
        self.wants_scores = bool(config.return_dict_in_generate and config.output_scores)
        self.max_kept_ids = keywords.max_kept_ids
        self.warpers = hf.LogitsProcessorList(processors[split:])
        self.criteria = hf.StoppingCriteriaList(c for c in criteria if type(c) not in _KERNEL_CRITERIA)
        self.processed_rows: deque[Tensor] = deque()
        self.pad_id = None if config._pad_token_tensor is None else int(config._pad_token_tensor)
        stops = [name for name in keywords.acting(Stage.STOP, Stage.STOP) if name != "ignore_eos"]
        if stops and self.pad_id is None and keywords.num_rows > 1:
            raise ValueError(f"{' and '.join(stops)} can end a row before the others, which needs pad_token_id")
        self.pads = self.pad_id is not None and bool(stops or any(hasattr(c, "eos_token_id") for c in criteria))

        fields = _as_built(config, self.warpers, criteria, prompt_length) | keywords.in_config
        # The config's bans leave out, or hold back, its own end tokens, whichever ones the criteria stop at.
        same_ends = set(fields["eos_token_id"]) == set(_listed(config._eos_token_tensor))
        in_kernel = all(built) and all(map(_kernel_has, processors[:split])) and same_ends and not self.wants_scores
        if in_kernel:
            ignore = (*_DONE_BY_GENERATE, *LACKING_PROCESSORS)
            self._converted = from_generation_config(fields, prompt_length=prompt_length, ignore=ignore)
            in_kernel = all(need <= largest(limit) for limit, need in list_needs(self._converted).items())
        if in_kernel:
            self.processors = hf.LogitsProcessorList()
        elif keywords.acting(Stage.BIAS, Stage.BAN):
            in_torch = set(PROCESSORS).difference(_HISTORY_SETTINGS)
            self._converted = from_generation_config(fields, ignore=(*_DONE_BY_GENERATE, *in_torch))
            self.processors = hf.LogitsProcessorList(
                p for at, p in enumerate(processors[:split]) if not (built[at] and type(p) in _HISTORY_PROCESSORS)
            )
        else:
            self._converted = from_generation_config(fields, ignore=(*_DONE_BY_GENERATE, *PROCESSORS))
            self.processors = _with_penalties(processors[:split], fields, prompt_length)
        self._keywords, self.params = keywords, keywords.added_to(self._converted)

        refused = [type(w).__name__ for w in self.warpers if type(w) not in (*_KERNEL_WARPERS, hf.LogitNormalization)]
        if self.wants_scores:  # transformers' processors make them. A watermark changes no distribution.
            unknown = keywords.acting(Stage.BIAS, Stage.FILTER)
            refused += [f"output_scores with {name} (ask for logprobs)" for name in unknown]
        if self.params.use_beam_search:
            if self.params.wants_scores:
                refused.append("logprobs with num_beams > 1 (ask for output_scores)")
            refused += [
                f"{type(c).__name__} with num_beams > 1" for c in self.criteria if type(c) is not hf.MaxTimeCriteria
            ]
        if refused:
            raise ValueError(f"trt_sampler does not support {', '.join(refused)}")
        if self.params.wants_scores and not config.return_dict_in_generate:
            raise ValueError("logprobs, entropies and kept sets need return_dict_in_generate=True")

    def params_for(self, vocab_size: int) -> SamplingParams:
        """Without the config's end tokens and bans that the model cannot emit, which transformers lets pass."""
        params = self._converted
        ends = [end for end in params.end_ids if end < vocab_size]
        bans = [word for word in params.bad_token_ids or () if max(as_ids(word)) < vocab_size]
        return self._keywords.added_to(replace(params, end_id=ends, bad_token_ids=bans))

    def policy(self, params: SamplingParams) -> Policy:
        """For a rollout, which must know what ran outside the kernel."""
        edits, masks = (
            tuple(type(each).__name__ for each in self.processors if (type(each) in _MASKING_PROCESSORS) == masking)
            for masking in (False, True)
        )
        return Policy(params, edits, masks)

    def next_processed_row(self, token_ids: list[int], logprobs: Tensor) -> Tensor:
        """A request's logits processor. transformers' work on whole batches, so their rows are queued for it."""
        return self.processed_rows.popleft()


def _as_built(config: Any, warpers: Any, criteria: Any, prompt_length: int) -> dict[str, Any]:
    """The config's fields, with the filters and stops that transformers built in place of its own.

    By now the defaults are filled in, so None means off; and the user's criteria have replaced the config's.
    """
    fields = dict(vars(config))
    if config.do_sample:
        fields |= _NO_WARPERS | {name: getattr(w, name) for w in warpers if (name := _WARPERS.get(type(w)))}
    if config.get_generation_mode() != hf.generation.GenerationMode.CONTRASTIVE_SEARCH:
        fields["penalty_alpha"] = None
    ends = [end for c in criteria if type(c) is hf.EosTokenCriteria for end in _listed(c.eos_token_id)]
    longest = min(c.max_length for c in criteria if type(c) is hf.MaxLengthCriteria)
    return fields | {"eos_token_id": ends, "max_new_tokens": max(longest - prompt_length, 1)}


def _listed(ids: Tensor | None) -> list[int]:
    return [] if ids is None else ids.flatten().tolist()


def _kernel_has(processor: Any) -> bool:
    if type(processor) is hf.SequenceBiasLogitsProcessor:
        return all(len(ids) == 1 for ids in processor.sequence_bias)
    return type(processor) in _KERNEL_PROCESSORS


def _with_penalties(processors: list[Any], fields: dict[str, Any], prompt_length: int) -> Any:
    """The penalties that transformers has no processor for come last, but before `renormalize_logits`."""
    presence, frequency = (checks.real(name, fields.get(name) or 0) for name in OUTPUT_PENALTIES)
    listed = hf.LogitsProcessorList(processors)
    if presence or frequency:
        normalizes = bool(listed) and type(listed[-1]) is hf.LogitNormalization
        listed.insert(len(listed) - normalizes, OutputPenalties(presence, frequency, prompt_length))
    return listed
