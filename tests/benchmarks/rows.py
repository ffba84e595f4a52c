"""The benchmark's inputs, on the device: real logits from a file, and hard rows."""

from dataclasses import dataclass

import torch
from torch import Tensor

from tests.benchmarks.histories import make_histories
from tests.benchmarks.workloads import DRAFTS, HISTORY, PERIOD
from tests.cases import make_logits
from trt_sampler.common.bitmask import pack_bitmask

DTYPES = {"bf16": torch.bfloat16, "fp32": torch.float32}
HARD_ROWS = ("flat", "tied", "hot", "clustered")
ONE_HARD_ROW = ("one-flat", "one-tied")  # real rows but for the first
ROWS = ("real", *HARD_ROWS, *ONE_HARD_ROW)
TEMPERATURES = {"hot": 2.0}  # real rows, at this temperature


@dataclass
class Inputs:
    """One step's tensors. The drafter's are None without drafts."""

    logits: Tensor
    draft_ids: Tensor | None = None
    draft_probs: Tensor | None = None
    draft_logits: Tensor | None = None
    bitmask: Tensor | None = None


class Rows:
    """PERIOD rows of each kind at one vocabulary size, which a batch repeats in memory of its own.

    Without a path, generated rows stand in for real ones.
    """

    def __init__(self, path, vocab, device):
        self.vocab, self.device = vocab, torch.device(device)
        self._kinds, self._histories = {}, {}
        if path is not None:
            real = _resized(torch.load(path, map_location=self.device).float(), vocab, self._generator())
            self._kinds["real"] = real[(torch.arange(PERIOD, device=device) * 7 + 5) % len(real)]

    def histories(self, length=HISTORY):
        """int32 [PERIOD, length] on the host: a text for each real row."""
        if length not in self._histories:
            self._histories[length] = make_histories(self._base("real"), length)
        return self._histories[length]

    def logits(self, kind, count, dtype="bf16"):
        logits = self._repeated(self._base(kind).to(DTYPES[dtype]), count)
        if kind in ONE_HARD_ROW:
            logits[0] = self._base(kind.removeprefix("one-"))[0]
        return logits

    def inputs(self, workload, kind, batch, dtype):
        logits = self.logits(kind, batch * workload.nodes, dtype)
        if not workload.acceptance:
            return Inputs(logits, bitmask=self._bitmask(workload.allowed, batch) if workload.allowed else None)
        target = self._base(kind).view(-1, 1 + DRAFTS, self.vocab)
        target, rng = target[:, :DRAFTS], self._generator()
        drafter = target + 0.5 * torch.randn(target.shape, device=self.device, generator=rng)
        probs = (drafter / workload.settings(0, TEMPERATURES.get(kind))["temperature"]).softmax(-1)
        ids = (probs / torch.empty_like(probs).exponential_(generator=rng)).argmax(-1).int()
        return Inputs(logits, *(self._repeated(part, batch) for part in (ids, probs, drafter.bfloat16())))

    def _bitmask(self, allowed, count):
        """Each row allows its best token, and others at random."""
        scores = torch.rand(PERIOD, self.vocab, generator=torch.Generator().manual_seed(0))
        ids = scores.scatter_(1, self._base("real").argmax(1, keepdim=True).cpu(), 1).topk(allowed).indices
        is_allowed = torch.zeros_like(scores, dtype=torch.bool).scatter_(1, ids, True)
        words = torch.stack([torch.from_numpy(pack_bitmask(row)) for row in is_allowed.numpy()])
        return self._repeated(words.to(self.device), count)

    def _base(self, kind):
        pattern = "real" if kind in (*ONE_HARD_ROW, *TEMPERATURES) else kind
        if pattern not in self._kinds:
            self._kinds[pattern] = make_logits(pattern, PERIOD, self.vocab).to(self.device)
        return self._kinds[pattern]

    def _generator(self):
        return torch.Generator(self.device).manual_seed(0)

    def _repeated(self, rows, count):
        return rows.index_select(0, torch.arange(count, device=self.device) % len(rows))


def _resized(rows, vocab, rng):
    """Widens each row with draws from its lower half, then shuffles the columns and keeps `vocab` of them."""
    count, width = rows.shape
    picks = torch.randint(width // 2, (count, max(vocab - width, 0)), device=rows.device, generator=rng)
    wide = torch.cat([rows, rows.sort().values.gather(1, picks)], 1)
    wide = wide[:, wide.softmax(-1).amax(0).topk(vocab).indices.sort().values]  # drops the least likely
    return wide[:, torch.randperm(vocab, device=rows.device, generator=rng)]
