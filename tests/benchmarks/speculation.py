"""What drawing the drafts gains, on the logits of a real target and drafter. Writes speculation.jsonl.

vllm:     tokens a second and a step in vLLM, with an EAGLE head on a target of Llama 3.1 8B's shape.
fit:      tokens a step once the scale is fitted to a drafter whose logits are halved, or doubled.
launches: the time to draw a draft and to verify a step's, and the drafts' memory.

Each way is an engine in a process of its own, since its graphs hold the draw. Three start together and take turns,
and each needs 22 GiB of the GPU or more.

default:   vLLM as it comes, with greedy drafts.
best:      vLLM with probabilistic drafts and the block rule.
verifying: the plug-in, with vLLM's greedy drafts.
ours:      the plug-in as it comes.

A figure's error is the standard error of its tokens a step. It exits with 1 if a target is missed, or a way fails.
"""

import json
import multiprocessing
import os
import sys
import time
import traceback
from pathlib import Path
from statistics import geometric_mean, mean

from tests.benchmarks import pairs, speculation_alone
from tests.benchmarks.options import make_parser, parse
from tests.benchmarks.results import hardware
from tests.benchmarks.timing import Timer

SAMPLED = {
    "T 1, top-p 0.95": {"temperature": 1.0, "top_p": 0.95},
    "T 0.6, top-k 20, top-p 0.95": {"temperature": 0.6, "top_k": 20, "top_p": 0.95},
    "T 1, top-k 20, top-p 0.95, presence 1.5": {
        "temperature": 1.0,
        "top_k": 20,
        "top_p": 0.95,
        "presence_penalty": 1.5,
    },
}
GREEDY = {"greedy": {"temperature": 0.0}}
TARGET_DRAFTS = 3  # the targets in vLLM are for so many
# Against each way: the least geometric mean of our gain, and the least gain in any cell. 2% is within a cell's error.
LEAST_GAINS = {"default": (1.30, 1.10), "best": (1.10, 1.00), "verifying": (0.99, 0.98)}
LEAST_REQUESTS = 6  # of a sampled cell, in rounds if its batch is smaller
MOST_DRAFT_BYTES = 8e6
PATIENCE = 400  # seconds for an engine's answer. A first import can take minutes
_DEFAULTS = {
    "cuda": {"batches": [1, 32, 128], "tokens": [256, 128], "entries": 8192, "training": 2000, "trials": 4},
    "cpu": {"batches": [6], "tokens": [4, 4], "entries": 4, "training": 24, "trials": 1},
}
_VOCAB_SIZES = {"cuda": 128_256, "cpu": 512}


class Report:
    def __init__(self, file, device):
        self._file, self._machine, self.has_failed = file, hardware(device), False
        print(self._machine, flush=True)

    def line(self, text, **record):
        print(text, flush=True)
        print(json.dumps({"machine": self._machine, **record}), file=self._file, flush=True)

    def target(self, text, is_met):
        self.has_failed |= not is_met
        self.line(f"{'met' if is_met else 'MISSED'}: {text}", target=text, met=is_met)


class Engine:
    """A process that imports vLLM at once, starts its engine when told to, and then measures what it is sent."""

    def __init__(self, way, drafts, options):
        self.name, self.is_started, self.is_alive = f"{way} with {drafts} drafts", False, True
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs, way, drafts, options))
        self._process.start()
        theirs.close()

    def send(self, message):
        if self._process.is_alive():
            self._pipe.send(message)

    def receive(self, report):
        """None if the engine has failed, now or before."""
        if not self.is_alive:
            return None
        try:
            answer = self._pipe.recv() if self._pipe.poll(PATIENCE) else f"no answer in {PATIENCE} s"
        except (EOFError, ConnectionError):
            answer = "its process ended"
        if isinstance(answer, str):
            report.target(f"{self.name} runs, but: {answer[-1500:]}", False)
            self.stop()
            return None
        return answer

    def stop(self):
        self.is_alive = False
        self._process.kill()
        self._process.join()


def _serve(pipe, way, drafts, options):
    """Sends a dict for each message, or the text of an error."""
    with (options.out / "speculation.log").open("a") as log:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(log.fileno(), stream.fileno())
    try:
        from tests.benchmarks import speculation_engine as engine

        requests, tokens = pipe.recv(), options.tokens[options.drafts.index(drafts)]
        is_small = options.device == "cpu"
        with engine.running(way, drafts, options.device, options.pairs, options.batches, tokens, is_small) as llm:
            engine.warm_up(llm, requests, max(options.batches), tokens)
            pipe.send({})
            while True:
                settings, batch, rounds = pipe.recv()
                pipe.send(engine.measure(llm, settings, batch, tokens, rounds))
    except Exception:
        pipe.send(traceback.format_exc())


def in_vllm(options, report):
    """At most three engines fit on the GPU, so those of one comparison make way for those of the next."""
    plan = []
    for drafts in options.drafts:
        plan.append((drafts, ("default", "best", "ours"), SAMPLED))
        if drafts == TARGET_DRAFTS:
            plan.append((drafts, ("default", "verifying", "ours"), GREEDY))
    deadline = time.monotonic() + options.budget
    keys = dict.fromkeys((way, drafts) for drafts, ways, _ in plan for way in ways)
    engines = {key: Engine(*key, options) for key in keys}
    try:
        for drafts, ways, requests in plan:
            wanted, start = {way: engines[way, drafts] for way in ways}, time.monotonic()
            for engine in engines.values():
                if engine.is_started and engine not in wanted.values():
                    engine.stop()
            new = [engine for engine in wanted.values() if not engine.is_started]
            for engine in new:
                engine.is_started = True
                engine.send([*requests.values(), *GREEDY.values()])
            for engine in new:
                engine.receive(report)
            print(
                f"{drafts} drafts, started in {time.monotonic() - start:.0f} s. Tokens a second (a step):", flush=True
            )
            cells = []
            for name, batch in ((name, batch) for batch in options.batches[::-1] for name in requests):
                if time.monotonic() > deadline:
                    report.target(f"every cell is measured within {options.budget:g} s", False)
                    return
                cells.append(_measure_cell(wanted, drafts, name, batch, report))
            summarise(cells, drafts, ways[:-1] if requests is SAMPLED else ["verifying"], report)
    finally:
        for engine in engines.values():
            engine.stop()


