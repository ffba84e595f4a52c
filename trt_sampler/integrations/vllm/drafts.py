"""Draws the drafts of vLLM's model drafters, under each request's settings and without a dense row for each draft.

The sampler keeps what it drew each draft from, and its next step finds that by itself. So only the draw is replaced.
"""

import dataclasses
import inspect
from typing import Any

import numpy as np
import torch
from torch import Tensor
from vllm import envs
from vllm.distributed import get_tp_group

from trt_sampler.common.transfer import upload
from trt_sampler.engine import EngineSampler
from trt_sampler.integrations import plug_in
from trt_sampler.integrations.vllm import state

# The classes that draw every draft through `sample_draft`. Some of their subclasses do not.
_SERVED = (
    *("EagleSpeculator", "MTPSpeculator", "MultiModuleMTPSpeculator", "Gemma4Speculator"),
    *("StandaloneARSpeculator", "DFlashSpeculator"),
)
_MEMBERS = (
    *("prepare_propose", "compute_draft_logits", "use_draft_logits", "draft_logits"),
    *("acceptance_estimator", "draft_token_confidence_probs"),
)
_GROUPS = state.ALL_GROUPS & ~state.NAMED_IDS  # a graph serves every batch, so it gets all settings that shape a draw


def forgo_dense_rows(runner: Any) -> None:
    """Call it before the drafter loads, which is when vLLM allocates them for probabilistic drafts."""
    if getattr(runner, "speculator", None) is not None and _obstacle(runner) is None:
        runner.speculator.use_draft_logits = False


def take_over(runner: Any, engine: EngineSampler, bound: state.BoundState) -> str:
    """Call it on every rank, before vLLM captures its graphs. Returns a sentence that says who draws the drafts."""
    if obstacle := _obstacle(runner):
        return f"vLLM draws the drafts, since {obstacle}."
    speculator = runner.speculator
    if speculator.draft_logits is not None:  # a worker of the user's has loaded the drafter
        runner.model_memory_usage -= speculator.draft_logits.values.nbytes
        speculator.draft_logits = None
    drawer = _Drawer(speculator, engine, bound, runner.sampler.sampling_states.seeds_set)
    speculator.prepare_propose, speculator.sample_draft = drawer.prepare_propose, drawer.sample_draft
    return "It draws the drafts."


def _obstacle(runner: Any) -> str | None:
    """Why vLLM's own drafts must stay, if they must. Every rank gets the same answer."""
    kind, options, parallel = type(runner.speculator), runner.speculative_config, runner.parallel_config
    if kind.__name__ not in _SERVED or not kind.__module__.startswith("vllm."):
        return f"its {kind.__name__} has a way of its own to choose them"
    if get_tp_group().broadcast_object(plug_in.wants_engine_drafts()):
        return f"{plug_in.ENGINE_DRAFTS} is set"
    if getattr(options, "draft_temperature_scale", None) is not None:
        return "draft_temperature_scale fixes their temperature"
    if options.use_local_argmax_reduction:
        return "use_local_argmax_reduction never gathers the drafter's logits"
    if parallel.enable_batch_sharded_sampling:  # each rank would fit the drafter's scale to other requests
        return "enable_batch_sharded_sampling has each rank verify only some of them"
    if parallel.prefill_context_parallel_size > 1:
        return "the drafter's logits differ among the ranks of prefill context parallelism"
    if missing := [name for name in _MEMBERS if not hasattr(runner.speculator, name)]:
        return f"its {kind.__name__} has no {missing[0]}"
    if _parameters(kind) != _parameters(_Drawer):
        return f"its {kind.__name__}.sample_draft has changed"
    return None


def _parameters(kind: type) -> list[str] | None:
    return list(inspect.signature(kind.sample_draft).parameters) if hasattr(kind, "sample_draft") else None


class _Drawer:
    """Stands in for two methods of a speculator.

    is_seeded: vLLM's note, by slot, of whether the user gave the seed. It makes one up for every other request.
    """

    def __init__(self, speculator: Any, engine: EngineSampler, bound: state.BoundState, is_seeded: np.ndarray) -> None:
        self._speculator, self._engine, self._bound = speculator, engine, bound
        self._repeats = np.ones_like(is_seeded) if envs.VLLM_BATCH_INVARIANT else is_seeded
        self._uploaded = b""
        with torch.inference_mode(False):
            self._must_repeat = torch.zeros(len(is_seeded), dtype=torch.int32, device=engine.device)
        settings = dataclasses.replace(bound.binding(_GROUPS).state, must_repeat=self._must_repeat)
        self._binding = engine.bind(settings, bound.extras)

    def prepare_propose(self, *args: Any, **kwargs: Any) -> None:
        """vLLM calls it outside the graphs, once it has counted the step's tokens."""
        type(self._speculator).prepare_propose(self._speculator, *args, **kwargs)
        self._bound.binding(_GROUPS)  # copies the settings of new requests to where the graphs read them
        if (repeats := self._repeats.tobytes()) != self._uploaded:
            self._must_repeat.copy_(upload(self._repeats, self._engine.device))
            self._uploaded = repeats

    def sample_draft(
        self,
        hidden_states: Tensor,
        sample_src_positions: Tensor,
        idx_mapping: Tensor,
        temperature: Tensor,
        seeds: Tensor,
        draft_step: Tensor,
        draft_logits: None,
        spec_step_idx: int = 0,
        num_steps: int = 1,
    ) -> Tensor:
        """With `num_steps`, each request has so many rows, one for each depth."""
        logits = self._speculator.compute_draft_logits(hidden_states, spec_step_idx)
        if (estimator := self._speculator.acceptance_estimator) is not None:  # for adaptive verification
            estimator.predict(
                logits, idx_mapping, draft_step, self._speculator.draft_token_confidence_probs, temperature
            )
        if (missing := self._engine.vocab_size - logits.shape[1]) > 0:  # such as tokens that fine-tuning added
            logits = torch.nn.functional.pad(logits, (0, missing), value=-torch.inf)

        def draw(rows: slice, depth: int | Tensor) -> Tensor:
            positions = sample_src_positions[rows]
            return self._engine.draft(self._binding, logits[rows], depth=depth, positions=positions, slots=slots)

        slots = idx_mapping[::num_steps].contiguous()
        if num_steps == 1:
            return draw(slice(None), draft_step)
        # A draft counts towards the penalties and bans of the later ones, so the depths take turns.
        return torch.stack([draw(slice(depth, None, num_steps), depth) for depth in range(num_steps)], 1).view(-1)
