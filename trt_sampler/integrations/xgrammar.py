"""Structured output: a JSON Schema, compiled by xgrammar, as a constraint on the text."""

import json
import re
from bisect import insort
from collections.abc import Mapping, Sequence
from operator import itemgetter
from typing import Any

import numpy as np
import torch

from trt_sampler.common import checks
from trt_sampler.common.extras import import_extra
from trt_sampler.executor.prefixes import Tokens, nearest
from trt_sampler.integrations import json_schema
from trt_sampler.text import Vocabulary

_SOURCE_PLACE = re.compile(r"^\[[\d:]+\] \S+:\d+: ")  # the time and C++ line that start xgrammar's errors
# A grammar that accepts all of these accepts any JSON.
_EVERY_KIND = ("null", "true", "false", "-1.5e+300", '"?"', '[0, "", [{}]]', '{"?": [null], "": 0}')


class SchemaCompiler:
    """Compiles schemas for one vocabulary, and remembers them. Raises ImportError without xgrammar."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._xgrammar = import_extra("xgrammar")
        self._pieces = vocabulary.pieces
        self._compilers: dict[tuple[int, ...], Any] = {}

    def constraint(self, schema: Mapping[str, Any] | bool, end_ids: Sequence[int]) -> "GrammarConstraint":
        """For one request. Its text is JSON on one line, after which only `end_ids` are allowed.

        The schema may be inside OpenAI's `response_format`. Raises ValueError for one with a misspelt keyword, and
        for one that constrains nothing, unless it is `{}` or `True`.
        """
        schema = json_schema.unwrap(schema)
        if not isinstance(schema, Mapping | bool):
            raise checks.wrong_type("json_schema", schema, "a JSON object")
        json_schema.check_spelling(schema)
        if not (end_ids := checks.integers("end_ids", end_ids)):
            raise ValueError("json_schema needs an end token to finish with: set end_id, and not ignore_eos")
        checks.in_vocabulary("end_id", max(end_ids), len(self._pieces))
        try:
            # With free whitespace, a small model can pad until it runs out of tokens.
            grammar = self._compiler(end_ids).compile_json_schema(json.dumps(schema), any_whitespace=False)
        except RuntimeError as error:
            cause = _SOURCE_PLACE.sub("", str(error).strip())
            raise ValueError(f"xgrammar cannot compile the JSON Schema: {checks.one_line(cause)}") from error
        matcher = self._xgrammar.GrammarMatcher(grammar)
        if schema not in ({}, True) and all(_accepts(matcher.fork(), text) for text in _EVERY_KIND):
            raise ValueError(
                f"the JSON Schema constrains nothing, as xgrammar reads it: {checks.shown(schema)}. "
                'Give it a "type", or write {} for any JSON'
            )
        return GrammarConstraint(matcher, self._pieces, json_schema.Validator(schema))

    def _compiler(self, end_ids: tuple[int, ...]) -> Any:
        if end_ids not in self._compilers:
            # The vocabulary's own bytes, so that the grammar and the text cannot disagree about a token.
            info = self._xgrammar.TokenizerInfo(self._pieces, stop_token_ids=list(end_ids))
            self._compilers[end_ids] = self._xgrammar.GrammarCompiler(info)
        return self._compilers[end_ids]


def _accepts(matcher: Any, text: str) -> bool:
    """Whether the text is a whole value that the grammar allows, and not just the beginning of one."""
    return matcher.accept_string(text) and matcher.is_completed()


class GrammarConstraint:
    """Copies of an `xgrammar.GrammarMatcher` that follow the samples, beams and drafts that it is asked about."""

    def __init__(self, matcher: Any, pieces: Sequence[bytes], validator: json_schema.Validator) -> None:
        self._start, self._pieces, self._validator = matcher, pieces, validator
        self._followers: list[tuple[Tokens, Any]] = []  # matchers, sorted by the tokens that each has accepted
        self._last_length = 0

    def restrict(self, output_ids: Sequence[int], row: np.ndarray) -> None:
        # Otherwise the row lies behind an end token or a banned draft, and is never drawn from.
        if (matcher := self._behind(tuple(output_ids))) is not None:
            allowed = torch.empty(1, len(row), dtype=torch.int32, device="cpu")
            matcher.fill_next_token_bitmask(allowed)
            row &= allowed.numpy()[0]

    def follow(self, output_ids: Sequence[int]) -> bool:
        """Moves a matcher behind these tokens. Returns whether the grammar can go on from there."""
        return self._behind(tuple(output_ids)) is not None

    def fault(self, text: str) -> str | None:
        """How a finished text breaks the schema, if it does."""
        return self._validator.fault(text)

    def _behind(self, tokens: Tokens) -> Any:
        """A matcher that has accepted these tokens and can go on, or None."""
        matcher, count = self._take_nearest(tokens)
        # xgrammar prints a warning when it is offered a special token, or any token after the end.
        for token in tokens[count:]:
            if not self._pieces[token] or matcher.is_terminated() or not matcher.accept_token(token):
                break
            count += 1
        if len(tokens) != self._last_length:  # samples that have ended and beams that have died fall behind
            self._last_length = len(tokens)
            self._followers = [(path, each) for path, each in self._followers if len(path) >= len(tokens) - 1]
        insort(self._followers, (tokens[:count], matcher), key=itemgetter(0))
        return matcher if count == len(tokens) and not matcher.is_terminated() else None

    def _take_nearest(self, tokens: Tokens) -> tuple[Any, int]:
        """A matcher that nothing else holds, and how many of the tokens it has accepted."""
        if not self._followers:
            return self._start.fork(), 0
        at, shared = nearest(self._followers, tokens)
        path, matcher = self._followers[at]
        if shared == len(path):
            del self._followers[at]
            return matcher, shared
        matcher = matcher.fork()
        matcher.rollback(len(path) - shared)
        return matcher, shared
