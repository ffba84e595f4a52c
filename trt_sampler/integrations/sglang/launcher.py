"""The one launch of a step: an `EngineSampler`, bound to the settings of SGLang's current batch."""

import logging
import time
from operator import is_
from typing import Any

import torch
from torch import Tensor

from trt_sampler.engine import EngineOutputs, EngineSampler, EngineState
from trt_sampler.layout import RowError

# SGLang settles its largest batch only after it has built the sampler. Room for a row costs a few dozen bytes.
_MAX_ROWS = 1 << 16
_SECONDS_BETWEEN_WARNINGS = 30


class FailureLog:
    """Warns of the rows that have failed since it last did, at most twice a minute. It never waits for the device."""

    def __init__(self, sampler: EngineSampler, logger: logging.Logger) -> None:
        self._sampler, self._logger = sampler, logger
        self._reported: dict[RowError, int] = {}
        self._quiet_until = 0.0

    def poll(self) -> None:
        """To be called once a step."""
        failures = self._sampler.failures
        if failures == self._reported or time.monotonic() < self._quiet_until:
            return
        new = {cause: count - self._reported.get(cause, 0) for cause, count in failures.items()}
        causes = "; ".join(f"{count} where {cause.message}" for cause, count in new.items() if count)
        self._logger.warning("trt_sampler gave token 0 to %d row(s): %s", sum(new.values()), causes)
        self._reported, self._quiet_until = failures, time.monotonic() + _SECONDS_BETWEEN_WARNINGS


class Launcher:
    """It is not part of the sampler, which is an `nn.Module`, because assigning to a module's attributes is slow."""

    _settings: tuple[Tensor | None, ...]  # what `_binding` was made from

    def __init__(
        self, vocab_size: int, device: torch.device, seed: int, tempers_logprobs: bool, logger: logging.Logger
    ) -> None:
        self._device, self._seed, self._tempers_logprobs, self._logger = device, seed, tempers_logprobs, logger
        self._build(vocab_size)

    def step(
        self, logits: Tensor, info: Any, positions: Tensor, num_top: int | None, max_kept_ids: int | None
    ) -> EngineOutputs:
        """`info` is SGLang's `SamplingBatchInfo`."""
        if logits.shape[1] != self._sampler.vocab_size:  # a model's head need not have its configuration's width
            self._build(logits.shape[1])
        # SGLang gathers new tensors when the batch's requests change, and never edits them.
        settings = info.temperatures, info.top_ks, info.top_ps, info.min_ps, info.sampling_seeds
        if not (self._settings and all(map(is_, settings, self._settings))):
            self._binding, self._settings = self._sampler.bind(_state(info)), settings
        self._failures.poll()
        return self._sampler.step(
            self._binding, logits, positions=positions, logprobs=num_top, max_kept_ids=max_kept_ids, flat=True
        )

    def _build(self, vocab_size: int) -> None:
        self._sampler = EngineSampler(
            vocab_size=vocab_size,
            max_slots=_MAX_ROWS,
            device=self._device,
            logprobs_mode="tempered" if self._tempers_logprobs else "raw",
            top_p_base="row",
            seed=self._seed,
        )
        self._failures = FailureLog(self._sampler, self._logger)
        self._binding = self._sampler.bind(EngineState())
        self._settings = ()
        # CUDA loads a kernel at its first launch, and no request should wait for that.
        logits = torch.zeros(1, vocab_size, dtype=torch.float32, device=self._sampler.device)
        self._sampler.step(self._binding, logits, positions=logits.new_zeros(1, dtype=torch.int64)).tokens.item()


def _state(info: Any) -> EngineState:
    """A filter that no row uses is left out, which makes binding quicker."""
    facts = info.facts
    return EngineState(
        temperature=info.temperatures.view(-1),
        top_k=info.top_ks if facts.need_top_k else None,
        top_p=info.top_ps if facts.need_top_p else None,
        min_p=info.min_ps if facts.need_min_p else None,
        seeds=info.sampling_seeds,
    )
