"""Turns results into a Markdown table, and into a summary short enough for a terminal."""

from collections import Counter, defaultdict
from dataclasses import replace
from statistics import geometric_mean

from tests.benchmarks.grid import MAIN_VARIANT, MAIN_VOCAB
from tests.benchmarks.peers import family
from tests.benchmarks.results import Result, ratio
from tests.benchmarks.rows import ONE_HARD_ROW
from tests.benchmarks.workloads import HISTORY, WORKLOADS

SUMMARY_CHARACTERS = 9000


def markdown(setup, results, targets, comparisons=()):
    parts = [f"{_setup_line(setup)}\n\n`{setup['command']}`"]
    main = _variant(results, MAIN_VARIANT)
    for vocab in sorted({cell.vocab for cell in main}):
        cells = {cell: result for cell, result in main.items() if cell.vocab == vocab}
        parts.append(f"### Vocabulary {vocab:,}: real bf16 rows, in a graph")
        parts.append("Microseconds: **this sampler** / the fastest peer, with the speed-up. A beam is one row.")
        for beams in (False, True):
            if some := {c: r for c, r in cells.items() if (WORKLOADS[c.workload].width > 1) == beams}:
                floors = {c.batch: _number(r.floor) for c, r in some.items() if WORKLOADS[c.workload].nodes == 1}
                parts.append(_by_batch(some, _against_peer, {"one read of the logits": floors}))
    for mode, title in (("graph", "By the length of the history"), ("head", "Behind an LM head")):
        cells = {c: r for c, r in results.items() if c.variant[:3] == ("real", "bf16", mode) and c.vocab == MAIN_VOCAB}
        names = {cell.workload for cell in cells if cell.variant != MAIN_VARIANT}
        if cells := {cell: result for cell, result in cells.items() if cell.workload in names}:
            parts += [f"### {title}", _by_batch(cells, _against_peer, by_history=True)]
    for comparison in comparisons:
        parts += [f"### {comparison.title}", table(comparison.header, comparison.rows)]
    if others := _other_variants(results):
        parts.append("### Hard rows, fp32 and eager calls")
        parts.append(
            "Speed-up over the fastest peer: the geometric mean over the cells, and the least. "
            "`hot` is temperature 2. For one hard row: the most that it multiplies the easy batch's time by."
        )
        columns = list(dict.fromkeys(column for row in others.values() for column in row))
        parts.append(table(["workload", *columns], [[n, *(r.get(c, "") for c in columns)] for n, r in others.items()]))
    for mode in ("graph", "eager"):
        cells = _variant(results, ("real", "bf16", mode, HISTORY))
        if cells := {c: r for c, r in cells.items() if r.flashinfer_backend and c.vocab == MAIN_VOCAB}:
            parts.append(f'### `backend="flashinfer"`, vocabulary {MAIN_VOCAB:,}, {mode}: microseconds')
            parts.append(_by_batch(cells, lambda result: _number(result.flashinfer_backend)))
    parts.append("### Targets")
    parts.append("\n".join(f"- {target.line(most=8)}" for target in targets))
    if problems := _problems(setup, results, comparisons):
        parts += ["### Problems", "\n".join(f"- {problem}" for problem in problems)]
    return "\n\n".join(parts) + "\n"


def summary(setup, results, targets, comparisons=()):
    """Under SUMMARY_CHARACTERS, and ends with the targets. What has no room is left to the files."""
    head = [_setup_line(setup), *_problems(setup, results, comparisons)[:6], "us (speed-up) at each batch:"]
    measured = [target for target in targets if target.measured]
    tail = ["Targets:", *(target.line(most=5) for target in measured)]
    if len(measured) < len(targets):
        tail.append(f"{len(targets) - len(measured)} more were not measured")
    series = defaultdict(list)
    for cell in sorted(results, key=lambda cell: (cell.variant != MAIN_VARIANT, cell.vocab != MAIN_VOCAB)):
        result, (workload, vocab, batch, *variant) = results[cell], str(cell).split()
        gain = f"({result.speedup:.1f})" if result.speedup else ""
        series[" ".join([workload, vocab, *variant])].append(f"{batch[1:]}:{_number(result.ours)}{gain}")
    room, lines = SUMMARY_CHARACTERS - len("\n".join([*head, *tail])) - 10, []
    for name, figures in series.items():
        line = " ".join([name, *figures])
        room -= len(line) + 1
        if room < 0:
            lines.append("...")
            break
        lines.append(line)
    return "\n".join([*head, *lines, *tail])


def _setup_line(setup):
    versions = ", ".join(f"{name} {version}" for name, version in setup["versions"].items())
    borrowed = " The peers' figures are from an earlier run." if setup["borrowed_peers"] else ""
    return f"{setup['hardware']}; {versions}. {setup['cells']} cells in {setup['seconds']:.0f} s.{borrowed}"


def _problems(setup, results, comparisons):
    """Ours first, and one line for each cause."""
    first, counts = {}, Counter()
    for cell, result in results.items():
        for name, message in result.errors.items():
            key = name, message[:24]
            first.setdefault(key, f"{cell}: {message}")
            counts[key] += 1
    failures = [
        f"{k[0]} failed in {counts[k]} cells, as in {first[k]}" for k in sorted(first, key=lambda k: k[0] != "ours")
    ]
    failures += [f"{name} failed: {why}" for each in comparisons for name, why in each.errors.items()]
    stopped = [f"stopped early: {setup['stopped']}"] if setup["stopped"] else []
    return [*stopped, *failures, *(f"{name} is absent: {why}" for name, why in setup["absent"].items())]


def _variant(results, variant):
    return {cell: result for cell, result in results.items() if cell.variant == variant}


def _other_variants(results):
    figures = defaultdict(list)
    for cell, result in results.items():
        figure = result.speedup
        if cell.rows in ONE_HARD_ROW:
            figure = ratio(result.ours, results.get(replace(cell, rows="real"), Result()).ours)
        if figure and cell.variant != MAIN_VARIANT and cell.history == HISTORY and cell.mode != "head":
            figures[cell.workload, cell.variant].append(figure)
    rows = defaultdict(dict)
    for (workload, variant), values in figures.items():
        column = " ".join(part for part in variant if part not in MAIN_VARIANT)
        rows[WORKLOADS[workload].title][column] = (
            f"{max(values):.1f}x" if variant[0] in ONE_HARD_ROW else f"{geometric_mean(values):.1f} ({min(values):.1f})"
        )
    return rows


def _against_peer(result):
    if not result.speedup:
        return f"**{_number(result.ours)}**"
    peer = family(result.fastest_peer)
    return f"**{_number(result.ours)}** / {_number(result.peer)} {peer}, {result.speedup:.1f}x"


def _by_batch(cells, show, first_rows=None, by_history=False):
    rows = defaultdict(dict, first_rows or {})
    for cell, result in cells.items():
        workload = WORKLOADS[cell.workload]
        history = f"; {cell.history:,} tokens" if by_history and workload.has_history else ""
        rows[workload.title + history][cell.batch] = show(result)
    batches = sorted({cell.batch for cell in cells})
    return table(["batch", *batches], [[name, *(row.get(b, "") for b in batches)] for name, row in rows.items()])


def table(header, rows):
    return "\n".join(f"| {' | '.join(map(str, row))} |" for row in (header, ["---"] * len(header), *rows))


def _number(value):
    return "failed" if value is None else f"{value:.1f}" if value < 100 else f"{value:.0f}"
