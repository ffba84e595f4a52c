"""Prompts as token ids. In a conversation only the chat template writes control tokens: a message stays text."""

import json
import re
import secrets
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property, partial
from typing import Any

from trt_sampler.common import checks
from trt_sampler.common.extras import import_extra

Messages = Sequence[Mapping[str, Any]]

THINKING_TAGS = (
    ("<think>", "</think>"),
    ("[THINK]", "[/THINK]"),
    ("<seed:think>", "</seed:think>"),
    ("<mm:think>", "</mm:think>"),
    ("<|START_THINKING|>", "<|END_THINKING|>"),
    ("<|channel>", "<channel|>"),
    ("<|plamo:begin_think:plamo|>", "<|plamo:end_think:plamo|>"),
)
TOOL_CALL_TAG = re.compile(r"[<\[].*(tool.?call|START_ACTION)", re.IGNORECASE)  # <tool_call>, [TOOL_CALLS] and others
_ROLE = re.compile(r"[\w .-]+")  # some templates build a control token's name from it
_CHARACTERS_PER_TOKEN = 8  # more than most text has, so that a prompt that fits is tokenised once
_TOKENS_NEAR_A_CUT = 1024  # far more than a cut in the text can add


def tokenize_up_to(limit: int | None, text: str, tokenize: Callable[[str], list[int]]) -> list[int]:
    """All ids, or more than `limit` of them. Tries ever longer beginnings, since a token may be of any length."""
    enough = len(text) if limit is None else limit + _TOKENS_NEAR_A_CUT
    size = _CHARACTERS_PER_TOKEN * enough
    while True:
        ids = tokenize(text[:size])
        if size >= len(text) or len(ids) > enough:
            return ids
        size *= 2


