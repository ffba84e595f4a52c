"""Extra settings: those that an engine has no tensors for. Each slot's lie in a record, under the state's columns."""

from dataclasses import dataclass
from functools import cached_property

import torch

from trt_sampler.args import Args
from trt_sampler.common import checks
from trt_sampler.common.bitmask import bitmask_width
from trt_sampler.common.transfer import int_staging
from trt_sampler.engine.state import EngineState
from trt_sampler.features import FEATURES, HEADER_INTS, NAMED, SETTINGS, Header, Stage
from trt_sampler.features.record import Record
from trt_sampler.params import SamplingParams

DEFAULT_MAX_IDS = 4096

_FEATURES = [
    feature
    for feature in FEATURES
    if feature.in_engines
    or (feature.from_tensors and feature.stage is Stage.FILTER and feature.name not in EngineState.__slots__)
]
EXTRA_SETTINGS = tuple(setting.name for feature in _FEATURES for setting in feature.settings)
_WITHOUT_TOKENS = {
    setting.name
    for feature in _FEATURES
    if not feature.in_engines or feature.name == "forced"
    for setting in feature.settings
}
_DEFAULTS = [(name, getattr(SamplingParams, name)) for name in SETTINGS if name not in _WITHOUT_TOKENS]
_LONGEST = 1 << 30  # a sequence whose tokens are not kept
_LISTS = [name for name in EXTRA_SETTINGS if name.endswith("_ids")]


@dataclass(frozen=True, kw_only=True)
class ExtraLimits:
    """What a slot's extra settings must fit. It needs no device, so another process can check a request with it.

    max_seq_len: 0 for an engine that keeps no tokens.
    top_p_base:  that of the sampler.
    """

    vocab_size: int
    max_seq_len: int
    max_ids: int = DEFAULT_MAX_IDS
    top_p_base: str = "filtered"

    def encode(self, params: SamplingParams, prompt_length: int, address: int = 0) -> Record:
        """For a record at this address. Raises ValueError for what `Extras.set` refuses."""
        checks.instance("params", params, SamplingParams)
        for name, default in _DEFAULTS:
            value = getattr(params, name)
            if value is default or (default is not None and value == default):
                continue
            if name == "temperature" and value == 1:  # it only says that the request draws, as a watermark demands
                continue
            if name not in EXTRA_SETTINGS:
                raise ValueError(f"{name} is not among the extra settings that an engine's request can have")
            if not self.max_seq_len:
                raise ValueError(f"{name} reads the request's tokens, which this engine does not give its sampler")
        if self.top_p_base != "filtered" and params.top_p_base not in ("filtered", self.top_p_base):
            raise ValueError(f"top_p_base={params.top_p_base!r} cannot replace the sampler's {self.top_p_base!r}")

        # The header's temperature and top-p stay 0, so the settings that qualify them are on for any of the state's.
        header = Header(max_length=self.max_seq_len or _LONGEST)
        header.prompt_length = checks.integer("prompt_length", prompt_length, 0, header.max_length)
        record = Record(header, self._args, draws=True, has_processors=False, address=address)
        header.flags = sum([feature.flag for feature in _FEATURES if feature.encode(params, record)])
        if params.penalty_last_n == 0:  # an empty window must still take the place of the state's penalties
            header.flags, header.repetition_penalty = header.flags | NAMED["penalties"].flag, 1.0

        ids = record.size - HEADER_INTS - (bitmask_width(self.vocab_size) if header.breaker_bitmask else 0)
        if ids > self.max_ids:
            names = " and ".join(name for name in _LISTS if getattr(params, name))
            raise ValueError(f"{names} would take {ids} ids, and extra settings have room for {self.max_ids}")
        return record

    @cached_property
    def _args(self) -> Args:
        return Args(vocab_size=self.vocab_size)


class Extras:
    """What `EngineSampler.make_extras` returns. Its writes are queued on the current stream, and never wait.

    slots: those that have extra settings now. Only read it.
    """

    def __init__(self, limits: ExtraLimits, num_slots: int, device: torch.device) -> None:
        self.limits = limits
        self.slots: set[int] = set()
        width = HEADER_INTS + (bitmask_width(limits.vocab_size) if limits.max_seq_len else 0) + limits.max_ids
        with torch.inference_mode(False):  # rows start on a cache line
            self.records = torch.zeros(num_slots, width + -width % 32, dtype=torch.int32, device=device)

    def set(self, slot: int, params: SamplingParams, *, prompt_length: int) -> None:
        """Replaces the slot's extra settings, from the next step on. Call it whenever a request takes the slot.

        params:        only the fields in `EXTRA_SETTINGS` may be set. Its penalties are counted from the state's
                       `tokens`, and take the place of the state's own.
        prompt_length: where the output begins in those tokens, even for a request that resumes.

        Raises ValueError, and changes nothing, on another field, an id outside the vocabulary, or too many ids.
        """
        records = self.records
        width = records.shape[1]
        start = checks.integer("slot", slot, 0, records.shape[0] - 1) * width
        record = self.limits.encode(params, prompt_length, records.data_ptr() + 4 * start)
        if not record.header.flags:
            self.clear(slot)
            return
        host, view = int_staging((record.size,), records.device)
        record.write(view)
        self.slots.add(int(slot))
        records.as_strided(host.shape, (1,), start).copy_(host, non_blocking=True)

    def clear(self, slot: int) -> None:
        """For a request without extra settings. It costs no device work unless the slot had some."""
        if checks.integer("slot", slot, 0, self.records.shape[0] - 1) in self.slots:
            self.records[slot, :HEADER_INTS].zero_()
            self.slots.remove(slot)
