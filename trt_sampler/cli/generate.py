"""`generate`: text from a prompt, or from a file of prompts."""

import argparse
import time

from trt_sampler.cli import batch, records, terminal
from trt_sampler.cli.request import CliRequest, from_flags
from trt_sampler.cli.session import Session
from trt_sampler.executor import Generation


def run(args: argparse.Namespace) -> int:
    flags = from_flags(args)
    if args.input is not None:
        return batch.run(args, flags)
    chosen = CliRequest.parse(flags)
    params = chosen.params
    as_json = args.json or params.wants_logprobs or params.return_entropy or params.prompt_logprobs is not None
    running = Session(args, [chosen])
    generation = running.submit(args.prompt, chosen)

    started = time.perf_counter()
    if as_json:
        running.executor.finish()
        terminal.answer(records.dumps(records.record(generation)))
    else:
        _print_text(running, generation)
    if failure := generation.error:
        raise ValueError(failure)
    terminal.note(_summary(generation, time.perf_counter() - started))
    running.report_drafts()
    return 0


def _print_text(running: Session, generation: Generation) -> None:
    if generation.request.params.n > 1:
        running.executor.finish()
        for number, completion in enumerate(generation.completions, 1):
            if completion.token_ids:
                score = "" if completion.score is None else f" (score {completion.score:.4f})"
                terminal.answer(f"--- {number}{score}\n{completion.text}")
        return
    printed = 0
    for _ in running.executor.run():
        terminal.answer(generation.text[printed:], end="")
        printed = len(generation.text)
    if printed:
        terminal.answer("")


def _summary(generation: Generation, seconds: float) -> str:
    completions, seed = generation.completions, records.drawn_with(generation)
    tokens = sum(len(completion.token_ids) for completion in completions)
    reasons = ", ".join(sorted({c.finish_reason.name.lower() for c in completions if c.finish_reason}))
    return f"{tokens} tokens in {seconds:.1f} s, ended by {reasons}" + ("" if seed is None else f", seed {seed}")
