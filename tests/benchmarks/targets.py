"""The speed targets, and whether a run meets them."""

import json
from dataclasses import asdict, dataclass, field, replace
from itertools import product
from statistics import geometric_mean

from tests.benchmarks.grid import MAIN_VOCAB, SPARSE_BATCHES, VOCABS, Cell, select
from tests.benchmarks.results import Result, ratio
from tests.benchmarks.rows import HARD_ROWS, ONE_HARD_ROW
from tests.benchmarks.workloads import WORKLOADS

LARGE_VOCABS = VOCABS[1:]
MEAN_OF = ("temperature", "top-k-50", "top-k-1000", "top-p", "min-p", "penalties", "verify")
FLOOR_LIMITS = {
    "greedy": 1.2,
    "temperature": 1.2,
    "min-p": 1.2,
    "top-k-50": 1.2,
    "top-p": 1.6,
    "penalties": 1.6,
    "top-k-1000": 2.2,
}
TIE_MICROSECONDS = 1.0


@dataclass
class Target:
    """`figures` holds (label, value, limit). A value is None where it was not measured."""

    title: str
    at_least: bool
    figures: list = field(default_factory=list)

    @property
    def measured(self):
        """Worst first."""
        found = [figure for figure in self.figures if figure[1] is not None]
        return sorted(found, key=lambda figure: figure[1] / figure[2], reverse=not self.at_least)

    @property
    def missed(self):
        return [f for f in self.measured if (f[1] < f[2] if self.at_least else f[1] > f[2])]

    @property
    def verdict(self):
        measured, total = len(self.measured), len(self.figures)
        if self.missed:
            return f"MISSED in {len(self.missed)} of {measured}"
        if not measured:
            return "not measured"
        return "met" if measured == total else f"met in the {measured} of {total} measured"

    def line(self, most=None):
        """Lists the missed figures, or else the closest ones."""
        shown = self.missed[:most] or self.measured[:4]
        figures = "; ".join(f"{label} {value:.3g}" for label, value, _ in shown)
        more = "; ..." if len(shown) < len(self.missed or self.measured) else ""
        return f"{self.verdict}: {self.title}" + (f" [{figures}{more}]" if shown else "")


def save_targets(path, targets):
    path.write_text(json.dumps([asdict(target) for target in targets], indent=1))


def load_targets(path):
    return [Target(**target) for target in json.loads(path.read_text())]


def speed_targets(results):
    def at(cell):
        return results.get(cell, Result())

    def each(title, at_least, cells, value, limit):
        limits = limit if callable(limit) else lambda cell: limit
        return Target(title, at_least, [(str(cell), value(cell), limits(cell)) for cell in cells])

    def grid(workloads, batches, vocabs=(MAIN_VOCAB,)):
        return [Cell(*cell) for cell in product(workloads, vocabs, batches)]

    def speedup(cell):
        return at(cell).speedup

    def over_floor(cell):
        return at(cell).over_floor

    def over(**other):
        return lambda cell: ratio(at(cell).ours, at(replace(cell, **other)).ours)

    def tie(cell):
        may_tie = cell.batch <= 8 and cell.workload in ("greedy", "temperature") and at(cell).peer
        return at(cell).peer / (at(cell).peer + TIE_MICROSECONDS) if may_tie else 1

    def ahead(title, rows, mode):
        cells = [cell for cell in large if cell.rows in rows and cell.mode == mode]
        return each(f"speed-up >= 1 in every cell, {title}", True, cells, speedup, tie)

    def mean_speedup(vocab, batch):
        cells = [cell for cell in grid(MEAN_OF, [batch], [vocab]) if cell in large]
        speedups = [speedup(cell) for cell in cells]
        return None if None in speedups else geometric_mean(speedups)

    large = dict.fromkeys(c for c in (*select(), *results) if c.vocab in LARGE_VOCABS and c.dtype == "bf16")
    beams = [c for c in large if WORKLOADS[c.workload].width > 1 and (c.rows, c.mode) == ("real", "graph")]
    return [
        each(
            "top-k 50 with top-p, speed-up >= 3 at batch 1 and 32, >= 8 at 256 and 1024",
            True,
            grid(["top-k-50"], SPARSE_BATCHES),
            speedup,
            lambda cell: 3 if cell.batch <= 32 else 8,
        ),
        each("top-k 50 with top-p at batch 1, <= 6 us", False, grid(["top-k-50"], [1]), lambda c: at(c).ours, 6),
        each("penalties with logprobs, speed-up >= 12", True, grid(["penalties"], SPARSE_BATCHES), speedup, 12),
        each(
            "penalties with logprobs, <= 1.5x the batch without",
            False,
            grid(["penalties"], SPARSE_BATCHES),
            over(workload="top-k-50"),
            1.5,
        ),
        each(
            "verifying 3 drafts, speed-up >= 10",
            True,
            grid(["verify", "verify-strict", "verify-block"], [1, 32, 256]),
            speedup,
            10,
        ),
        each(
            "beams, >= 4x torch's log_softmax, add and topk",
            True,
            beams,
            lambda cell: ratio(at(cell).peers.get("torch"), at(cell).ours),
            4,
        ),
        each(
            "beams from 256 rows up, <= 2x the floor",
            False,
            [c for c in beams if c.batch >= 256],
            over_floor,
            2,
        ),
        ahead("real rows", ["real"], "graph"),
        ahead("hard rows", HARD_ROWS, "graph"),
        ahead("eager", ["real", *HARD_ROWS], "eager"),
        Target(
            "geometric mean of the speed-ups, >= 8",
            True,
            [(f"{v // 1000}k b{b}", mean_speedup(v, b), 8) for v, b in product(LARGE_VOCABS, SPARSE_BATCHES)],
        ),
        each(
            "<= 1.2x the floor at batch 1024 (top-p, penalties 1.6x; top-k 1000 2.2x), a fifth more at 256",
            False,
            grid(FLOOR_LIMITS, [256, 1024], LARGE_VOCABS),
            over_floor,
            lambda cell: FLOOR_LIMITS[cell.workload] * (1.2 if cell.batch == 256 else 1),
        ),
        each(
            "one hard row, <= 2x the easy batch",
            False,
            [cell for cell in large if cell.rows in ONE_HARD_ROW and cell.mode == "graph"],
            over(rows="real"),
            2,
        ),
    ]