def _measure_cell(engines, drafts, name, batch, report):
    rounds, cell = -(-LEAST_REQUESTS // batch) if name in SAMPLED else 1, {}
    for way, engine in engines.items():
        engine.send(((SAMPLED | GREEDY)[name], batch, rounds))
        if (result := engine.receive(report)) is not None:
            cell[way] = result
    figures = [f"{way} {each['tokens_a_second']:,.0f} ({each['tokens_a_step']:.2f})" for way, each in cell.items()]
    error = max((each["error"] for each in cell.values()), default=0)
    text = f"  {name} | batch {batch} | {' | '.join(figures)} | error {error:.1%}"
    report.line(text, part="vllm", drafts=drafts, request=name, batch=batch, **cell)
    return {way: each["tokens_a_second"] for way, each in cell.items()}


def summarise(cells, drafts, others, report):
    for way in others:
        if not (gains := [cell["ours"] / cell[way] for cell in cells if {"ours", way} <= cell.keys()]):
            continue
        found = geometric_mean(gains), min(gains)
        text = f"{drafts} drafts, ours over {way}: {found[0]:.3f}x as a geometric mean, and {found[1]:.3f}x at least"
        if drafts == TARGET_DRAFTS:
            least = LEAST_GAINS[way]
            report.target(f"{text} (wanted {least[0]}x and {least[1]}x)", found[0] >= least[0] and found[1] >= least[1])
        else:
            report.line(text, part="vllm", drafts=drafts, over=way, gains=gains)


def fit(options, report):
    """The recording does not follow the tokens drawn, which makes a penalty's figures rough. So it leaves those out."""
    replays, sizes = _replays(options), {name: getattr(options, name) for name in ("entries", "training", "trials")}
    for name in (name for name, settings in SAMPLED.items() if "presence_penalty" not in settings):
        for factor in (0.5, 2.0):
            found = speculation_alone.fit(replays, SAMPLED[name], factor, drafts=TARGET_DRAFTS, **sizes)
            fitted, fixed, greedy = found["fitted"], found["fixed"], found["greedy"]
            best = max(fixed, key=fixed.get)
            text = (
                f"{name} | logits x {factor:g} | fitted {mean(fitted):.3f} ({min(fitted):.3f} to {max(fitted):.3f})"
                f" | best fixed {fixed[best]:.3f} at {best:.2f} | unscaled {fixed[1]:.3f} | greedy {greedy:.3f}"
            )
            report.line(text, part="fit", request=name, factor=factor, **found)
            is_met = min(fitted) >= max(0.98 * fixed[best], greedy)
            report.target("every trial is within 2% of the best fixed scale, and ahead of greedy drafts", is_met)


def launches(options, report):
    replays, timer = _replays(options), Timer(options.device)
    for name, settings in (SAMPLED | GREEDY).items():
        for batch in options.batches:
            times = speculation_alone.launches(replays, settings, batch, TARGET_DRAFTS, timer)
            text = " | ".join(f"{what} {microseconds:.1f}" for what, microseconds in times.items())
            report.line(f"{name} | batch {batch} | us: {text}", part="launches", request=name, batch=batch, **times)
    if options.device == "cuda":
        size = speculation_alone.draft_bytes(_VOCAB_SIZES["cuda"], 1024, 7)
        report.target(f"7 drafts of 1,024 requests take {size / 1e6:.2f} MB (at most 8)", size <= MOST_DRAFT_BYTES)


def _replays(options):
    return [pairs.Replay(options.pairs, role, _VOCAB_SIZES[options.device], options.device) for role in pairs.MODELS]


PARTS = {"vllm": in_vllm, "fit": fit, "launches": launches}  # vLLM comes first, while this process holds no GPU memory


def main(argv):
    parser = make_parser(__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--pairs", type=Path, default=pairs.PATH, help="the recording, which is made if it is missing")
    parser.add_argument("--drafts", nargs="+", type=int, default=[TARGET_DRAFTS, 7], help="in vLLM; 3 and 7 by default")
    parser.add_argument("--tokens", nargs="+", type=int, help="of a request, for each --drafts; 256 and 128 by default")
    parser.add_argument("--batches", nargs="+", type=int, help="1, 32 and 128 by default")
    parser.add_argument("--training", type=int, help="the drafts that a fit sees; 2,000 by default")
    parser.add_argument("--trials", type=int, help="of a fit; 4 by default")
    parser.add_argument("--entries", type=int, help="that measure a scale; 8,192 by default")
    options = parse(parser, argv)
    for name, default in _DEFAULTS[options.device].items():
        if getattr(options, name) is None:
            setattr(options, name, default)
    if len(options.tokens) < len(options.drafts):
        parser.error("--tokens needs a number for each of --drafts")
    options.pairs = pairs.recorded(options.pairs).resolve()
    with (options.out / "speculation.jsonl").open("a") as file:
        report = Report(file, options.device)
        for name in (name for name in PARTS if name in options.parts):
            PARTS[name](options, report)
    return int(report.has_failed)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
