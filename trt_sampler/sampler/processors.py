"""Runs users' logits processors, on the rows that have one."""

import math

import numpy as np
import torch
from torch import Tensor

from trt_sampler.common import checks
from trt_sampler.common.transfer import upload
from trt_sampler.request import Request
from trt_sampler.sampler.batch import Batch
from trt_sampler.step import SlotTable, StepInputs


def attach_processed_rows(inputs: StepInputs, batch: Batch, vocab_size: int) -> dict[int, str]:
    """Fills in `inputs`' processed rows, and returns a message for each entry whose processor raised.

    Such a row becomes NaN, so the device decides whether it matters: a dead beam's or a rejected draft's does not.
    """
    chosen = [at for at, request in enumerate(batch.requests) if request.logits_processors and request.num_rows]
    if not chosen:
        return {}
    device = inputs.logits.device
    processed = torch.empty(
        sum(batch.requests[at].num_rows for at in chosen), vocab_size, dtype=torch.float32, device=device
    )
    places = np.full(batch.num_rows, -1)
    failures: dict[int, str] = {}
    place = 0
    for at in chosen:
        request = batch.requests[at]
        for index, prefix in enumerate(request.row_prefixes()):
            row = batch.first_rows[at] + index
            places[row] = place
            try:
                processed[place] = _process(request, prefix, inputs.logits[row, :vocab_size])
            except Exception as error:  # whatever user code raises must end its own request alone
                processed[place] = math.nan
                entry = batch.first_entries[at] + (0 if len(request.draft_ids) else index)
                message = f"a logits processor raised {type(error).__name__}: {error}"
                failures.setdefault(entry, checks.one_line(message))
            place += 1
    inputs.processed_logits, inputs.processed_rows = processed, upload(places, device)
    return failures


def require_processed_rows(inputs: StepInputs, table: SlotTable) -> None:
    """Refuses a step without them where the host can tell that it needs some. Elsewhere such a row fails."""
    if inputs.host_slots is None or inputs.processed_rows is not None or not table.with_processors:
        return
    for slot in table.with_processors.intersection(inputs.host_slots):
        raise ValueError(
            f"the request in slot {slot} has logits processors: "
            "give their results as processed_logits and processed_rows, or use sample_async"
        )


def _process(request: Request, prefix: list[int], raw: Tensor) -> Tensor:
    row = raw.detach().to(torch.float32, copy=True)
    if request.params.use_beam_search:
        row = row.log_softmax(-1)
    for processor in request.logits_processors:
        row = processor(prefix.copy(), row)
        if not isinstance(row, Tensor) or row.shape != raw.shape:
            found = list(row.shape) if isinstance(row, Tensor) else type(row).__name__
            raise TypeError(f"it must return the row, a tensor of shape {list(raw.shape)}, but returned {found}")
    return row.detach()
