"""Aborts the request of a bad row, before the scheduler takes that row's token for a result.

Copying each row's status to the host would slow every step. But the kernel also counts its failures in host memory, so
the statuses are read only if that count moved while the step ran.
"""

import logging
from http import HTTPStatus
from typing import Any

from sglang.srt.managers.req_types import FINISH_ABORT

from trt_sampler.integrations.sglang.hooks import wrap
from trt_sampler.integrations.sglang.pipeline import Pipeline
from trt_sampler.layout import RowError

logger = logging.getLogger(__package__)

_KEY = "trt_sampler_errors"  # among the tensors that the last pipeline stage sends round to all stages


def abort_bad_rows(scheduler: Any, pipeline: Pipeline) -> None:
    def run(original: Any, *args: Any, **kwargs: Any) -> Any:
        pipeline.errors, before = None, pipeline.slots.sampler.failures
        result = original(*args, **kwargs)
        result.row_errors, result.failures_before = pipeline.errors, before
        return result

    def send(original: Any, result: Any, batch: Any) -> Any:
        return original(result, batch) | ({} if result.row_errors is None else {_KEY: result.row_errors})

    def receive(original: Any, batch: Any, metadata: Any, outputs: Any) -> Any:
        result = original(batch, metadata, outputs)
        result.row_errors, result.failures_before = outputs.tensors.get(_KEY), None
        return result

    def may_have_failed(result: Any) -> bool:
        if result.copy_done is None:
            return True
        result.copy_done.synchronize()  # as the scheduler is about to
        return pipeline.slots.sampler.failures != result.failures_before

    def process(original: Any, batch: Any, result: Any) -> Any:
        if getattr(result, "row_errors", None) is not None and may_have_failed(result):
            for request, error in zip(batch.reqs, result.row_errors.tolist(), strict=False):
                if error and request is not batch.chunked_req and scheduler.still_in_batch(request):
                    _abort(scheduler, batch, result, request, RowError(error).message)
        return original(batch, result)

    wrap(scheduler, "run_batch", run)
    wrap(scheduler, "_pp_prepare_tensor_dict", send)
    wrap(scheduler, "_pp_prep_batch_result", receive)
    wrap(scheduler, "process_batch_result", process)


def _abort(scheduler: Any, batch: Any, result: Any, request: Any, cause: str) -> None:
    logger.error("trt_sampler aborts request %s: %s", request.rid, cause)
    reason = FINISH_ABORT(f"Sampling failed: {cause}", HTTPStatus.INTERNAL_SERVER_ERROR, "InternalServerError")
    if not batch.forward_mode.is_decode():
        request.request_discard(reason)
        return
    scheduler.batch_result_processor.resolve_output_ids(result, batch)  # or a grammar would give a reason of its own
    request.request_finish(reason)
    request.finished_len = len(request.output_ids)  # the client gets no token of this step
