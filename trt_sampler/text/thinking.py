"""Finds the tokens with which a model opens and closes its thinking."""

from typing import Any

from trt_sampler.text.vocabulary import Vocabulary

_TAGS = (
    ("<think>", "</think>"),
    ("[THINK]", "[/THINK]"),
    ("<seed:think>", "</seed:think>"),
    ("<mm:think>", "</mm:think>"),
    ("<|START_THINKING|>", "<|END_THINKING|>"),
    ("<|channel>", "<channel|>"),
    ("<|plamo:begin_think:plamo|>", "<|plamo:end_think:plamo|>"),
)


def thinking_tags(vocabulary: Vocabulary) -> dict[str, Any]:
    """`thinking_start_ids` and `thinking_end_ids`, as keywords of `SamplingParams`. Raises ValueError if it has none.

    Each tag must be one token. The ids of a longer one vary with the text around it, so a block's end could be missed.
    """
    tokenizer = vocabulary.tokenizer
    for tags in _TAGS:
        start, end = map(tokenizer.convert_tokens_to_ids, tags)
        if None not in (start, end) and tuple(tokenizer.convert_ids_to_tokens([start, end])) == tags:  # not unknown
            return {"thinking_start_ids": [start], "thinking_end_ids": [end]}
    raise ValueError(
        "a thinking budget needs tags, and the model's tokenizer has no tokens such as <think> and </think>: "
        "if it thinks between others, give thinking_start_ids and thinking_end_ids"
    )
