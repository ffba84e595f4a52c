"""Which cells a run measures."""

from dataclasses import dataclass
from itertools import product

from tests.benchmarks.rows import DTYPES, HARD_ROWS, ONE_HARD_ROW, ROWS
from tests.benchmarks.workloads import HISTORY, WORKLOADS

BATCHES = (1, 8, 32, 128, 256, 1024)
VOCABS = (32_000, 128_256, 248_320)
MODES = ("graph", "eager", "head")
HISTORIES = (HISTORY, 32_000, 128_000)
SETTINGS_HISTORY = 8000
MAIN_VOCAB = 128_256
MAIN_VARIANT = ("real", "bf16", "graph", HISTORY)
SPARSE_BATCHES = (1, 32, 256, 1024)
SERVING_BATCHES = (1, 32, 256)
MOST_WITH_DRAFTS = 256

SAMPLED = ("temperature", "top-k-50", "top-k-1000", "top-p", "min-p", "penalties")
SEARCHING = ("ngram", "dry")
_COMPARED = ("penalties-top-k", "penalties", "penalties-top-p", "top-k-50", "logprobs", "top-p")
_VARIED = ("greedy", *SAMPLED, "verify", "beams-4")

_MAIN = {
    "workloads": WORKLOADS,
    "vocabs": (MAIN_VOCAB,),
    "histories": (HISTORY,),
    "rows": ("real",),
    "dtypes": ("bf16",),
    "modes": ("graph",),
    "batches": BATCHES,
}
_FULL = {"vocabs": VOCABS, "histories": HISTORIES, "rows": ROWS, "dtypes": DTYPES, "modes": MODES}
# How each group's axes differ from the main one's.
GROUPS = {
    "sampled": {"workloads": SAMPLED, "batches": SPARSE_BATCHES},
    "history": {"workloads": _COMPARED, "histories": HISTORIES, "batches": SERVING_BATCHES},
    "searches": {"workloads": SEARCHING, "histories": HISTORIES[::2], "batches": SERVING_BATCHES},
    "head": {"workloads": _COMPARED, "histories": HISTORIES[::2], "modes": ("head",), "batches": SERVING_BATCHES},
    "rl": {"workloads": ("processed", "rl", "top-p"), "batches": SPARSE_BATCHES},
    "main": {},
    "hard": {"workloads": _VARIED, "rows": ("real", *HARD_ROWS, *ONE_HARD_ROW), "batches": SERVING_BATCHES},
    "vocabs": {"workloads": _VARIED, "vocabs": VOCABS, "batches": SPARSE_BATCHES},
    "fp32": {"workloads": _VARIED, "dtypes": ("fp32",), "batches": SPARSE_BATCHES},
    "eager": {"workloads": _VARIED, "modes": ("eager",), "batches": SPARSE_BATCHES},
}
DEFAULT_GROUPS = ("sampled", "history", "searches", "head", "rl", "main", "hard")


@dataclass(frozen=True)
class Cell:
    """`batch` counts slots: a beam is one, and so is a sequence with its drafts. Few workloads have a history."""

    workload: str
    vocab: int
    batch: int
    rows: str = "real"
    dtype: str = "bf16"
    mode: str = "graph"
    history: int = HISTORY

    @property
    def variant(self):
        return self.rows, self.dtype, self.mode, self.history

    @property
    def departures(self):
        """How it differs from the main variant, in words."""
        return [part if isinstance(part, str) else f"h{part}" for part in self.variant if part not in MAIN_VARIANT]

    @property
    def requests(self):
        """Cells that agree in this share a sampler."""
        return self.workload, self.vocab, self.history

    def __str__(self):
        return " ".join([self.workload, f"{self.vocab // 1000}k", f"b{self.batch}", *self.departures])


def select(groups=DEFAULT_GROUPS, *, full=False, **axes):
    """The cells in running order. `full` widens every axis, and one that is named replaces that of each group."""
    named = {axis: values for axis, values in axes.items() if values}
    by_sampler = {}
    for group in groups:
        chosen = _MAIN | GROUPS[group] | (_FULL if full else {}) | named
        for name, vocab, history, kind, dtype, mode, batch in product(*chosen.values()):
            workload = WORKLOADS[name]
            size = -(-batch // workload.width) * workload.width
            cell = Cell(name, vocab, size, kind, dtype, mode, history if workload.has_history else HISTORY)
            too_large = workload.acceptance and batch > MOST_WITH_DRAFTS and not full and "batches" not in named
            if _makes_sense(cell) and not too_large:
                by_sampler.setdefault(cell.requests, {})[cell] = None
    return [cell for cells in by_sampler.values() for cell in cells]


def _makes_sense(cell):
    return not (
        (cell.rows == "hot" and not WORKLOADS[cell.workload].draws)
        or (cell.batch == 1 and (cell.rows in ONE_HARD_ROW or cell.workload == "mixed"))
        or (cell.mode == "head" and cell.dtype != "bf16")
    )
