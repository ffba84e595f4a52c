"""SGLang's `SamplingParams`, which is also the `sampling_params` of a request to its `/generate`."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from trt_sampler.common import checks
from trt_sampler.features.fields import as_ids
from trt_sampler.integrations.params.source import Source, Unsupported, lookup, unless, unless_empty
from trt_sampler.params import SamplingParams, logit_bias_from_json


def _asks_for_a_mark(watermark: Any) -> bool:
    """An empty one leaves it to the server."""
    enabled, *others = (lookup(watermark, name) for name in ("enabled", "key", "context_window"))
    is_record = isinstance(watermark, Mapping) or hasattr(watermark, "enabled")
    return enabled is not False and (not is_record or any(each is not None for each in (enabled, *others)))


_SAME_NAMES = (
    *("n", "temperature", "top_k", "top_p", "min_p", "logit_bias", "stop_token_ids", "ignore_eos"),
    *("repetition_penalty", "presence_penalty", "frequency_penalty"),
)
_RENAMED = {"sampling_seed": "seed", "min_new_tokens": "min_tokens"}
_NORMALIZED = {"stop_strs": "stop", "stop_regex_strs": "stop_regex"}  # SGLang moves each of these to another field
UNSUPPORTED: Unsupported = {
    **dict.fromkeys(("stop_regex", "custom_params"), unless_empty),
    "watermark": _asks_for_a_mark,
}
_UNSUPPORTED: Unsupported = {
    **UNSUPPORTED,
    **dict.fromkeys(("stop", *_NORMALIZED, "json_schema", "regex", "ebnf", "structural_tag"), unless_empty),
    "beam_width": unless(1),
}
# SGLang scales a logit after it has subtracted these penalties, and before it adds the bias.
_UNSUPPORTED_WITH_SCALING: Unsupported = {
    **dict.fromkeys(("presence_penalty", "frequency_penalty"), unless(0)),
    "logit_bias": lambda biases: any(biases.values()),
}
_UNRELATED = (
    *("skip_special_tokens", "spaces_between_special_tokens", "no_stop_trim", "stream_interval"),
    *("stop_str_max_len", "stop_regex_max_len", "is_normalized", "ebnf_full_assistant"),
)
_DEFAULT_NEW_TOKENS = 128


def from_sglang(
    params: Any, *, end_id: int | Sequence[int] | None = None, ignore: Collection[str] = ()
) -> SamplingParams:
    """From SGLang's `SamplingParams`. Temperature is 1, and `max_new_tokens` 128.

    As in SGLang, top-p is a share of the whole row, and the repetition penalty leaves the prompt alone.
    """
    source = Source(params, ignore)
    source.ignored |= {copy for copy, name in _NORMALIZED.items() if name in source.ignored}
    source.check_names(*_SAME_NAMES, *_RENAMED, "max_new_tokens", *_UNSUPPORTED, *_UNRELATED)
    source.refuse(_UNSUPPORTED)
    fields = {"temperature": 1.0, **source.read(*_SAME_NAMES), **source.renamed(_RENAMED)}
    if "max_new_tokens" not in source.ignored:
        most = lookup(params, "max_new_tokens", _DEFAULT_NEW_TOKENS)  # None is no limit
        fields["max_tokens"] = most if most is None else checks.integer("max_new_tokens", most, 0, 2**63 - 1)
    fields["logit_bias"] = logit_bias_from_json(fields.get("logit_bias"))
    stops = sorted(checks.integers("stop_token_ids", fields.pop("stop_token_ids", ())))
    if not checks.boolean("ignore_eos", fields.get("ignore_eos", False)):
        fields["stop_token_ids"] = stops or None
    elif fields.get("min_tokens"):  # the stop ids end nothing either, but are still held back
        ends = () if end_id is None else as_ids(checks.id_or_ids("end_id", end_id))
        fields["min_tokens_banned_ids"] = sorted({*stops, *ends}) or None
    if checks.real("top_p", fields.get("top_p", 1)) < 1:
        fields["top_p_base"] = "row"
    scales = checks.real("repetition_penalty", fields.get("repetition_penalty", 1)) != 1
    result = SamplingParams(**fields, end_id=end_id, prompt_ignore_length=checks.INT32_MAX if scales else None)
    if scales:
        source.refuse(_UNSUPPORTED_WITH_SCALING, " with repetition_penalty, since SGLang applies them in another order")
    return result
