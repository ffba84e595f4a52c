"""The `vllm.general_plugins` entry point: what has to happen outside the worker, in the front end and the scheduler."""

import functools
from contextlib import suppress
from typing import Any

from trt_sampler.integrations.plug_in import UnsupportedEngine


def register() -> None:
    """It changes nothing for an engine that has one of vLLM's own workers, and never fails there.

    In a release that lacks what it needs it does nothing, and this sampler's worker then refuses to start.
    """
    with suppress(ImportError, AttributeError, TypeError, UnsupportedEngine):
        from trt_sampler.integrations.vllm import scheduler

        if not scheduler.ends_failed_requests():
            _check_requests()
            scheduler.end_failed_requests()


def _check_requests() -> None:
    """The worker would fail the same requests, but a front end can refuse them before they take any work."""
    from vllm.exceptions import VLLMValidationError
    from vllm.v1.engine.input_processor import InputProcessor

    from trt_sampler.integrations.vllm import extras

    process_inputs = InputProcessor.process_inputs

    @functools.wraps(process_inputs)
    def checked(self: Any, *args: Any, **kwargs: Any) -> Any:
        request = process_inputs(self, *args, **kwargs)
        worker = str(self.vllm_config.parallel_config.worker_cls)
        if worker.startswith("vllm.") or (params := request.sampling_params) is None:
            return request
        if not hasattr(self, "extra_reader"):
            self.extra_reader = extras.ExtraReader(self.vllm_config, extras.server_key())
        try:
            if worker.startswith("trt_sampler."):
                self.extra_reader.refuse_unknown_fields(params)
            if params.extra_args:  # any other worker may have called `install`
                self.extra_reader.check(params, request.prompt_token_ids or ())
        except ValueError as error:
            raise VLLMValidationError(str(error)) from None
        return request

    InputProcessor.process_inputs = checked
