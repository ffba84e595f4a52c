"""Draws time against batch for each workload: real bf16 rows in a graph, at one vocabulary."""

from collections import defaultdict

from matplotlib.figure import Figure

from tests.benchmarks.grid import MAIN_VARIANT, MAIN_VOCAB
from tests.benchmarks.peers import family
from tests.benchmarks.workloads import WORKLOADS

COLUMNS = 4
STYLES = {
    "trt_sampler": {"color": "#d62728", "linewidth": 2.5, "marker": "o"},
    "flashinfer": {"color": "#1f77b4", "marker": "s"},
    "tokenspeed": {"color": "#8c564b", "marker": "P"},
    "cake": {"color": "#17becf", "marker": "D"},
    "vllm": {"color": "#2ca02c", "marker": "^"},
    "torch": {"color": "#9467bd", "marker": "v"},
    "one read": {"color": "gray", "linestyle": "--"},
}


def plot(path, setup, results):
    """Writes nothing for a run without such cells. Each peer is shown by its best route."""
    vocabs = {cell.vocab for cell in results if cell.variant == MAIN_VARIANT}
    if not vocabs:
        return
    vocab = MAIN_VOCAB if MAIN_VOCAB in vocabs else max(vocabs)
    panels = defaultdict(lambda: defaultdict(dict))
    for cell, result in results.items():
        if cell.variant == MAIN_VARIANT and cell.vocab == vocab:
            times = [(family(name), time) for name, time in result.peers.items()]
            for name, time in [("trt_sampler", result.ours), ("one read", result.floor), *times]:
                if time:
                    line = panels[cell.workload][name]
                    line[cell.batch] = min(time, line.get(cell.batch, time))
    height = -(-len(panels) // COLUMNS)
    figure, legend = Figure(figsize=(3.2 * COLUMNS, 2.6 * height + 0.8), layout="constrained"), {}
    for index, (workload, lines) in enumerate(panels.items(), 1):
        axes = figure.add_subplot(height, COLUMNS, index, title=WORKLOADS[workload].title)
        for name, line in lines.items():
            (legend[name],) = axes.loglog(*zip(*sorted(line.items()), strict=True), markersize=4, **STYLES[name])
        batches = sorted({batch for line in lines.values() for batch in line})
        axes.set_xticks(batches, map(str, batches), fontsize=8)
        axes.set_xticks([], minor=True)
        axes.grid(alpha=0.3)
    figure.suptitle(f"Microseconds a step by batch size, {vocab:,} bf16 logits a row. {setup['hardware']}")
    figure.legend(legend.values(), legend.keys(), loc="outside lower center", ncols=len(STYLES), frameon=False)
    figure.savefig(path, dpi=90)
