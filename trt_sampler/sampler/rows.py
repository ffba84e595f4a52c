"""`sample_async`'s `logits_rows`: where in the engine's logits each of the requests' rows lies."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from trt_sampler.common import checks
from trt_sampler.common.transfer import upload
from trt_sampler.request import Request
from trt_sampler.sampler.batch import Batch
from trt_sampler.step import StepInputs


def taking_part(requests: Sequence[Request], logits_rows: Any) -> tuple[Sequence[Request], Sequence[int]]:
    """Leaves out the requests whose rows are -1, and those rows."""
    if isinstance(logits_rows, Tensor) and not logits_rows.is_cpu:
        raise ValueError(f"logits_rows must be on the host, got a tensor on {logits_rows.device}: give a list")
    rows = checks.integers("logits_rows", logits_rows, low=-1)
    if -1 not in rows:
        return requests, rows
    listed = checks.items("requests", requests)
    counts = [checks.instance(f"requests[{at}]", each, Request).num_rows for at, each in enumerate(listed)]
    _check_count(rows, sum(counts))
    chosen, end = [], 0
    for at, (request, count) in enumerate(zip(listed, counts, strict=True)):
        own, end = rows[end : end + count], end + count
        if -1 not in own:
            chosen.append(request)
        elif max(own) >= 0:
            shown = checks.shown(list(own))
            raise ValueError(f"logits_rows must be -1 for all rows of requests[{at}] or for none, got {shown}")
    return chosen, [row for row in rows if row >= 0]


def attach_rows(inputs: StepInputs, batch: Batch, rows: Sequence[int]) -> None:
    """Points each entry at its row. It copies the rows only where the kernel cannot read them in place."""
    _check_count(rows, batch.num_rows)
    device, height = inputs.logits.device, inputs.logits.shape[0]
    if (last := max(rows, default=-1)) >= height:
        raise ValueError(f"logits_rows names row {last}, and logits has {height} rows")
    if batch.is_plain:
        inputs.logits_rows = upload(rows, device)
    elif not any(_needs_copy(request, rows, at) for request, at in zip(batch.requests, batch.first_rows, strict=True)):
        inputs.logits_rows = upload([rows[row] if row >= 0 else -1 for row in batch.host_rows], device)
    else:
        index = upload(rows, device, torch.int64)
        inputs.logits = inputs.logits.detach().index_select(0, index)
        if inputs.bitmask is not None:
            inputs.bitmask = inputs.bitmask.index_select(0, index)


def _needs_copy(request: Request, rows: Sequence[int], first: int) -> bool:
    """A processor's result takes the place of a row for all who share it, and the rows of drafts must be adjacent."""
    drafts = range(1, 1 + len(request.draft_ids))
    return request.num_rows > 0 and (
        bool(request.logits_processors) or any(rows[first + node] != rows[first] + node for node in drafts)
    )


def _check_count(rows: Sequence[int], count: int) -> None:
    if len(rows) != count:
        raise ValueError(f"logits_rows must have an entry for each of the requests' {count} rows, got {len(rows)}")
