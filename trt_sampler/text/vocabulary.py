"""Between text and ids: prompts on the way in, and each token's bytes on the way out."""

from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from trt_sampler.common import checks
from trt_sampler.common.constants import MAX_VOCAB_SIZE
from trt_sampler.common.extras import import_extra
from trt_sampler.text.prompts import ChatTemplate, Messages, tokenize_up_to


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

        In a message, the name of a special token is plain text. In any other string it is that token.

        limit: a prompt with far more tokens is not read to its end, and gives only its first ids, more than `limit`.
        """
        tokenizer = self.tokenizer
        if isinstance(prompt, str):
            checks.utf8("prompt", prompt)
            if not (chat and tokenizer.chat_template):
                ids = tokenize_up_to(limit, prompt, partial(tokenizer.encode, verbose=False))
                return ids if ids or tokenizer.bos_token_id is None else [tokenizer.bos_token_id]
            prompt = [{"role": "user", "content": prompt}]
        return self.template.encode(prompt, limit)

    @cached_property
    def template(self) -> ChatTemplate:
        """For this package's own use."""
        return ChatTemplate(self.tokenizer)

    @torch.inference_mode()
    def ban_unused(self, logits: Tensor) -> Tensor:
        """Sets the logits of the ids that the tokenizer lacks, such as a model's padding, to -inf in place."""
        self._unused = unused = self._unused.to(logits.device)  # kept, since a copy waits for the device
        return logits.index_fill_(-1, unused, -torch.inf)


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
