"""Draws the two plots of docs/performance.md from that page's own tables: python -m tests.benchmarks.figures"""

import itertools
import re
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

DOCS = Path(__file__).parents[2] / "docs"
OURS, PEER, DEFAULT = "#d62728", "#1f77b4", "#999999"
STEPS = ("top-k 50, top-p", "top-p", "temperature", "penalties, top-k 50, top-p, 5 logprobs")


def table(header):
    """The rows of the page's first table whose first cell is this."""
    lines = (DOCS / "performance.md").read_text().split(f"\n| {header} |", 1)[1].splitlines()[2:]
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in itertools.takewhile(bool, lines)]


def numbers(cell):
    return [float(number.replace(",", "")) for number in re.findall(r"\d[\d,.]*\d|\d", cell)]


def speculation():
    figure = Figure(figsize=(10, 3.4), layout="constrained")
    for axes, engine in zip(figure.subplots(1, 2, sharey=True), ("vLLM", "SGLang"), strict=True):
        rows = table(engine)
        for shift, column, label, color in (
            (-0.2, 3, "the engine's best options", PEER),
            (0.2, 4, "trt_sampler", OURS),
        ):
            gains = [numbers(row[column])[0] / numbers(row[2])[0] for row in rows]
            axes.bar([at + shift for at in range(len(rows))], gains, 0.4, label=label, color=color)
        axes.axhline(1, color=DEFAULT, label="the engine's default")
        axes.set_xticks(range(len(rows)), [row[1] for row in rows])
        requests = axes.secondary_xaxis(-0.1)
        requests.set_xticks(
            range(1, len(rows), 3), [row[0].replace(", top-p", ",\ntop-p") for row in rows[::3]], size=8
        )
        requests.tick_params(length=0)
        requests.spines["bottom"].set_visible(False)
        axes.set_title(f"{engine}, by batch and request")
    figure.axes[0].set_ylabel("tokens a second, relative")
    figure.axes[1].legend(frameon=False)
    return figure


def step():
    figure, rows = Figure(figsize=(10, 2.8), layout="constrained"), {row[0]: row[1:] for row in table("batch")}
    batches = [1, 32, 256, 1024]
    for axes, name in zip(figure.subplots(1, len(STEPS), sharey=True), STEPS, strict=True):
        axes.loglog(batches, [numbers(cell)[1] for cell in rows[name]], "s-", color=PEER, label="fastest peer")
        axes.loglog(batches, [numbers(cell)[0] for cell in rows[name]], "o-", color=OURS, label="trt_sampler")
        axes.loglog(batches, list(map(float, rows["one read of the logits"])), "--", color=DEFAULT, label="one read")
        axes.set_xticks(batches, map(str, batches))
        axes.minorticks_off()
        axes.set_title(name, size=9)
        axes.set_xlabel("batch")
    figure.axes[0].set_ylabel("microseconds")
    figure.axes[0].legend(frameon=False, fontsize=8)
    return figure


if __name__ == "__main__":
    matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "trt_sampler"})
    for draw in (speculation, step):
        draw().savefig(DOCS / f"{draw.__name__}.svg", metadata={"Date": None})
