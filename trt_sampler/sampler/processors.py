"""Runs users' logits processors, on the rows that have one."""

import math

import numpy as np
import torch
from torch import Tensor

from trt_sampler.common.transfer import upload
from trt_sampler.request import Request
from trt_sampler.sampler.batch import Plan
from trt_sampler.step import StepInputs


def attach_processed_rows(batch: StepInputs, plan: Plan, vocab_size: int) -> dict[int, str]:
    """Fills in `batch`'s processed rows, and returns a message for each entry whose processor raised.

    Such a row becomes NaN, so the device decides whether it matters: a dead beam's or a rejected draft's does not.
    """
    chosen = [at for at, request in enumerate(plan.requests) if request._processors and request.num_rows]
    if not chosen:
        return {}
    device = batch.logits.device
    processed = torch.empty(
        sum(plan.requests[at].num_rows for at in chosen), vocab_size, dtype=torch.float32, device=device
    )
    places = np.full(plan.num_rows, -1)
    failures: dict[int, str] = {}
    place = 0
    for at in chosen:
        request = plan.requests[at]
        for index, prefix in enumerate(request.row_prefixes()):
            row = plan.first_rows[at] + index
            places[row] = place
            try:
                processed[place] = _process(request, prefix, batch.logits[row, :vocab_size])
            except Exception as error:  # whatever user code raises must end its own request alone
                processed[place] = math.nan
                entry = plan.first_entries[at] + (index if request._drafts is None else 0)
                failures.setdefault(entry, f"a logits processor raised {type(error).__name__}: {error}")
            place += 1
    batch.processed_logits, batch.processed_rows = processed, upload(places, device)
    return failures


def _process(request: Request, prefix: list[int], raw: Tensor) -> Tensor:
    row = raw.detach().to(torch.float32, copy=True)
    if request.params.use_beam_search:
        row = row.log_softmax(-1)
    for processor in request._processors:
        row = processor(prefix.copy(), row)
        if not isinstance(row, Tensor) or row.shape != raw.shape:
            found = list(row.shape) if isinstance(row, Tensor) else type(row).__name__
            raise TypeError(f"it must return the row, a tensor of shape {list(raw.shape)}, but returned {found}")
    return row.detach()
