"""Between text and ids: prompts on the way in, and each token's bytes on the way out."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from trt_sampler.common import checks
from trt_sampler.common.constants import MAX_VOCAB_SIZE
from trt_sampler.common.extras import import_extra

Messages = Sequence[Mapping[str, Any]]

_CHARACTERS_PER_TOKEN = 8  # more than most text has, so that a prompt that fits is tokenised once
_TOKENS_NEAR_A_CUT = 1024  # far more than a cut in the text can add


class Vocabulary:
    """`pieces[id]` is what a token adds to the text: nothing for a special token or an unused id.

    tokenizer: a transformers tokenizer.
    size:      the model's `vocab_size`, which may exceed the tokenizer's.

    `special_tokens` has the name of each special token, by its id.
    """

    def __init__(self, tokenizer: Any, size: int) -> None:
        self.tokenizer = tokenizer
        size = checks.integer("size", size, 1, MAX_VOCAB_SIZE)
        spelled = _token_bytes(tokenizer)
        self.special_tokens = _special_tokens(tokenizer)
        self.pieces = [b"" if id_ in self.special_tokens else spelled.get(id_, b"") for id_ in range(size)]
        self._unused = torch.tensor([id_ for id_ in range(size) if id_ not in spelled], dtype=torch.int64, device="cpu")

    def encode(self, prompt: str | Messages, *, chat: bool = True, limit: int | None = None) -> list[int]:
        """With `chat`, a string is one user message, if the tokenizer has a chat template.

        limit: a prompt with far more tokens is not read to its end, and gives only its first ids, more than `limit`.
        """
        tokenizer = self.tokenizer
        if isinstance(prompt, str):
            utf8("prompt", prompt)
            if not (chat and tokenizer.chat_template):
                ids = self._tokenize(prompt, limit, add_special_tokens=True)
                return ids if ids or tokenizer.bos_token_id is None else [tokenizer.bos_token_id]
            prompt = [{"role": "user", "content": prompt}]
        return self._tokenize(self._render(prompt), limit, add_special_tokens=False)

    def spell(self, token_ids: Iterable[int]) -> bytes:
        return b"".join(map(self.pieces.__getitem__, token_ids))

    @torch.inference_mode()
    def ban_unused(self, logits: Tensor) -> Tensor:
        """Sets the logits of the ids that the tokenizer lacks, such as a model's padding, to -inf in place."""
        self._unused = unused = self._unused.to(logits.device)  # kept, since a copy waits for the device
        return logits.index_fill_(-1, unused, -torch.inf)

    def _tokenize(self, text: str, limit: int | None, *, add_special_tokens: bool) -> list[int]:
        """Tries ever longer beginnings, since a token may stand for any number of characters."""
        enough = len(text) if limit is None else limit + _TOKENS_NEAR_A_CUT
        size = _CHARACTERS_PER_TOKEN * enough
        while True:
            ids = self.tokenizer.encode(text[:size], add_special_tokens=add_special_tokens, verbose=False)
            if size >= len(text) or len(ids) > enough:
                return ids
            size *= 2

    def _render(self, messages: Messages) -> str:
        listed = checks.items("messages", messages)
        if not listed or not all(isinstance(message, Mapping) for message in listed):
            raise checks.wrong_type("messages", messages, "a list of objects with a role and a content")
        listed = [_as_plain_text(f"messages[{index}]", message) for index, message in enumerate(listed)]
        if not self.tokenizer.chat_template:
            raise ValueError("messages need a chat template, and this model has none: give a prompt")
        try:
            return self.tokenizer.apply_chat_template(listed, add_generation_prompt=True, tokenize=False)
        except Exception as error:  # a template is the model's own program, and may raise anything
            raise ValueError(f"the chat template refused the messages: {error}") from error


def utf8(name: str, text: Any) -> bytes:
    if not isinstance(text, str):
        raise checks.wrong_type(name, text, "a string")
    try:
        return text.encode()
    except UnicodeEncodeError as error:
        raise ValueError(f"{name} is not valid Unicode at character {error.start + 1}") from None


def _as_plain_text(name: str, message: Mapping[str, Any]) -> dict[str, Any]:
    """Checks a message, and joins a content that is given in OpenAI's parts."""
    content = message.get("content")
    if isinstance(content, list):
        texts = [part.get("text") if isinstance(part, Mapping) else None for part in content]
        if not all(isinstance(text, str) for text in texts):
            raise checks.wrong_type(f"{name}.content", content, "a string, or parts that are all text")
        content = "\n".join(map(str, texts))
    utf8(f"{name}.role", message.get("role"))
    utf8(f"{name}.content", content)
    return {**message, "content": content}


def _token_bytes(tokenizer: Any) -> dict[int, bytes]:
    """By id. `tokenizers` decodes to whole characters only, so the bytes come from transformers' stop strings."""
    decoder = getattr(getattr(tokenizer, "backend_tokenizer", None), "decoder", None)
    byte_level = decoder is not None and decoder.decode(["a", "Ġa"]) == "a a"
    # Each token is decoded behind a word, because decoders drop the first token's leading space.
    word = min(filter(str.isalnum, tokenizer.get_vocab()), default="")
    before = tokenizer.convert_tokens_to_string(tokenizer.tokenize(word))
    spelled, ids = import_extra("transformers").StopStringCriteria.clean_tokenizer_vocab(
        tokenizer, before, "byte_level" if byte_level else "byte_fallback"
    )
    # An added token is stored as plain text, also where the others are stored in the byte-level alphabet.
    added = tokenizer.added_tokens_decoder if byte_level else {}
    return dict(zip(ids, spelled, strict=True)) | {id_: token.content.encode() for id_, token in added.items()}


def _special_tokens(tokenizer: Any) -> dict[int, bytes]:
    added = tokenizer.added_tokens_decoder
    names = dict(zip(tokenizer.all_special_ids, tokenizer.all_special_tokens, strict=True))
    names |= {id_: token.content for id_, token in added.items() if token.special}
    return {id_: name.encode() for id_, name in names.items() if name}
