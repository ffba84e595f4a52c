"""The way in: a worker that replaces its runner's two samplers, after checking all that they rely on."""

import functools
from collections.abc import Callable
from importlib import metadata
from typing import Any
from unittest import mock

from vllm.distributed import get_tp_group
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.worker import gpu_worker, startup_plan
from vllm.v1.worker.gpu.input_batch import InputBatch
from vllm.v1.worker.gpu.sample import sampler as stock
from vllm.v1.worker.gpu.spec_decode import rejection_sampler as stock_rejection

from trt_sampler.integrations.plug_in import VLLM
from trt_sampler.integrations.vllm import drafts, extras, failures, known, samplers, scheduler, scores, self_check

_RULES = {"standard": "rejection", "block": "block"}
_START_UP = ("determine_available_memory", "compile_or_warm_up_model")
_RUNNER_MEMBERS = ("sampler", "rejection_sampler", "speculator", "prompt_logprobs_worker", "batch_sharder", "sample")
_MEMBERS = (*(f"model_runner.{name}" for name in _RUNNER_MEMBERS), "vllm_config", *_START_UP)


class Worker(gpu_worker.Worker):
    """vLLM's GPU worker, with this sampler."""

    def load_model(self, *args: Any, **kwargs: Any) -> None:
        VLLM.require_flashinfer()  # ahead of the weights, which may take minutes
        drafts.forgo_dense_rows(self.model_runner)
        super().load_model(*args, **kwargs)
        install(self)


def install(worker: Any) -> None:
    """For a worker class of your own: call it after `load_model`, on every rank. A second call does nothing.

    Raises ImportError without FlashInfer 0.6.4 or later, and RuntimeError where vLLM is set up in a way that this
    sampler cannot serve.
    """
    VLLM.require_flashinfer()
    VLLM.require_members(worker, _MEMBERS)
    runner, config = worker.model_runner, worker.vllm_config
    if isinstance(runner.sampler, samplers.Sampler):
        return
    if runner.sampler is None:
        if runner.is_last_pp_rank:
            raise VLLM.refusal("the model is not loaded yet, or samples no tokens")
        return  # an earlier stage of a pipeline
    _require_stock(runner)
    _require_scheduler(config)
    verifier = runner.rejection_sampler
    take_over = functools.partial(
        samplers.Sampler,
        config=config,
        max_drafts=0 if verifier is None else verifier.num_speculative_steps,
        acceptance="strict" if verifier is None else _RULES[config.speculative_config.rejection_sample_method],
    )
    if VLLM.is_new():
        VLLM.require_nothing_unknown(known.NAMES, known.survey(runner, config))
        self_check.run(runner, functools.partial(take_over, key=None))

    key = get_tp_group().broadcast_object(extras.server_key())  # ranks with different keys would draw different tokens
    sampler = take_over(runner.sampler, key=key)
    scores.score_prompts(runner.prompt_logprobs_worker, sampler.engine)
    failures.report_failures()
    if runner.batch_sharder is not None:
        sampler.is_sharded = True
        failures.gather_failures(runner, sampler.extras_writer.take_refused)
    for name in _START_UP:
        setattr(worker, name, functools.partial(_start_up, sampler, getattr(worker, name)))
    runner.sampler = sampler
    runner.rejection_sampler = None if verifier is None else samplers.RejectionSampler(verifier, sampler)

    notes = [] if key is None else ["It marks all sampled text with the server's watermark key."]
    if runner.speculator is not None:
        notes.append(drafts.take_over(runner, sampler.engine, sampler.bound))
    scheduler.logger.info(" ".join([VLLM.greeting(sampler.engine.device), *notes]))


def _start_up(sampler: samplers.Sampler, stage: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Runs vLLM's memory profile or its warm-up.

    vLLM can save what it measured there, under a name that ignores the worker's class. So ours gets another name.
    """
    fingerprint = startup_plan.compute_plan_fingerprint

    def own_fingerprint(*args: Any, **kwargs: Any) -> str:
        ours = f"trt_sampler-{metadata.version('trt-sampler')}-{sampler.fallback.reachable}"
        return f"{fingerprint(*args, **kwargs)}-{ours}"

    with sampler.rehearsing(), mock.patch.object(startup_plan, "compute_plan_fingerprint", own_fingerprint):
        return stage(*args, **kwargs)


def _require_scheduler(config: Any) -> None:
    """It may be in another process, which has loaded the same plug-ins as this one."""
    if not scheduler.ends_failed_requests():
        raise VLLM.refusal(
            "its scheduler could not end a failed request, since the plug-in trt_sampler has not been loaded there. "
            "Install the package with pip, and name trt_sampler in VLLM_PLUGINS if you set that"
        )
    if not issubclass(own := config.scheduler_config.get_scheduler_cls(), Scheduler):
        raise VLLM.refusal(f"scheduler_cls={own.__name__} does not extend vLLM's, and could not end a failed request")


def _require_stock(runner: Any) -> None:
    """The classes must be vLLM's plain ones, since a subclass does something that this sampler would leave out."""
    if type(runner.sampler) is not stock.Sampler:
        raise VLLM.refusal(
            f"watermarking or the model has put a {type(runner.sampler).__name__} in the sampler's place"
        )
    VLLM.require_members(runner.sampler, samplers.SAMPLER_MEMBERS)
    VLLM.require_members(InputBatch, samplers.BATCH_MEMBERS)
    VLLM.require_signatures(stock.Sampler, samplers.SAMPLER_METHODS)
    if runner.sampler.use_fp64_gumbel:
        raise VLLM.refusal("use_fp64_gumbel asks for noise in fp64, and the kernel makes its own in fp32")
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
