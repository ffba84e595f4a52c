"""Times this sampler beside torch, FlashInfer, Cake, vLLM's and tokenspeed's kernels, and one read of the logits.

Our tokens are checked before they are timed. Writes results.json, results.md and results.png, and exits
with 1 if a cell of ours failed. Where `tests.benchmarks.host` has written to the same folder, its targets
are listed too. Rows: real; flat; tied; hot (temperature 2); clustered (best tokens at low ids); one-flat and
one-tied (one hard row among real ones). Modes: graph; eager; head (in a graph, behind an LM head).

Groups: sampled (the six workloads of the geometric mean); history (penalties at each length); searches (DRY and an
n-gram ban likewise); head; rl; main (every workload); hard; worst (one costly request in a plain batch); settings (each
setting beside the step without it); and, only if named, vocabs, fp32 and eager. An axis that is named replaces that of
each group.
"""

import os
import shlex
import sys
import time
from importlib import metadata, util
from pathlib import Path

from tests.benchmarks import comparison, grid, peers, report, results
from tests.benchmarks.measure import Bench
from tests.benchmarks.options import make_parser, parse
from tests.benchmarks.precompile import precompile
from tests.benchmarks.rows import DTYPES, ROWS
from tests.benchmarks.settings import Settings
from tests.benchmarks.targets import Target, load_targets, no_slower, speed_targets
from tests.benchmarks.timing import describe
from tests.benchmarks.workloads import WORKLOADS
from tests.benchmarks.worst import Worst

AXES = {
    "workloads": WORKLOADS,
    "rows": ROWS,
    "dtypes": DTYPES,
    "modes": grid.MODES,
    "batches": None,
    "vocabs": None,
    "histories": None,
}
COMPARISONS = ("worst", "settings")
DEFAULT_GROUPS = (*COMPARISONS, *grid.DEFAULT_GROUPS)
SAVE_SECONDS = 5
HOST_NOT_RUN = Target("those of `python -m tests.benchmarks.host`, run with the same --out", False)


def main(argv):
    parser = make_parser(__doc__)
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("--logits", type=Path, help="real rows, from `python -m tests.benchmarks.capture`")
    source.add_argument("--report", type=Path, help="write the report of this results.json, with no GPU")
    parser.add_argument("--groups", nargs="+", choices=(*grid.GROUPS, *COMPARISONS))
    parser.add_argument("--cases", nargs="+", default=(), help="of worst and settings: parts of the names to run")
    parser.add_argument("--check-worst", action="store_true", help="hold the worst requests' tokens to the reference")
    parser.add_argument("--before", type=Path, help="an earlier results.json of this GPU, that no cell may fall behind")
    for axis, choices in AXES.items():
        parser.add_argument(f"--{axis}", nargs="+", choices=choices, type=str if choices else int)
    parser.add_argument(
        "--full", action="store_true", help="every combination of vocabulary, history, rows, dtype and mode"
    )
    parser.add_argument("--only-ours", action="store_true", help="time no peer")
    parser.add_argument("--peers-from", type=Path, help="for tuning: take the peers' times from this results.json")
    parser.add_argument("--compile-jobs", type=int, default=min(len(os.sched_getaffinity(0)), 15))
    options = parse(parser, argv)

    setup, found = results.load(options.report) if options.report else _run(options, argv)
    folder = options.report.parent if options.report else options.out
    host, compared = folder / "host.json", comparison.load(folder / "comparisons.json")
    targets = speed_targets(found) + [target for each in compared for target in each.targets]
    targets += [no_slower(found, results.load(options.before)[1])] if options.before else []
    targets += load_targets(host) if host.exists() else [HOST_NOT_RUN]
    (options.out / "results.md").write_text(report.markdown(setup, found, targets, compared))
    (options.out / "targets.txt").write_text("".join(f"{target.line()}\n" for target in targets))
    print(report.summary(setup, found, targets, compared))
    if found and util.find_spec("matplotlib"):
        from tests.benchmarks.plot import plot

        plot(options.out / "results.png", setup, found)
    failed = any(result.ours is None for result in found.values()) or any(each.errors for each in compared)
    return int(not (found or compared) or failed or "Error" in setup["stopped"])


def _run(options, argv):
    start = saved = time.monotonic()
    axes = {axis: getattr(options, axis) for axis in AXES}
    groups = options.groups or (["main"] if options.full or any(axes.values()) else DEFAULT_GROUPS)
    cells = grid.select([group for group in groups if group in grid.GROUPS], full=options.full, **axes)
    earlier = results.load(options.peers_from)[1] if options.peers_from else None
    if options.device == "cuda" and not options.only_ours and earlier is None:
        precompile(cells, options.logits, options.compile_jobs)
        print(f"compiled the peers in {time.monotonic() - start:.0f} s", flush=True)
    setup = {
        "command": shlex.join(["python", "-m", "tests.benchmarks", *argv]),
        "hardware": results.hardware(options.device),
        "versions": _versions(),
        "borrowed_peers": earlier is not None,
        "stopped": "",
    }
    found, compared = {}, []

    def save():
        setup.update(cells=len(found), seconds=time.monotonic() - start, absent=peers.absent_peers())
        results.save(options.out / "results.json", setup, found)
        comparison.save(options.out / "comparisons.json", compared)

    bench = Bench(options.logits, options.device, only_ours=options.only_ours, full=options.full, earlier=earlier)

    def work():
        for group in COMPARISONS:
            if group in groups:
                run = _comparer(group, bench, options)
                compared.append(run.comparison)
                yield from run.measure(options.cases)
        for cell, result in bench.measure(cells):
            found[cell] = result
            if len(found) < len(cells):
                yield

    try:
        for _ in work():
            if time.monotonic() - start > options.budget:
                setup["stopped"] = f"out of time, with {len(cells) - len(found)} cells of the grid left"
                break
            if time.monotonic() - saved > SAVE_SECONDS:
                save()
                saved = time.monotonic()
    except RuntimeError as error:
        setup["stopped"] = describe(error)
    finally:
        save()
    return setup, found


def _comparer(group, bench, options):
    """Of the vocabularies and the histories it takes the largest that is named."""
    rows, batches = bench.rows(max(options.vocabs or [grid.MAIN_VOCAB])), options.batches or grid.SERVING_BATCHES
    if group == "settings":
        return Settings(rows, bench.timer, batches=batches, history=max(options.histories or [grid.SETTINGS_HISTORY]))
    history = max(options.histories or grid.HISTORIES)
    return Worst(rows, bench.timer, batch=max(batches), history=history, check=options.check_worst)


def _versions():
    wanted = {"flashinfer-python", "vllm", "tokenspeed-kernel", "triton"}
    found = ((name, package.version) for name in sorted(wanted) for package in [*metadata.distributions(name=name)][:1])
    return {name: version for name, version in found if version}


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
