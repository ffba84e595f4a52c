"""Checks and times cells. What fails is recorded, and the run goes on."""

from functools import cache, partial
from itertools import groupby

import torch

from tests.benchmarks import peers
from tests.benchmarks.check import Checker
from tests.benchmarks.grid import MAIN_VOCAB, SPARSE_BATCHES
from tests.benchmarks.head import Head
from tests.benchmarks.ours import Subject, require_running
from tests.benchmarks.results import Result
from tests.benchmarks.rows import ONE_HARD_ROW, TEMPERATURES, Rows
from tests.benchmarks.timing import Timer
from tests.benchmarks.workloads import WORKLOADS


class Bench:
    """`earlier` holds another run's results, whose peers then stand in for this run's."""

    def __init__(self, logits_path, device, *, only_ours=False, full=False, earlier=None):
        self._only_ours, self._full, self._earlier = only_ours, full, earlier
        self.timer = Timer(device)
        self.rows = cache(partial(Rows, logits_path, device=device))
        self._head = cache(partial(Head, device=device))
        self._floors = {}

    def measure(self, cells):
        """Yields each cell with its result. Raises RuntimeError only once the CUDA context is lost."""
        for (name, vocab, history), run in groupby(cells, lambda cell: cell.requests):
            group, workload, rows = list(run), WORKLOADS[name], self.rows(vocab)
            subject = cache(partial(Subject, workload, rows, max(cell.batch for cell in group), history=history))
            checker = cache(partial(Checker, workload, rows, history=history))
            for cell in group:
                yield cell, self._measure(cell, subject, checker(TEMPERATURES.get(cell.rows)))
            self.timer.trim()

    def _measure(self, cell, subject, checker):
        workload, rows, result = WORKLOADS[cell.workload], self.rows(cell.vocab), Result()
        inputs, temperature = (
            rows.inputs(workload, cell.rows, cell.batch, cell.dtype),
            TEMPERATURES.get(cell.rows),
        )

        def attempt(name, action, *args):
            with self.timer.guard(result.errors, name, cell):
                return action(*args)

        def timed(call, reset=None):
            if cell.mode == "head":
                return round(self.timer.added_microseconds(self._head(cell.vocab).writing(inputs.logits), call), 2)
            return self._time(call, cell.mode, reset or (lambda: None))

        def ours(backend):
            ready = subject(temperature=temperature, backend=backend)
            checker.check(cell, ready, inputs)
            step, out = ready.prepare(inputs)
            time = timed(step, None if workload.penalised else ready.reset)
            require_running(out)
            return time

        result.ours = attempt("ours", ours, "auto")
        result.floor = attempt("floor", self._floor, inputs.logits)
        if self._earlier is not None:
            result.peers = self._earlier.get(cell, Result()).peers
        elif not self._only_ours and cell.rows not in ONE_HARD_ROW:
            is_main = (cell.vocab, cell.rows) == (MAIN_VOCAB, "real") and cell.mode != "head"
            if workload.plain and (self._full or (is_main and cell.batch in SPARSE_BATCHES)):
                result.flashinfer_backend = attempt("flashinfer backend", ours, "flashinfer")
            histories = rows.histories(cell.history)
            routes = attempt("peers", peers.routes, workload, inputs, histories, temperature) or {}
            for name, call in routes.items():
                if time := attempt(name, timed, call):
                    result.peers[name] = time
        return result

    def _time(self, *args):
        return round(self.timer.microseconds(*args), 2)

    def _floor(self, logits):
        key = logits.shape, logits.dtype
        if key not in self._floors:
            if logits.is_cuda:
                from tests.benchmarks.floor import POLICIES, read_once  # Triton comes only with CUDA builds of torch

                self._floors[key] = min(self._time(read_once(logits, policy)) for policy in POLICIES)
            else:
                self._floors[key] = self._time(partial(torch.amax, logits))
        return self._floors[key]
