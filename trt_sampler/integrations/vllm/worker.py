"""The way in: a worker that replaces its runner's two samplers, after checking all that they rely on."""

from importlib import metadata
from typing import Any

from vllm.logger import init_logger
from vllm.v1.worker import gpu_worker
from vllm.v1.worker.gpu.input_batch import InputBatch
from vllm.v1.worker.gpu.sample import sampler as stock
from vllm.v1.worker.gpu.spec_decode import rejection_sampler as stock_rejection

from trt_sampler import sampling_utils
from trt_sampler.integrations.plug_in import VLLM
from trt_sampler.integrations.vllm import samplers

logger = init_logger("vllm.trt_sampler")  # vLLM prints only its own loggers

_RULES = {"standard": "rejection", "block": "block"}
_MEMBERS = ("model_runner.sampler", "model_runner.rejection_sampler", "model_runner.speculator", "vllm_config")


class Worker(gpu_worker.Worker):
    """vLLM's GPU worker, with this sampler."""

    def load_model(self, *args: Any, **kwargs: Any) -> None:
        sampling_utils.require_flashinfer()  # ahead of the weights, which may take minutes
        super().load_model(*args, **kwargs)
        install(self)


def install(worker: Any) -> None:
    """For a worker class of your own: call it after `load_model`, on every rank. A second call does nothing.

    Raises ImportError without FlashInfer 0.6.4 or later, and RuntimeError where vLLM is set up in a way that this
    sampler cannot serve.
    """
    sampling_utils.require_flashinfer()
    VLLM.require_members(worker, _MEMBERS)
    runner = worker.model_runner
    if isinstance(runner.sampler, samplers.Sampler):
        return
    if runner.sampler is None:
        if runner.is_last_pp_rank:
            raise VLLM.refusal("the model is not loaded yet, or samples no tokens")
        return  # an earlier stage of a pipeline
    _require_stock(runner)
    verifier, speculation = runner.rejection_sampler, runner.speculative_config
    sampler = samplers.Sampler(
        runner.sampler,
        worker.vllm_config,
        max_drafts=0 if verifier is None else verifier.num_speculative_steps,
        acceptance="strict" if verifier is None else _RULES[speculation.rejection_sample_method],
        logger=logger,
    )
    runner.sampler = sampler
    runner.rejection_sampler = None if verifier is None else samplers.RejectionSampler(verifier, sampler)
    body = "its CUDA kernel" if sampler.engine.device.type == "cuda" else "its CPU reference"
    logger.info("trt_sampler is active in vLLM %s, with %s", metadata.version("vllm"), body)


def _require_stock(runner: Any) -> None:
    """The classes must be vLLM's plain ones, since a subclass does something that this sampler would leave out."""
    if type(runner.sampler) is not stock.Sampler:
        raise VLLM.refusal(
            f"watermarking or the model has put a {type(runner.sampler).__name__} in the sampler's place"
        )
    VLLM.require_members(runner.sampler, samplers.SAMPLER_MEMBERS)
    VLLM.require_members(InputBatch, samplers.BATCH_MEMBERS)
    VLLM.require_signatures(stock.Sampler, samplers.SAMPLER_METHODS)
    if runner.rejection_sampler is None:
        return
    if type(runner.rejection_sampler) is not stock_rejection.RejectionSampler:
        raise VLLM.refusal(
            f"the model has put a {type(runner.rejection_sampler).__name__} in the rejection sampler's place"
        )
    VLLM.require_members(runner.rejection_sampler, samplers.VERIFIER_MEMBERS)
    VLLM.require_signatures(stock_rejection.RejectionSampler, samplers.VERIFIER_METHODS)
    if (method := runner.speculative_config.rejection_sample_method) not in _RULES:
        raise VLLM.refusal(f"rejection_sample_method={method!r} is not one of {', '.join(_RULES)}")
    if runner.speculator.draft_logits is not None and runner.speculator.draft_logits.row_mapping is not None:
        raise VLLM.refusal("enable_batch_sharded_sampling splits the drafter's logits among the ranks")
