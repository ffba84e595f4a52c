"""Ends the requests that a worker has failed. vLLM gives a worker no way to ask for that."""

import functools
from dataclasses import dataclass, field
from typing import Any

from vllm.logger import init_logger
from vllm.outputs import RequestError
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.engine import EngineCoreOutput, EngineCoreOutputs, FinishReason
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import RequestStatus

from trt_sampler.integrations.plug_in import VLLM

logger = init_logger("vllm.trt_sampler")  # vLLM prints only its own loggers


@dataclass(slots=True)
class OutputWithFailures(ModelRunnerOutput):
    """failures: by request id."""

    failures: dict[str, RequestError] = field(default_factory=dict)


def ends_failed_requests() -> bool:
    return hasattr(Scheduler, "ends_failed_requests")


def end_failed_requests() -> None:
    """They end before the scheduler reads the step, as aborted requests do. So no client sees a failed row's token."""
    VLLM.require_signatures(
        Scheduler,
        {
            "update_from_output": ("scheduler_output", "model_runner_output"),
            "finish_requests": ("request_ids", "finished_status"),
        },
    )
    _tell(EngineCoreOutputs(), "", RequestError("", ""))  # a changed field shows now, and not at the first failure
    update = Scheduler.update_from_output

    @functools.wraps(update)
    def update_from_output(self: Any, scheduler_output: Any, model_runner_output: Any) -> Any:
        if not isinstance(model_runner_output, OutputWithFailures):
            return update(self, scheduler_output, model_runner_output)
        failures = model_runner_output.failures
        ended = self.finish_requests(failures, RequestStatus.FINISHED_ERROR)  # less those that had already finished
        outputs = update(self, scheduler_output, model_runner_output)
        for request in ended:
            error = failures[request.request_id]
            logger.error("trt_sampler failed request %s: %s", request.request_id, error.message)
            _tell(outputs.setdefault(request.client_index, EngineCoreOutputs()), request.request_id, error)
        return outputs

    Scheduler.update_from_output, Scheduler.ends_failed_requests = update_from_output, True


def _tell(client: EngineCoreOutputs, request_id: str, error: RequestError) -> None:
    """vLLM raises `error` for a client that streams. `LLM.generate` has only the two reasons."""
    reasons = {"finish_reason": FinishReason.ERROR, "stop_reason": error.message}
    client.outputs.append(EngineCoreOutput(request_id, [], **reasons, error=error))
    if (logprobs := getattr(client, "packed_logprobs", None)) is not None:  # from 0.36 on, each output has a part there
        logprobs.cu_num_generated_tokens.append(len(logprobs.logprobs))
