"""Finds the tokens with which a model opens and closes its thinking."""

from typing import Any

from trt_sampler.params import SamplingParams
from trt_sampler.text.prompts import THINKING_TAGS, TOOL_CALL_TAG
from trt_sampler.text.vocabulary import Vocabulary


def thinking_tags(vocabulary: Vocabulary) -> dict[str, Any]:
    """The start, end and exit ids, as keywords of `SamplingParams`. Raises ValueError if the tokenizer has no tags.

    Each tag must be one token. The ids of a longer one vary with the text around it, so a block's end could be missed.
    """
    tokenizer = vocabulary.tokenizer
    for tags in THINKING_TAGS:
        start, end = map(tokenizer.convert_tokens_to_ids, tags)
        if None not in (start, end) and tuple(tokenizer.convert_ids_to_tokens([start, end])) == tags:  # not unknown
            return {"thinking_start_ids": [start], "thinking_end_ids": [end], **thinking_exits(vocabulary)}
    raise ValueError(
        "a thinking budget needs tags, and the model's tokenizer has no tokens such as <think> and </think>: "
        "if it thinks between others, give thinking_start_ids and thinking_end_ids"
    )


def thinking_exits(vocabulary: Vocabulary) -> dict[str, Any]:
    """`thinking_exit_ids`, if there are any: a tool call ends a thought, and so does the turn that it began in."""
    template = vocabulary.template
    ids = [template.turn_id, *(id_ for name, id_ in template.controls.items() if TOOL_CALL_TAG.match(name))]
    exits = sorted({id_ for id_ in ids if id_ is not None and id_ < len(vocabulary.pieces)})
    return {"thinking_exit_ids": exits} if exits else {}


def shown_tags(vocabulary: Vocabulary, params: SamplingParams) -> dict[int, bytes]:
    """The names of the thinking tags that are special tokens. Without them, thought and answer would run together."""
    known = [vocabulary.template.controls.get(tag) for pair in THINKING_TAGS for tag in pair]
    ids = *known, *(params.thinking_start_ids or ()), *(params.thinking_end_ids or ())
    return {id_: vocabulary.special_tokens[id_] for id_ in ids if id_ in vocabulary.special_tokens}
