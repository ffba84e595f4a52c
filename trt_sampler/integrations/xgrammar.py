"""Structured output: a JSON Schema, compiled by xgrammar, as a constraint for the executor."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from trt_sampler.common import checks
from trt_sampler.executor import Vocabulary
from trt_sampler.executor.loading import import_extra

_SOURCE_PLACE = re.compile(r"^\[[\d:]+\] \S+:\d+: ")  # the time and C++ line that start xgrammar's errors


class SchemaCompiler:
    """Compiles schemas for one vocabulary, and remembers them. Raises ImportError without xgrammar."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._xgrammar = import_extra("xgrammar")
        self._pieces = vocabulary.pieces
        self._compilers: dict[tuple[int, ...], Any] = {}

    def constraint(self, schema: Mapping[str, Any] | bool, end_ids: Sequence[int]) -> "GrammarConstraint":
        """For one request. Its text is JSON on one line, after which only `end_ids` are allowed."""
        if not isinstance(schema, Mapping | bool):
            raise checks.wrong_type("json_schema", schema, "a JSON object")
        if not end_ids:
            raise ValueError("json_schema needs an end token to finish with: set end_id, and not ignore_eos")
        checks.in_vocabulary("end_id", max(end_ids), len(self._pieces))
        try:
            # With free whitespace, a small model can pad until it runs out of tokens.
            grammar = self._compiler(tuple(end_ids)).compile_json_schema(json.dumps(schema), any_whitespace=False)
        except RuntimeError as error:
            cause = _SOURCE_PLACE.sub("", str(error).strip())
            raise ValueError(f"xgrammar cannot compile the JSON Schema: {cause}") from error
        return GrammarConstraint(self._xgrammar.GrammarMatcher(grammar), self._pieces)

    def _compiler(self, end_ids: tuple[int, ...]) -> Any:
        if end_ids not in self._compilers:
            # The executor's own bytes, so that the grammar and the text cannot disagree about a token.
            info = self._xgrammar.TokenizerInfo(self._pieces, stop_token_ids=list(end_ids))
            self._compilers[end_ids] = self._xgrammar.GrammarCompiler(info)
        return self._compilers[end_ids]


class GrammarConstraint:
    """An `xgrammar.GrammarMatcher` that follows whichever sample, beam or draft it is asked about."""

    def __init__(self, matcher: Any, pieces: Sequence[bytes]) -> None:
        self._matcher, self._pieces = matcher, pieces
        self._accepted: list[int] = []

    def restrict(self, output_ids: Sequence[int], row: np.ndarray) -> None:
        # Otherwise the row lies behind an end token or a banned draft, and is never drawn from.
        if self.follow(output_ids):
            allowed = torch.empty(1, len(row), dtype=torch.int32, device="cpu")
            self._matcher.fill_next_token_bitmask(allowed)
            row &= allowed.numpy()[0]

    def follow(self, output_ids: Sequence[int]) -> bool:
        """Moves the matcher behind these tokens. Returns whether the grammar can go on from there."""
        accepted, matcher = self._accepted, self._matcher
        pairs = enumerate(zip(accepted, output_ids, strict=False))
        shared = next((at for at, (old, new) in pairs if old != new), min(len(accepted), len(output_ids)))
        if shared < len(accepted):
            matcher.rollback(len(accepted) - shared)
            del accepted[shared:]
        for token in output_ids[shared:]:
            # xgrammar prints a warning when it is offered a special token, or any token after the end.
            if not self._pieces[token] or matcher.is_terminated() or not matcher.accept_token(token):
                return False
            accepted.append(token)
        return not matcher.is_terminated()
