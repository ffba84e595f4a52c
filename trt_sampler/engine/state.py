"""An engine's state by slot, and the columns through which the kernel reads it."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from trt_sampler.common import checks
from trt_sampler.common.bitmask import bitmask_width
from trt_sampler.features import FIELD_TYPES, NAMED, WARPERS, Flag
from trt_sampler.features.feature import FLOAT, LIST
from trt_sampler.layout import MassBase
from trt_sampler.step import columns


@dataclass(frozen=True, kw_only=True, slots=True)
class EngineState:
    """Tensors on the sampler's device whose first index is the slot. Pinned memory that is mapped there will do.

    Each is only read, and one left as None is a setting that is off. They are int32 unless they are said to be
    otherwise. A vector may have any stride, and a list's items must be adjacent. A length or a count that is past
    its tensor's width fails that row, and an id outside the vocabulary is passed over.

    A list other than those of bad words may instead be int64 [slots], each slot's address of its items. That suits
    lists that move, or that lie in no one tensor. Nothing can check an address, or that a slot's lists together have at
    most `max_list_ids` items.

    temperature, top_p, min_p (fp32), top_k: as the tensors of `sample_logits`.
    seeds:            int64. With it a slot draws the tokens of a `Request` with that seed. Without it each step has
                      fresh noise.
    must_repeat:      nonzero where a slot's tokens must be those of plain decoding even under `draft`, as when its
                      user chose the seed. Slightly fewer of its drafts stand.
    draft_temperature (fp32): where it is positive, the temperature that `ChainDrafts.logits` were drawn at.
    prefill_lengths:  a slot emits nothing while its length is below this, and takes no drafts until it is above.

    repetition_penalty, frequency_penalty, presence_penalty (fp32): they need `output_counts`.
    output_counts:    [slots, >= vocab_size], how often each token is in the output, without this step's drafts.
    prompt_bitmask:   [slots, >= ceil(vocab_size / 32)], the prompt's tokens, which the repetition penalty covers too.
    penalties_first:  nonzero for SGLang's order: frequency and presence, then repetition, and the bias last.

    bias_ids, biases (fp32), num_biases: two lists and their length. A slot's ids are distinct.
    allowed_ids, num_allowed: a slot with any allows no others.
    early_ids, num_early_ids, min_lengths: the ids are banned until the length, prompt included, reaches the minimum.
    early_ids_yield:  nonzero where that ban is lifted if it alone leaves nothing to draw.
    bad_tokens, bad_offsets, num_bad_words: word i is the tokens from offset i up to offset i + 1. They need `tokens`.
    tokens:           [slots, any], the prompt and the output. Bad words read the latest few, and extra settings any.
    bad_words_from:   the first position where a bad word may begin, such as the prompt's length. By default 0.
    named_ids, num_named: ids whose logprobs a step reports.
    """

    temperature: Tensor | None = None
    top_k: Tensor | None = None
    top_p: Tensor | None = None
    min_p: Tensor | None = None
    seeds: Tensor | None = None
    must_repeat: Tensor | None = None
    draft_temperature: Tensor | None = None
    prefill_lengths: Tensor | None = None

    repetition_penalty: Tensor | None = None
    frequency_penalty: Tensor | None = None
    presence_penalty: Tensor | None = None
    output_counts: Tensor | None = None
    prompt_bitmask: Tensor | None = None
    penalties_first: Tensor | None = None

    bias_ids: Tensor | None = None
    biases: Tensor | None = None
    num_biases: Tensor | None = None
    allowed_ids: Tensor | None = None
    num_allowed: Tensor | None = None
    early_ids: Tensor | None = None
    num_early_ids: Tensor | None = None
    min_lengths: Tensor | None = None
    early_ids_yield: Tensor | None = None
    bad_tokens: Tensor | None = None
    bad_offsets: Tensor | None = None
    num_bad_words: Tensor | None = None
    tokens: Tensor | None = None
    bad_words_from: Tensor | None = None
    named_ids: Tensor | None = None
    num_named: Tensor | None = None


# For each feature, the tensors that it cannot do without, and then those that it can.
_GROUPS = {
    "penalties": (
        ("output_counts",),
        ("repetition_penalty", "frequency_penalty", "presence_penalty", "prompt_bitmask", "penalties_first"),
    ),
    "logit_bias": (("bias_ids", "biases", "num_biases"), ()),
    "allowed_ids": (("allowed_ids", "num_allowed"), ()),
    "min_tokens": (("early_ids", "num_early_ids", "min_lengths"), ("early_ids_yield",)),
    "bad_words": (("bad_tokens", "bad_offsets", "num_bad_words", "tokens"), ("bad_words_from",)),
    "scores": (("named_ids", "num_named"), ()),
}
# The header's name for a tensor, where it has another.
_FIELDS = {
    "seeds": "seed",
    "prefill_lengths": "prefill_length",
    "min_lengths": "min_length",
    "early_ids_yield": "yields",
}
_EDIT_LISTS = ("bias_ids", "allowed_ids", "early_ids", "bad_offsets")  # each item can name a token
_COUNTED = {  # the lists that each count indexes
    "num_biases": ("bias_ids", "biases"),
    "num_allowed": ("allowed_ids",),
    "num_early_ids": ("early_ids",),
    "num_bad_words": ("bad_offsets",),
    "num_named": ("named_ids",),
}


def bind_columns(
    state: EngineState, vocab_size: int, device: torch.device, top_p_base: int, max_list_ids: int
) -> tuple[columns.Columns, int]:
    """Checks the state. Returns its columns, and how many slots all of its tensors have."""
    given = {name: tensor for name in EngineState.__slots__ if (tensor := getattr(state, name)) is not None}
    least_widths = {"output_counts": vocab_size, "prompt_bitmask": bitmask_width(vocab_size)}
    for name, tensor in given.items():
        _check(name, tensor, device, least_widths.get(name, 0))

    flags = Flag.TEMPERATURE | Flag.SCORES
    for name in given.keys() & WARPERS.keys():
        flags |= WARPERS[name].flag
    for feature, (needed, optional) in _GROUPS.items():
        if not (given.keys() - {"tokens"}).isdisjoint((*needed, *optional)):  # extra settings read those too
            if missing := [name for name in needed if name not in given]:
                others = ", ".join(name for name in (*needed, *optional) if name in given)
                raise ValueError(f"the state has {others}, and so needs {', '.join(missing)}")
            flags |= NAMED[feature].flag
    widths = {name: tensor.shape[1] for name, tensor in given.items() if tensor.ndim == 2}
    ids = sum([widths.get(name, 0) for name in _EDIT_LISTS])
    if min(ids, vocab_size) > max_list_ids:
        raise ValueError(f"the state's lists can name {ids} tokens, more than max_list_ids={max_list_ids}")

    fields: dict[str, Any] = {"temperature": 1.0, "repetition_penalty": 1.0 if "output_counts" in given else None}
    fields |= {_FIELDS.get(name, name): tensor for name, tensor in given.items()}
    fields |= {"tokens_width": widths.get("tokens"), "bad_tokens_width": widths.get("bad_tokens")}
    if top_p_base != MassBase.FILTERED and "top_p" in given:
        flags |= NAMED["top_p_base"].flag
        fields["top_p_base"] = top_p_base
    bound = columns.of(flags=flags, **fields) + (b"" if "seeds" in given else columns.SAMPLE_IS_SLOT)
    for count in given.keys() & _COUNTED.keys():
        width = min([widths.get(name, max_list_ids) for name in _COUNTED[count]])
        bound += columns.limit(count, max(width - (count == "num_bad_words"), 0))  # a word takes two offsets
    return bound, min([tensor.shape[0] for tensor in given.values()], default=checks.INT32_MAX)


def _check(name: str, tensor: Tensor, device: torch.device, least_width: int) -> None:
    kind = FIELD_TYPES[_FIELDS.get(name, name)]
    if kind is LIST and name not in _GROUPS["bad_words"][0] and getattr(tensor, "dtype", None) is torch.int64:
        return checks.tensor(f"{name}, as addresses,", tensor, (None,), device, (torch.int64,), contiguous=False)
    dtype = torch.float32 if kind is FLOAT or name == "biases" else torch.int64 if name == "seeds" else torch.int32
    checks.tensor(name, tensor, (None, None) if kind is LIST else (None,), device, (dtype,), contiguous=False)
    if kind is LIST and (tensor.shape[1] < least_width or (tensor.shape[1] > 1 and tensor.stride(1) != 1)):
        raise ValueError(
            f"{name} must have {least_width} or more adjacent columns, "
            f"got shape {list(tensor.shape)} and strides {tensor.stride()}"
        )
