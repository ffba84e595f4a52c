"""Between text and ids: prompts on the way in, and each token's bytes on the way out."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from trt_sampler.common import checks

Messages = Sequence[Mapping[str, Any]]

# Byte-level BPE spells a printable Latin-1 byte as itself, and the others as U+0100 onwards.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(0x100 + rank): byte for rank, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))
}
_BYTE_TOKEN = re.compile("<0x([0-9A-F]{2})>")


class Vocabulary:
    """`pieces[id]` is what a token adds to the text: nothing for a special token or an unused id."""

    def __init__(self, tokenizer: Any, size: int) -> None:
        self.tokenizer = tokenizer
        self.pieces = _pieces(tokenizer, size)

    def encode(self, prompt: str | Messages, *, chat: bool = True) -> list[int]:
        """With `chat`, a string is one user message, if the tokenizer has a chat template."""
        tokenizer = self.tokenizer
        if isinstance(prompt, str):
            utf8("prompt", prompt)
            if not (chat and tokenizer.chat_template):
                ids = tokenizer.encode(prompt)
                return ids if ids or tokenizer.bos_token_id is None else [tokenizer.bos_token_id]
            prompt = [{"role": "user", "content": prompt}]
        return tokenizer.encode(self._render(prompt), add_special_tokens=False)

    def spell(self, token_ids: Iterable[int]) -> bytes:
        return b"".join(map(self.pieces.__getitem__, token_ids))

    def _render(self, messages: Messages) -> str:
        listed = checks.items("messages", messages)
        if not listed or not all(isinstance(message, Mapping) for message in listed):
            raise checks.wrong_type("messages", messages, "a list of objects with a role and a content")
        for index, message in enumerate(listed):
            for key in ("role", "content"):
                utf8(f"messages[{index}].{key}", message.get(key))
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


def _pieces(tokenizer: Any, size: int) -> list[bytes]:
    backend = getattr(tokenizer, "backend_tokenizer", None)
    byte_level = backend is not None and "ByteLevel" in repr(backend.decoder)
    added, special = tokenizer.added_tokens_decoder, set(tokenizer.all_special_ids)
    pieces = [b""] * size
    for token, id_ in tokenizer.get_vocab().items():
        if id_ >= size or id_ in special or (id_ in added and added[id_].special):
            continue
        if byte_level:
            spelled = id_ not in added and all(char in _BYTE_OF for char in token)
            pieces[id_] = bytes(map(_BYTE_OF.__getitem__, token)) if spelled else token.encode()
        elif byte := _BYTE_TOKEN.fullmatch(token):
            pieces[id_] = bytes.fromhex(byte[1])
        else:  # behind another token, because decoders drop the first one's leading space
            pieces[id_] = tokenizer.convert_tokens_to_string(["a", token])[1:].encode()
    return pieces
