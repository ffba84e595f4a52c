"""`detect`: tests a text, or each text in a file of records, for the watermark."""

import argparse
import os
from collections.abc import Mapping
from dataclasses import asdict
from functools import cached_property
from typing import Any

from trt_sampler.cli import json_lines, records, terminal
from trt_sampler.common import checks
from trt_sampler.executor import load_tokenizer
from trt_sampler.features import SETTINGS
from trt_sampler.integrations import watermark_key
from trt_sampler.integrations.params.source import lookup
from trt_sampler.watermark import detect


def run(args: argparse.Namespace) -> int:
    """The exit status says whether all texts could be tested, and not what was found."""
    detector = _Detector(args)
    if args.input is not None:
        return _test_records(detector, args.input)
    if args.text is not None and os.path.isfile(args.text):
        raise ValueError(f"{args.text} is a file: give it as --text-file, or as --input if it holds records")
    text = json_lines.read_text(args.text_file) if args.text is None else args.text
    result = detector.test(detector.tokenize(text))
    if not result["num_scored"]:
        raise ValueError(f"the text is too short to test: it needs more than {args.watermark_context} tokens")
    terminal.answer(records.dumps(result) if args.json else _verdict(result))
    return 0


class _Detector:
    def __init__(self, args: argparse.Namespace) -> None:
        given = args.watermark_key
        self._key = watermark_key.from_environment() if given is None else watermark_key.parse("--watermark-key", given)
        self._context = SETTINGS["watermark_context"].check("--watermark-context", args.watermark_context)
        self._threshold = checks.real("--threshold", args.threshold, 0, 1)
        self._model = args.model
        self._seen: set[Any] = set()
        self._results: dict[tuple[int, ...], dict[str, Any]] = {}

    def tokenize(self, text: Any) -> list[int]:
        checks.utf8("the text", text)
        return self._tokenizer.encode(text, add_special_tokens=False, verbose=False)

    def test(self, token_ids: Any) -> dict[str, Any]:
        """What texts share has one score, so it counts in the first alone. A text that comes again keeps its result."""
        ids = checks.integers("token_ids", token_ids)
        if ids not in self._results:
            found = detect(ids, key=self._key, context=self._context, seen=self._seen)
            self._results[ids] = {"marked": found.p_value < self._threshold, **asdict(found)}
        return self._results[ids]

    @cached_property
    def _tokenizer(self) -> Any:
        terminal.note(f"loading the tokenizer of {self._model}, which must be the one that wrote the text")
        return load_tokenizer(self._model)


def _verdict(result: Mapping[str, Any]) -> str:
    p_value = f"{result['p_value']:.2g}" if result["p_value"] else f"1e{result['log10_p_value']:.0f}"
    return f"{'marked' if result['marked'] else 'no mark found'}: p = {p_value} over {result['num_scored']} tokens"


def _test_records(detector: _Detector, path: str) -> int:
    verdicts, failed = [], 0
    for number, row in json_lines.read_rows(path, "records"):
        result: dict[str, Any] = {"line": number}
        try:
            record = json_lines.parse(row, '{"text": "Hello"}')
            result |= {name: record[name] for name in ("id", "custom_id") if record.get(name) is not None}
            result["outputs"] = [detector.test(_token_ids(detector, output)) for output in _outputs(record)]
            verdicts += [output["marked"] for output in result["outputs"]]
        except (RecursionError, ValueError) as error:
            result["error"], failed = str(error), failed + 1
            terminal.note(f"{path}, line {number}: {error}")
        terminal.answer(records.dumps(result))
    terminal.note(f"found the mark in {sum(verdicts)} of {len(verdicts)} texts")
    return int(failed > 0)


def _outputs(record: Mapping[str, Any]) -> list[Any]:
    """Those of `generate`, the choices of an OpenAI response or batch result, or else the record itself."""
    response = lookup(lookup(record, "response"), "body")
    for holder, name in ((record, "outputs"), (record, "choices"), (response, "choices")):
        if (outputs := lookup(holder, name)) is not None:
            return checks.items(name, outputs)
    return [record]


def _token_ids(detector: _Detector, output: Any) -> Any:
    """Ids go before text, since tokenising a text again may split it otherwise."""
    if (token_ids := lookup(output, "token_ids")) is not None:
        return token_ids
    for text in (lookup(output, "text"), lookup(lookup(output, "message"), "content")):
        if text is not None:
            return detector.tokenize(text)
    raise ValueError('there is nothing to test: a record, or each of its "outputs", needs "token_ids" or "text"')
