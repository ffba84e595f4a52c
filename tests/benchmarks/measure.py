"""Checks and times cells. What fails is recorded, and the run goes on."""

from functools import cache, partial
from itertools import groupby

import torch

from tests.benchmarks import peers
from tests.benchmarks.check import Checker
from tests.benchmarks.grid import SPARSE_BATCHES
from tests.benchmarks.ours import Subject, require_running
from tests.benchmarks.results import Result
from tests.benchmarks.rows import ONE_HARD_ROW, TEMPERATURES, Rows
from tests.benchmarks.timing import Timer, describe
from tests.benchmarks.workloads import WORKLOADS


class Bench:
    """`earlier` holds another run's results, whose peers then stand in for this run's."""

    def __init__(self, logits_path, device, *, only_ours=False, full=False, earlier=None):
        self._only_ours, self._full, self._earlier = only_ours, full, earlier
        self._timer = Timer(device)
        self._rows = cache(partial(Rows, logits_path, device=device))
        self._floors = {}

    def measure(self, cells):
        """Yields each cell with its result. Raises RuntimeError only once the CUDA context is lost."""
        for (name, vocab), run in groupby(cells, lambda cell: (cell.workload, cell.vocab)):
            group, workload, rows = list(run), WORKLOADS[name], self._rows(vocab)
            subject = cache(partial(Subject, workload, rows, max(cell.batch for cell in group)))
            checker = cache(partial(Checker, workload, rows))
            for cell in group:
                yield cell, self._measure(cell, subject, checker(TEMPERATURES.get(cell.rows)))
            self._timer.trim()

    def _measure(self, cell, subject, checker):
        workload, rows, result = WORKLOADS[cell.workload], self._rows(cell.vocab), Result()
        inputs, temperature = (
            rows.inputs(workload, cell.rows, cell.batch, cell.dtype),
            TEMPERATURES.get(cell.rows),
        )

        def attempt(name, action, *args):
            try:
                return action(*args)
            except Exception as error:
                result.errors[name] = describe(error)
                try:
                    self._timer.release()  # a failed capture spoils its pool
                except RuntimeError as lost:
                    raise RuntimeError(f"{cell}: {name} left the GPU unusable: {describe(error)}") from lost
                return None

        def ours(backend):
            ready = subject(temperature=temperature, backend=backend)
            checker.check(cell, ready, inputs)
            step, out = ready.prepare(inputs)
            time = self._time(step, cell.mode, ready.reset)
            require_running(out)
            return time

        result.ours = attempt("ours", ours, "auto")
        result.floor = attempt("floor", self._floor, inputs.logits)
        if self._earlier is not None:
            result.peers = self._earlier.get(cell, Result()).peers
        elif not self._only_ours and cell.rows not in ONE_HARD_ROW:
            if workload.plain and (self._full or (cell.rows == "real" and cell.batch in SPARSE_BATCHES)):
                result.flashinfer_backend = attempt("flashinfer backend", ours, "flashinfer")
            routes = attempt("peers", peers.routes, workload, inputs, rows.histories, temperature) or {}
            for name, call in routes.items():
                if time := attempt(name, self._time, call, cell.mode):
                    result.peers[name] = time
        return result

    def _time(self, *args):
        return round(self._timer.microseconds(*args), 2)

    def _floor(self, logits):
        key = logits.shape, logits.dtype
        if key not in self._floors:
            if logits.is_cuda:
                from tests.benchmarks.floor import POLICIES, read_once  # Triton comes only with CUDA builds of torch

                self._floors[key] = min(self._time(read_once(logits, policy)) for policy in POLICIES)
            else:
                self._floors[key] = self._time(partial(torch.amax, logits))
        return self._floors[key]
