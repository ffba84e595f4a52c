"""The speed targets, and whether a run meets them."""

import json
from dataclasses import asdict, dataclass, field, replace
from itertools import product
from statistics import geometric_mean

from tests.benchmarks.grid import (
    HISTORIES,
    MAIN_VOCAB,
    SAMPLED,
    SEARCHING,
    SERVING_BATCHES,
    SPARSE_BATCHES,
    VOCABS,
    Cell,
    select,
)
from tests.benchmarks.results import Result, ratio
from tests.benchmarks.rows import HARD_ROWS, ONE_HARD_ROW
from tests.benchmarks.workloads import HISTORY, WORKLOADS

LARGE_VOCABS = VOCABS[1:]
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
BEHIND_MICROSECONDS = 0.5
NOISE_SHARE, NOISE_MICROSECONDS = 0.03, 0.3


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


def no_slower(results, before):
    figures = [
        (str(cell), ratio(results[cell].ours, old.ours), 1 + max(NOISE_SHARE, NOISE_MICROSECONDS / old.ours))
        for cell, old in before.items()
        if cell in results and old.ours
    ]
    return Target(f"no cell slower than before, by {NOISE_SHARE:.0%} or {NOISE_MICROSECONDS} us", False, figures)


def speed_targets(results):
    def at(cell):
        return results.get(cell, Result())

    def each(title, at_least, cells, value, limit):
        limits = limit if callable(limit) else lambda cell: limit
        return Target(title, at_least, [(str(cell), value(cell), limits(cell)) for cell in cells])

    def grid(workloads, batches, vocabs=(MAIN_VOCAB,), histories=(HISTORY,), mode="graph"):
        return [Cell(*cell, mode=mode, history=h) for *cell, h in product(workloads, vocabs, batches, histories)]

    def by_batch(*limits):
        return lambda cell: limits[SERVING_BATCHES.index(cell.batch)]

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
        cells = [cell for cell in cells if WORKLOADS[cell.workload].has_peers]
        return each(f"speed-up >= 1 in every cell, {title}", True, cells, speedup, tie)

    def behind(cell):
        return None if speedup(cell) is None else at(cell).ours - at(cell).peer

    sampled, without_penalties = grid(SAMPLED, SPARSE_BATCHES), over(workload="top-k-50", history=HISTORY)
    speedups, from_32 = [speedup(cell) for cell in sampled], SERVING_BATCHES[1:]
    large = dict.fromkeys(c for c in (*select(), *results) if c.vocab in LARGE_VOCABS and c.dtype == "bf16")
    beams = [c for c in large if WORKLOADS[c.workload].width > 1 and (c.rows, c.mode) == ("real", "graph")]
    return [
        each(
            "penalties with top-k, <= 1.3x their time at the shortest history",
            False,
            grid(["penalties-top-k", "penalties"], SERVING_BATCHES, histories=HISTORIES[1:]),
            over(history=HISTORY),
            1.3,
        ),
        each(
            "penalties with top-k, <= 1.6x the step without, from batch 32",
            False,
            grid(["penalties-top-k"], from_32, histories=HISTORIES),
            without_penalties,
            1.6,
        ),
        each(
            "the same with 5 logprobs, <= 2x the step without either, warm or behind a head",
            False,
            grid(["penalties"], from_32, histories=HISTORIES)
            + grid(["penalties"], from_32, histories=HISTORIES[::2], mode="head"),
            without_penalties,
            2,
        ),
        each(
            "penalties with top-p alone, speed-up >= 1.5, 3 and 8 at batch 1, 32 and 256, at every history",
            True,
            grid(["penalties-top-p"], SERVING_BATCHES, histories=HISTORIES),
            speedup,
            by_batch(1.5, 3, 8),
        ),
        each(
            "penalties with temperature alone, speed-up >= 1, 2.5 and 10 at those batches",
            True,
            grid(["penalties-temperature"], SERVING_BATCHES),
            speedup,
            by_batch(1, 2.5, 10),
        ),
        each(
            "greedy and temperature, speed-up >= 1 at batch 1", True, grid(["greedy", "temperature"], [1]), speedup, 1
        ),
        each(
            "a grammar that allows few tokens, no slower than none",
            False,
            grid(["grammar"], SERVING_BATCHES),
            over(workload="top-k-50"),
            1,
        ),
        each(
            "an n-gram ban or DRY, <= 1.5x its time at the shortest history",
            False,
            grid(SEARCHING, SERVING_BATCHES, histories=HISTORIES[-1:]),
            over(history=HISTORY),
            1.5,
        ),
        Target(
            "the six sampled workloads at four batches, geometric mean of the speed-ups >= 7.5",
            True,
            [("mean", None if None in speedups else geometric_mean(speedups), 7.5)],
        ),
        each(f"none of those more than {BEHIND_MICROSECONDS} us behind", False, sampled, behind, BEHIND_MICROSECONDS),
        each("a processed logprob, <= 1.6x the floor", False, grid(["processed"], [256, 1024]), over_floor, 1.6),
        each("the RL row, <= 1.5x the floor at batch 1024", False, grid(["rl"], [1024]), over_floor, 1.5),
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
        each(
            "<= 1.2x the floor at batch 1024 (top-p, penalties 1.6x; top-k 1000 2.2x), a fifth more at 256",
            False,
            [cell for cell in grid(FLOOR_LIMITS, [256, 1024], LARGE_VOCABS) if cell in large],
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
