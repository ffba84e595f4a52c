"""Decides what the plug-in serves in a scheduler, and takes that over."""

import logging
from typing import Any

from sglang.srt.runtime_context import get_context, get_parallel

from trt_sampler.integrations import plug_in
from trt_sampler.integrations.plug_in import SGLANG
from trt_sampler.integrations.sglang import drafts, extras, failures, interfaces, known, self_check, verify
from trt_sampler.integrations.sglang.pipeline import Pipeline
from trt_sampler.integrations.sglang.slots import Slots


def install(scheduler: Any) -> tuple[int, str]:
    """Returns the level and the text of a line for the log."""
    runner, parallel = scheduler.tp_worker.model_runner, get_parallel()
    algorithm = scheduler.spec_algorithm.name if scheduler.spec_algorithm.is_speculative() else None
    verifies, draws, note = _share_drafts(algorithm) if algorithm else (False, False, "")
    worker = scheduler.draft_worker if draws else None  # only a pipeline's last stage has a drafter
    drafter = None if worker is None else worker.draft_worker

    # The ranks that sample one batch admit the same requests, and so give them the same seeds.
    slots = Slots(
        runner.sampling_params_pool,
        repr((scheduler.tp_worker.random_seed, parallel.dp_rank, parallel.attn_dp_rank)),
        max_drafts=verify.max_drafts() if verifies else 0,
        draft_to_target=drafter and drafts.vocabulary_of(drafter, runner.model_config.vocab_size),
    )
    pipeline = Pipeline(runner.sampling_pipeline, slots)
    if verifies:
        verify.take_over(pipeline)
    if SGLANG.is_new():
        SGLANG.require_nothing_unknown(known.NAMES, known.survey_sampler(runner.sampler, runner.sampling_params_pool))
        self_check.run(pipeline.stock, slots.sampler.vocab_size, slots.sampler.device, verifies)
    if drafter is not None:
        drafts.Drafter(drafter, slots)
    runner.sampling_pipeline = pipeline
    failures.abort_bad_rows(scheduler, pipeline)
    is_left_out = algorithm is not None and not verifies
    extras.check_requests(scheduler, slots.extras.limits, is_left_out)
    return logging.WARNING if is_left_out else logging.INFO, SGLANG.greeting(slots.sampler.device) + note


def _share_drafts(algorithm: str) -> tuple[bool, bool, str]:
    """Whether the plug-in verifies drafts, whether it draws them, and the words that say so."""
    is_declined = get_parallel().world_group.broadcast_object(plug_in.wants_engine_drafts())
    why_not_draw = drafts.obstacle(algorithm, is_declined)
    if why_not_verify := verify.obstacle(algorithm, why_not_draw is None):
        return False, False, f" SGLang draws and verifies the drafts, since {why_not_verify}."
    interfaces.VERIFYING.require()
    if why_not_draw:
        return True, False, f" It verifies the drafts. SGLang draws the drafts, since {why_not_draw}."
    interfaces.DRAFTING.require()
    # Our drafts are sampled and verified by the block rule, without the dense rows that these options keep.
    get_context().override(__name__, speculative_use_rejection_sampling=False, speculative_use_block_verification=False)
    return True, True, " It draws the drafts and verifies them."
