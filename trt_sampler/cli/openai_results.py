"""The answer to a line of OpenAI's batch files, in the form that OpenAI's clients read."""

import time
import uuid
from itertools import accumulate
from typing import Any

from trt_sampler.executor import Generation
from trt_sampler.integrations import openai_api
from trt_sampler.text import Completion


def failure(message: str) -> dict[str, Any]:
    return {"response": None, "error": {"code": "request_failed", "message": message}}


def success(generation: Generation, model: str, *, chat: bool, echo: str | None) -> dict[str, Any]:
    """echo: the prompt, if the text is to begin with it."""
    completions, name = generation.completions, uuid.uuid4().hex
    choices = [
        {"index": index, "finish_reason": openai_api.finish_reason(each)}
        | (_message(generation, each) if chat else _text(generation, each, echo))
        for index, each in enumerate(completions)
    ]
    read, written = generation.prompt_length, sum(len(each.token_ids) for each in completions)
    body = {
        "id": f"chatcmpl-{name}" if chat else f"cmpl-{name}",
        "object": "chat.completion" if chat else "text_completion",
        "created": int(time.time()),
        "model": model,
        "choices": choices,
        "usage": {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written},
    }
    return {"response": {"status_code": 200, "request_id": name, "body": body}, "error": None}


def _message(generation: Generation, completion: Completion) -> dict[str, Any]:
    """A client parses the content of a structured answer, so the thought before it goes elsewhere."""
    thought, content = generation.structured[0].split(completion) if generation.structured else ("", completion.text)
    return {
        "message": {"role": "assistant", "content": content} | ({"reasoning": thought} if thought else {}),
        "logprobs": openai_api.chat_logprobs(generation.vocabulary, completion, generation.request.params.logprobs),
    }


def _text(generation: Generation, completion: Completion, echo: str | None) -> dict[str, Any]:
    request, vocabulary, text = generation.request, generation.vocabulary, (echo or "") + completion.text
    if request.params.logprobs is None:
        return {"text": text, "logprobs": None}
    ids, tops = completion.token_ids, list(completion.top_logprobs or ())
    if echo is not None:  # nothing predicts the first token
        ids, tops = request.prompt_ids + ids, [{}, *(request.prompt_top_logprobs or ())[1:], *tops]
    entries = [{id_: openai_api.token_logprob(vocabulary, id_, value) for id_, value in top.items()} for top in tops]
    tokens = [openai_api.token_logprob(vocabulary, id_, 0)["token"] for id_ in ids]
    logprobs = {
        "tokens": tokens,
        "token_logprobs": [top[id_]["logprob"] if top else None for id_, top in zip(ids, entries, strict=True)],
        "top_logprobs": [{each["token"]: each["logprob"] for each in top.values()} or None for top in entries],
        "text_offset": list(accumulate(map(len, tokens), initial=0))[:-1],
    }
    return {"text": text, "logprobs": logprobs}
