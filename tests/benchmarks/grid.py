"""Which cells a run measures."""

from dataclasses import dataclass
from itertools import product

from tests.benchmarks.rows import DTYPES, HARD_ROWS, ONE_HARD_ROW, ROWS
from tests.benchmarks.workloads import WORKLOADS

BATCHES = (1, 8, 32, 128, 256, 1024)
VOCABS = (32_000, 128_256, 248_320)
MODES = ("graph", "eager")
MAIN_VOCAB = 128_256
MAIN_VARIANT = ("real", "bf16", "graph")
SPARSE_BATCHES = (1, 32, 256, 1024)


@dataclass(frozen=True)
class Cell:
    """`batch` counts slots: a beam is one, and so is a sequence with its drafts."""

    workload: str
    vocab: int
    batch: int
    rows: str = "real"
    dtype: str = "bf16"
    mode: str = "graph"

    @property
    def variant(self):
        return self.rows, self.dtype, self.mode

    def __str__(self):
        unusual = [part for part in self.variant if part not in MAIN_VARIANT]
        return " ".join([self.workload, f"{self.vocab // 1000}k", f"b{self.batch}", *unusual])


def select(*, workloads=None, vocabs=None, batches=None, rows=None, dtypes=None, modes=None, full=False):
    """The cells in running order. Without `full`, an axis that is not named is thinned out."""
    cells, named = {}, {*(rows or ()), *(dtypes or ()), *(modes or ())}
    for name, vocab, kind, dtype, mode, batch in product(
        workloads or WORKLOADS,
        vocabs or VOCABS,
        rows or ROWS,
        dtypes or DTYPES,
        modes or MODES,
        batches or BATCHES,
    ):
        workload = WORKLOADS[name]
        cell = Cell(name, vocab, -(-batch // workload.width) * workload.width, kind, dtype, mode)
        if (kind == "hot" and not workload.draws) or (cell.batch == 1 and (kind in ONE_HARD_ROW or name == "mixed")):
            continue
        departures = {part for part in cell.variant if part not in MAIN_VARIANT}
        thin = (
            len(departures - named) > (0 if named else 1)
            or (not batches and workload.acceptance and batch > 256)
            or (not batches and departures and batch not in SPARSE_BATCHES)
            or (not vocabs and departures and vocab not in _vocabs_for(kind))
        )
        if full or not thin:
            cells[cell] = None
    return list(cells)


def _vocabs_for(kind):
    return VOCABS[1:] if kind in HARD_ROWS + ONE_HARD_ROW else (MAIN_VOCAB,)
