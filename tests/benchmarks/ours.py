"""This sampler as the benchmark runs it: `step`, with the requests' state on the device."""

from functools import partial

import torch

from tests.benchmarks.workloads import DRAFTS, HISTORY
from trt_sampler import StepInputs, TorchSampler

BEAM_LEAD_IN = 2  # steps before every beam is alive and has a history of its own
ROOM = 512  # for the tokens that the timed steps commit


class Subject:
    """A sampler full of one workload's requests. A smaller batch takes the first of them.

    Every step commits a token, so `reset` puts the state back.
    """

    def __init__(self, workload, rows, entries, *, history=HISTORY, temperature=None, backend="auto", device=None):
        self.workload = workload
        self.sampler = sampler = TorchSampler(
            TorchSampler.Args(
                vocab_size=rows.vocab,
                max_num_sequences=entries,
                max_seq_len=max(history + ROOM, TorchSampler.Args.max_seq_len),
                max_draft_len=DRAFTS if workload.acceptance else 0,
                max_beam_width=workload.width,
                acceptance=workload.acceptance or "auto",
                backend=backend,
                device=device or rows.device,
                seed=0,
            )
        )
        # The FlashInfer backend leaves seeded rows to the kernel.
        self._make_request = partial(
            workload.request, histories=rows.histories(history), temperature=temperature, seeded=backend == "auto"
        )
        self._requests = [self._added(entry) for entry in range(entries // workload.width)]
        self._slots = [slot for request in self._requests for slot in request.slots]
        self._stepped = 0  # the entries that may have moved on: those of the largest batch so far
        if workload.width > 1:
            step, _ = self.prepare(rows.inputs(workload, "real", entries, "bf16"))
            for _ in range(BEAM_LEAD_IN):
                step()
        self._start = None if workload.penalised else sampler.core.table.records.clone()

    def reset(self):
        """Penalties keep counts beside the tokens, so their requests are added again, into the same slots."""
        if self._start is not None:
            self.sampler.core.table.records.copy_(self._start)
            return
        for entry in range(self._stepped):
            self.sampler.cancel(self._requests[entry])
            self._requests[entry] = self._added(entry)
            assert self._requests[entry].slots == (self._slots[entry],)

    def slots(self, count):
        return torch.tensor(self._slots[:count], dtype=torch.int32, device=self.sampler.device)

    def prepare(self, inputs):
        """Returns a call that makes one step, and the outputs that it writes."""
        workload, sampler = self.workload, self.sampler
        size = len(inputs.logits) // workload.nodes
        batch = StepInputs(
            logits=inputs.logits,
            slots=self.slots(size),
            host_slots=self._slots[:size],
            bitmask=inputs.bitmask,
            draft_ids=inputs.draft_ids,
            draft_probs=None if workload.acceptance == "strict" else inputs.draft_probs,
        )
        out = sampler.make_outputs(size, num_drafts=workload.nodes - 1, scores=workload.uses("logprobs"))
        self._stepped = max(self._stepped, size)
        return lambda: sampler.step(batch, out), out

    def _added(self, entry):
        request = self._make_request(entry)
        self.sampler.add_request(request)
        return request


def require_running(out):
    """A slot that has finished is skipped, which would look fast."""
    idle = int(((out.counts == 0) | (out.finish_reasons != 0)).sum())
    if idle:
        raise AssertionError(f"{idle} of {len(out.counts)} entries finished or emitted nothing")
