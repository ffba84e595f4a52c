"""Carries a step's failed requests from the sampler into the output that the worker sends to the scheduler.

Copying each row's status to the host would slow every step. But the kernel also counts its failures in host memory, so
the statuses are read only if that count has moved.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor
from vllm.outputs import RequestError
from vllm.v1.worker.gpu.async_utils import AsyncOutput
from vllm.v1.worker.gpu.sample.output import SamplerOutput

from trt_sampler.engine import EngineSampler
from trt_sampler.integrations.plug_in import VLLM
from trt_sampler.integrations.vllm.scheduler import OutputWithFailures
from trt_sampler.layout import RowError

STATUS_SHIFT = 16  # where a status lies in `num_rejected`, on its way between ranks


class Counts:
    """seen: the kernel's counts of failures when vLLM last waited for a step. A step need not read them itself."""

    def __init__(self, engine: EngineSampler) -> None:
        self._engine, self.seen = engine, engine.failures

    def moved_since(self, earlier: dict[RowError, int] | None) -> bool:
        self.seen = now = self._engine.failures
        return now != earlier


@dataclasses.dataclass(slots=True)
class Output(SamplerOutput):
    """errors:       each entry's `RowError`, or 0.
    counts, seen: the sampler's `Counts`, and their `seen` from before the step. Without them `errors` are always read.
    refused:      by request id, why the worker could not serve a request that it admitted for this step.
    """

    errors: Tensor | None = None
    counts: Counts | None = None
    seen: dict[RowError, int] | None = None
    refused: dict[str, str] | None = None

    def failures(self, request_ids: list[str]) -> dict[str, RequestError]:
        """To be asked once the step has run."""
        found = {}
        if self.errors is not None and (self.counts is None or self.counts.moved_since(self.seen)):
            statuses = zip(request_ids, self.errors.tolist(), strict=True)
            found = {id_: RequestError("sampling_error", RowError(cause).message) for id_, cause in statuses if cause}
        if self.refused:
            found |= {id_: RequestError("validation_error", cause) for id_, cause in self.refused.items()}
        return found


def report_failures() -> None:
    """Extends the method in which vLLM has waited for a step. The steps of its own sampler pass through unchanged."""
    VLLM.require_signatures(AsyncOutput, {"get_output": ()})
    get_output = AsyncOutput.get_output
    if hasattr(get_output, "reports_failures"):
        return

    @functools.wraps(get_output)
    def with_failures(self: Any) -> Any:
        output, sampled = get_output(self), self.sampler_output
        if isinstance(sampled, Output) and (failures := sampled.failures(output.req_ids)):
            return OutputWithFailures(**_fields(output), failures=failures)
        return output

    with_failures.reports_failures = True  # type: ignore[attr-defined]
    AsyncOutput.get_output = with_failures


def gather_failures(runner: Any, take_refused: Callable[[], dict[str, str] | None]) -> None:
    """For batch-sharded sampling, where each rank samples some requests and vLLM gathers only its own fields."""
    sample = runner.sample

    def with_statuses(*args: Any, **kwargs: Any) -> tuple[Output, Tensor, Tensor]:
        output, counts, rejected = sample(*args, **kwargs)
        errors = (rejected >> STATUS_SHIFT).to("cpu", non_blocking=True)
        rejected &= (1 << STATUS_SHIFT) - 1
        return Output(**_fields(output), errors=errors, refused=take_refused()), counts, rejected

    runner.sample = with_statuses


def _fields(record: Any) -> dict[str, Any]:
    return {field.name: getattr(record, field.name) for field in dataclasses.fields(record)}
