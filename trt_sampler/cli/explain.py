"""`explain`: a table of the likeliest next tokens after each step of the pipeline."""

import argparse
import math
import sys
from collections.abc import Iterator

from torch import Tensor

from trt_sampler.cli import model, terminal
from trt_sampler.cli.request import CliRequest, from_flags
from trt_sampler.common import checks
from trt_sampler.executor import Executor
from trt_sampler.explain import MAX_TOP, Explanation, explain
from trt_sampler.integrations.xgrammar import SchemaCompiler
from trt_sampler.request import Request
from trt_sampler.text import StructuredAnswer, Vocabulary, build_bitmask, string_bans


def run(args: argparse.Namespace) -> int:
    chosen = CliRequest.parse(from_flags(args))
    checks.integer("--top", args.top, 1, MAX_TOP)
    checks.utf8("--after", args.after)
    target, tokenizer = model.load(args, args.model)
    executor = Executor(target, tokenizer, max_num_sequences=1)
    vocabulary, params = executor.vocabulary, executor.with_end_id(chosen.params_for(executor.vocabulary))
    limit = executor.model.max_length or sys.maxsize
    prompt_ids = model.encode(args, vocabulary, args.prompt, limit=limit)
    output_ids = vocabulary.tokenizer.encode(args.after, add_special_tokens=False)
    if not (length := len(prompt_ids) + len(output_ids)):
        raise ValueError("the text has no tokens, and the model needs one to continue")
    if length > limit:
        raise ValueError(f"the text has at least {length} tokens, and the model takes {limit}")

    explanation = explain(
        vocabulary.ban_unused(executor.model([prompt_ids + output_ids])[0]),
        prompt_ids,
        params,
        output_ids=output_ids,
        bitmasks=dict(_bitmasks(vocabulary, chosen, Request(prompt_ids, params), output_ids)),
        top=args.top,
    )
    terminal.answer(_table(explanation, vocabulary))
    if explanation.error:
        raise ValueError(explanation.error)
    return 0


def _bitmasks(
    vocabulary: Vocabulary, chosen: CliRequest, request: Request, output_ids: list[int]
) -> Iterator[tuple[str, Tensor]]:
    params = request.params
    constraints = string_bans(vocabulary, chosen.stop, chosen.bad, params.min_tokens)
    if chosen.json_schema is not None:
        grammar = SchemaCompiler(vocabulary).constraint(chosen.json_schema, params.end_ids)
        answer = StructuredAnswer(grammar, request, vocabulary)
        if not answer.follow(output_ids):
            raise ValueError("--after is not the beginning of any JSON that the schema allows")
        constraints["json_schema"] = answer
    for name, constraint in constraints.items():
        bitmask = build_bitmask([([constraint], output_ids)], len(vocabulary.pieces))
        assert bitmask is not None
        yield name, bitmask[0]


def _table(explanation: Explanation, vocabulary: Vocabulary) -> str:
    """A column of probabilities for each stage."""
    stages = explanation.stages
    rows = [["token", "id", *(stage.name for stage in stages), "result"]]
    for token in explanation.token_ids:
        remover = explanation.removed_by(token)
        result = f"removed by {remover}" if remover else "drawn" if token == explanation.drawn else "kept"
        cells = [_probability(stage.logprobs[token]) for stage in stages]
        rows.append([_label(vocabulary, token), str(token), *cells, result])
    rows.append(["tokens left", "", *(str(stage.num_kept) for stage in stages), ""])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = [
        "  ".join([label.ljust(widths[0]), *map(str.rjust, numbers, widths[1:]), result]).rstrip()
        for label, *numbers, result in rows
    ]
    return "\n".join(lines if explanation.seed is None else [*lines, f"seed {explanation.seed}"])


def _probability(logprob: float) -> str:
    probability = math.exp(logprob)
    return "-" if logprob == -math.inf else f"{probability:.4f}" if probability >= 1e-4 else f"{probability:.0e}"


def _label(vocabulary: Vocabulary, token: int) -> str:
    piece = vocabulary.pieces[token]
    if not piece:
        return vocabulary.tokenizer.convert_ids_to_tokens(token) or "(unused)"
    try:
        return repr(piece.decode())
    except UnicodeDecodeError:  # part of a character
        return repr(piece)
