"""Holds a step's results to the reference before it is timed. A wrong one raises AssertionError."""

import torch

from tests.benchmarks.ours import Subject, require_running
from tests.benchmarks.rows import Inputs
from tests.benchmarks.workloads import HISTORY, PERIOD
from trt_sampler.layout import BeamColumn


class Checker:
    """For one workload, vocabulary, temperature and history. The slow reference steps each kind of row only once."""

    def __init__(self, workload, rows, temperature, history=HISTORY):
        self._workload, self._rows, self._temperature, self._history = workload, rows, temperature, history
        self._entries = max(2, len(workload.kinds))
        self._reference = None
        self._expected = {}

    def check(self, cell, subject, inputs):
        subject.reset()
        step, out = subject.prepare(inputs)
        if self._workload.width > 1:
            self._check_beams(subject, step, out, inputs.logits)
        else:
            step()
            if subject.sampler.args.backend == "auto":
                self._check_tokens(cell, out)
            else:
                self._check_kept(out, inputs.logits)
        require_running(out)

    def _check_tokens(self, cell, out):
        """The first entries must equal the reference, and every later one its twin a period before."""
        expected, count = self._expect(cell.rows, cell.dtype), min(self._entries, cell.batch)
        name = "accepted_tokens" if self._workload.acceptance else "new_tokens"
        tokens = getattr(out, name).cpu()
        _require_equal("tokens", tokens[:count], getattr(expected, name)[:count])
        # The first entry may be a hard row among easy ones.
        _require_equal("tokens of equal rows", tokens[1 + PERIOD :], tokens[1:-PERIOD])
        for entry in range(count):
            settings = self._workload.settings(entry)
            if (top := settings.get("logprobs")) is not None:
                _require_equal("top ids", out.top_ids[entry, :top].cpu(), expected.top_ids[entry, :top])
                _require_close("logprob", out.logprobs[entry].cpu(), expected.logprobs[entry])
            if settings.get("return_entropy"):
                _require_close("entropy", out.entropies[entry].cpu(), expected.entropies[entry])
            if settings.get("return_kept_ids"):
                _require_equal("kept ids", out.kept_ids[entry].cpu(), expected.kept_ids[entry])

    def _expect(self, kind, dtype):
        if (kind, dtype) not in self._expected:
            workload = self._workload
            self._reference = self._reference or Subject(
                workload, self._rows, self._entries, history=self._history, temperature=self._temperature, device="cpu"
            )
            inputs = self._rows.inputs(workload, kind, self._entries, dtype)
            self._reference.reset()
            step, out = self._reference.prepare(Inputs(*(t if t is None else t.cpu() for t in vars(inputs).values())))
            step()
            self._expected[kind, dtype] = out
        return self._expected[kind, dtype]

    def _check_kept(self, out, logits):
        """FlashInfer has its own noise and keeps all ties, so a token need only reach the cut-off."""
        settings = self._workload.settings(0, self._temperature)
        row, token = logits[0].double().cpu(), int(out.new_tokens[0])
        ahead = row > row[token]
        mass_ahead = (row / settings["temperature"]).softmax(0)[ahead].sum()
        if ahead.sum() >= settings["top_k"] if "top_k" in settings else mass_ahead > settings.get("top_p", 1.0) + 1e-3:
            raise AssertionError(f"token {token} is outside the kept set")

    def _check_beams(self, subject, step, out, logits):
        """Rounding may swap near-equal candidates, so this compares scores, with torch's."""
        width, sampler = self._workload.width, subject.sampler
        (before,) = sampler.core.table.read(subject.slots(len(logits)), "cumulative")
        step()
        totals = (logits.float().log_softmax(-1) + before[:, None]).view(-1, width * logits.shape[1])
        chosen = (out.parents.long() * logits.shape[1] + out.new_tokens).view(-1, width)
        if not bool(((chosen >= 0) & (chosen < totals.shape[1])).all()):
            raise AssertionError("a beam is dead, or has no valid parent")
        if bool((chosen.sort().values.diff() == 0).any()):
            raise AssertionError("two beams took the same candidate")
        best = totals.topk(width).values
        _require_close("chosen candidates", totals.gather(1, chosen), best)
        _require_close("beam scores", out.beams.view(torch.float32)[:, BeamColumn.CUMULATIVE].view(-1, width), best)


def _require_equal(what, found, expected):
    if not torch.equal(found, expected):
        at = (found != expected).nonzero()[0, 0].item()
        raise AssertionError(f"wrong {what} at {at}: {found[at].tolist()}, not {expected[at].tolist()}")


def _require_close(what, found, expected):
    error = float((found - expected).abs().max())
    if not error < 1e-3:
        raise AssertionError(f"wrong {what}: off by {error:.3g}")