class ChatTemplate:
    """A tokenizer's template.

    `controls` has, by name, the ids of the tokens that give a conversation its structure: the special tokens, the
    thinking and tool-call tags, and the other added tokens that the template writes.

    While the template runs, a stand-in takes the place of each such name in the messages. Then names and stand-ins
    change places, and the text is read by a tokenizer that knows the control tokens by their stand-ins alone.
    """

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer, self._source = tokenizer, str(tokenizer.chat_template)
        self.controls = dict(zip(tokenizer.all_special_tokens, tokenizer.all_special_ids, strict=True))
        added = tokenizer.added_tokens_decoder
        self.controls |= {token.content: id_ for id_, token in added.items() if self._is_control(token)}
        self.controls.pop("", None)
        self._control_ids = set(self.controls.values()) - {tokenizer.unk_token_id}
        self._secret = secret = str(secrets.randbits(96))  # digits, which no filter of a template changes
        self._stand_ins = {name: f"{secret}{id_:07}" for name, id_ in self.controls.items()}
        self._swapped = self._stand_ins | {stand_in: name for name, stand_in in self._stand_ins.items()}
        names = map(re.escape, sorted(self.controls, key=len, reverse=True))
        self._name = re.compile("|".join([*names, secret + "[0-9]{7}"]))

    def encode(self, messages: Messages, limit: int | None = None) -> list[int]:
        listed = checks.items("messages", messages)
        if not listed or not all(isinstance(message, Mapping) for message in listed):
            raise checks.wrong_type("messages", messages, "a list of objects with a role and a content")
        plain = [self._checked(f"messages[{index}]", message) for index, message in enumerate(listed)]
        if not self._tokenizer.chat_template:
            raise ValueError("messages need a chat template, and this model has none: give a prompt")
        try:
            escaped = list(map(self._escaped_message, plain))
            text = self._tokenizer.apply_chat_template(escaped, add_generation_prompt=True, tokenize=False)
        except Exception as error:  # a template is the model's own program, and may raise anything
            raise ValueError(f"the chat template refused the messages: {checks.one_line(str(error))}") from error
        checks.utf8("the conversation", text)
        if escaped == plain:
            ids = tokenize_up_to(limit, text, partial(self._tokenizer.encode, add_special_tokens=False, verbose=False))
            # A tokenizer's normaliser can make a name out of other characters, such as full-width ones.
            if sum(id_ in self._control_ids for id_ in ids) <= len(self._name.findall(text)):
                return ids
        return tokenize_up_to(limit, self._swap(text), self._tokenize_with_stand_ins)

    @cached_property
    def turn_id(self) -> int | None:
        """The control token that follows the last message, and so lies between all messages and the answer."""
        with suppress(Exception):  # there is no template, or it wants more than one message
            message = {"role": "user", "content": self._secret}
            text = self._tokenizer.apply_chat_template([message], add_generation_prompt=True, tokenize=False)
            return self.controls[self._name.findall(text.rpartition(self._secret)[2])[0]]
        return None

    def _is_control(self, token: Any) -> bool:
        name = token.content
        is_tag = any(name in pair for pair in THINKING_TAGS) or TOOL_CALL_TAG.match(name)
        return bool(token.special or is_tag or (name.startswith(("<", "[")) and name in self._source))

    def _checked(self, name: str, message: Mapping[str, Any]) -> dict[str, Any]:
        """A message of OpenAI's API in the form that templates expect."""
        fields = {key: value for key, value in message.items() if value is not None}
        role, content = fields.get("role"), fields.get("content", "" if fields.get("tool_calls") else None)
        if not (isinstance(role, str) and _ROLE.fullmatch(role)):
            raise checks.wrong_type(f"{name}.role", role, 'a word such as "user"')
        if isinstance(content, list):
            texts = [part.get("text") if isinstance(part, Mapping) else None for part in content]
            if not all(isinstance(text, str) for text in texts):
                raise checks.wrong_type(f"{name}.content", content, "a string, or parts that are all text")
            content = "\n".join(map(str, texts))
        checks.utf8(f"{name}.content", content)
        if "tool_calls" in fields:
            fields["tool_calls"] = list(map(_parsed_call, checks.items(f"{name}.tool_calls", fields["tool_calls"])))
        if role == "developer" and role not in self._source:
            fields["role"] = "system"
        return fields | {"content": content}

    def _escaped_message(self, message: dict[str, Any]) -> dict[str, Any]:
        """An earlier answer keeps the tags of its tool calls and its finished thought, which templates look for."""
        escaped, content = self._escaped(message), message["content"]
        if message["role"] == "assistant":
            thought_end = max(content.rfind(end) for _, end in THINKING_TAGS)

            def escape(found: re.Match[str]) -> str:
                is_thought = found.start() <= thought_end and any(found[0] in pair for pair in THINKING_TAGS)
                return found[0] if is_thought or TOOL_CALL_TAG.match(found[0]) else self._swapped[found[0]]

            escaped["content"] = self._name.sub(escape, content)
        return escaped

    def _escaped(self, value: Any) -> Any:
        if isinstance(value, Mapping):
            return {self._escaped(key): self._escaped(item) for key, item in value.items()}
        if isinstance(value, list):
            return list(map(self._escaped, value))
        return self._swap(value) if isinstance(value, str) else value

    def _swap(self, text: str) -> str:
        return self._name.sub(lambda found: self._swapped[found[0]], text)

    def _tokenize_with_stand_ins(self, text: str) -> list[int]:
        backend, real_ids = self._stand_in_tokenizer
        ids: list[int] = []
        for id_ in backend.encode(text, add_special_tokens=False).ids:
            if id_ in self._control_ids and id_ not in real_ids:  # a Unigram model has the name among its pieces
                ids += (token.id for letter in backend.id_to_token(id_) for token in backend.model.tokenize(letter))
            else:
                ids.append(real_ids.get(id_, id_))
        return ids

    @cached_property
    def _stand_in_tokenizer(self) -> tuple[Any, dict[int, int]]:
        """It numbers the added tokens anew, so it comes with their real ids."""
        original = getattr(self._tokenizer, "backend_tokenizer", None)
        if original is None:
            raise ValueError("a message spells a control token, and only a fast tokenizer can keep that as text")
        tokenizers = import_extra("tokenizers", extra="transformers")
        backend = tokenizers.Tokenizer(original.model)
        backend.normalizer, backend.pre_tokenizer = original.normalizer, original.pre_tokenizer
        added = original.get_added_tokens_decoder()
        for id_, token in added.items():
            if stand_in := self._stand_ins.get(token.content):
                added[id_] = tokenizers.AddedToken(stand_in, lstrip=token.lstrip, rstrip=token.rstrip, normalized=False)
        backend.add_tokens(list(added.values()))
        return backend, {backend.token_to_id(token.content): id_ for id_, token in added.items()}


def _parsed_call(call: Any) -> Any:
    """OpenAI's clients send a call's arguments as a string of JSON, and templates expect the object."""
    with suppress(KeyError, RecursionError, TypeError, ValueError):
        return {**call, "function": {**call["function"], "arguments": json.loads(call["function"]["arguments"])}}
    return call
