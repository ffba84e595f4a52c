"""The tensors that vLLM's sampler keeps for each slot, bound to an `EngineSampler`.

Those with one value a slot lie in host memory, where each would cost every block of a launch a read over the bus. They
change only when vLLM admits a request, so the first step after that copies them to the device, in one launch.
"""

from operator import attrgetter
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trt_sampler.engine import Binding, EngineSampler, EngineState, Extras

# What a request may use. WIDE is more logprobs than the kernel sorts, and only a batch's plan has that bit.
MIN_P, PENALTIES, LISTS, BAD_WORDS, NAMED_IDS, LOGPROBS, ENGINE_EDITS, TRACE, EXTRAS, WIDE = (1 << n for n in range(10))

# Where each field of `EngineState` lies, from vLLM's sampler.
_ALWAYS = {
    "temperature": "sampling_states.temperature.gpu",
    "top_k": "sampling_states.top_k.gpu",
    "top_p": "sampling_states.top_p.gpu",
    "seeds": "sampling_states.seeds.gpu",
    "prefill_lengths": "req_states.prefill_len.gpu",
}
_GROUPS = {
    MIN_P: {"min_p": "sampling_states.min_p.gpu"},
    PENALTIES: {
        "repetition_penalty": "penalties_state.repetition_penalty.gpu",
        "frequency_penalty": "penalties_state.frequency_penalty.gpu",
        "presence_penalty": "penalties_state.presence_penalty.gpu",
        "output_counts": "penalties_state.output_bin_counts",
        "prompt_bitmask": "penalties_state.prompt_bin_mask",
    },
    LISTS: {
        "bias_ids": "logit_bias_state.logit_bias_token_ids.gpu",
        "biases": "logit_bias_state.logit_bias.gpu",
        "num_biases": "logit_bias_state.num_logit_bias.gpu",
        "allowed_ids": "logit_bias_state.allowed_token_ids.gpu",
        "num_allowed": "logit_bias_state.num_allowed_token_ids.gpu",
        "early_ids": "logit_bias_state.stop_token_ids.gpu",
        "num_early_ids": "logit_bias_state.num_stop_token_ids.gpu",
        "min_lengths": "logit_bias_state.min_lens.gpu",
        "early_ids_yield": "logit_bias_state.restore_when_all_masked.gpu",
    },
    BAD_WORDS: {
        "bad_tokens": "bad_words_state.bad_word_token_ids.gpu",
        "bad_offsets": "bad_words_state.bad_word_offsets.gpu",
        "num_bad_words": "bad_words_state.num_bad_words.gpu",
        "tokens": "req_states.all_token_ids.gpu",
        "bad_words_from": "req_states.prompt_len.gpu",
    },
    NAMED_IDS: {
        "named_ids": "logprob_token_ids_state.token_ids.gpu",
        "num_named": "logprob_token_ids_state.num_token_ids.gpu",
    },
    EXTRAS: {"tokens": "req_states.all_token_ids.gpu"},
}
# Host arrays by slot, which are nonzero where a request uses a group.
_USED_WHERE = {
    MIN_P: "sampling_states.min_p.np",
    PENALTIES: "penalties_state.use_penalty",
    LISTS: "logit_bias_state.use_logit_bias",
    BAD_WORDS: "bad_words_state.num_bad_words.np",
    NAMED_IDS: "logprob_token_ids_state.num_token_ids.np",
}
ALL_GROUPS = sum(_GROUPS)
MEMBERS = (*_ALWAYS.values(), *(path for group in _GROUPS.values() for path in group.values()), *_USED_WHERE.values())


class BoundState:
    """sampler: vLLM's, with `logit_bias_state`, `bad_words_state` and `custom_processors` as attributes.
    extras:  the settings that vLLM has no tensors for.
    custom:  by slot, whether a custom logits processor edits the request's rows.
    by_slot: what each slot's request uses, as of the last `refresh`.
    is_stale: whether vLLM has admitted a request since then.
    """

    def __init__(self, sampler: Any, engine: EngineSampler) -> None:
        self._sampler, self._engine, self.extras = sampler, engine, engine.make_extras()
        self.custom = np.zeros(engine.max_slots, bool)
        self.by_slot = np.zeros(engine.max_slots, np.uint8)
        self._read_used = attrgetter(*_USED_WHERE.values())
        self._owners = [getattr(sampler, path.partition(".")[0]) for path in _USED_WHERE.values()][1:]  # min-p has none
        self._in_use: list[Any] = [0] * len(self._owners)
        self._always, self.is_stale = _ALWAYS | _draft_temperature(sampler.sampling_states), True
        self._mirrors: dict[int, _Mirror] = {}
        self._current: set[int] = set()

    def publish(self) -> None:
        """vLLM's `apply_staged_writes`, less the groups that no slot uses. Each is copied whole once one does.

        It is copied once more when its last user is replaced, since drafts are drawn with every group bound.
        """
        sampler, self.is_stale = self._sampler, True
        sampler.sampling_states.apply_staged_writes()
        before, self._in_use = self._in_use, list(map(np.count_nonzero, self._read_used(sampler)[1:]))
        for owner, was_used, is_used in zip(self._owners, before, self._in_use, strict=True):
            if was_used or is_used:
                owner.apply_staged_writes()
        for owner in (*sampler.custom_processors, sampler.thinking_budget_state, sampler.trace_replay_state):
            if owner is not None:
                owner.apply_staged_writes()

    def refresh(self) -> None:
        if not self.is_stale:
            return
        sampler, self.is_stale, self._current = self._sampler, False, set()
        budgets, traces = sampler.thinking_budget_state, sampler.trace_replay_state
        columns = list(self._read_used(sampler))  # in the order of their bits
        columns.append(sampler.sampling_states.num_logprobs >= 0)
        columns.append(self.custom | budgets.use_thinking_budget if budgets.enabled else self.custom)
        if traces is not None:
            columns.append(traces.trace_len.np)
        self.by_slot = np.packbits(np.array(columns, bool), axis=0, bitorder="little")[0]
        if self.extras.slots:
            self.by_slot = self.by_slot.astype(np.uint16)
            self.by_slot[list(self.extras.slots)] |= EXTRAS

    def binding(self, uses: int) -> Binding:
        """It holds only the groups that are used, and is good until `refresh` finds a change."""
        groups = uses & ALL_GROUPS
        if groups not in self._mirrors:
            paths = {name: at for bit, group in _GROUPS.items() if groups & bit for name, at in group.items()}
            extras = self.extras if groups & EXTRAS else None
            self._mirrors[groups] = _Mirror(self._sampler, self._engine, extras, self._always | paths)
        if groups not in self._current:
            self._mirrors[groups].copy()
            self._current.add(groups)
        return self._mirrors[groups].binding


def _draft_temperature(states: Any) -> dict[str, str]:
    """From 0.36 on, `draft_temperature_scale` gives the drafter a temperature of its own."""
    is_own = getattr(states, "draft_temperature", states.temperature) is not states.temperature
    return {"draft_temperature": "sampling_states.draft_temperature.gpu"} if is_own else {}


class _Mirror:
    """Binds the tables of some groups, which never move, and a copy of their values by slot."""

    def __init__(self, sampler: Any, engine: EngineSampler, extras: Extras | None, paths: dict[str, str]) -> None:
        tensors = {name: attrgetter(path)(sampler) for name, path in paths.items()}
        # The widest come first, so that each is aligned.
        names = sorted((name for name in tensors if tensors[name].dim() == 1), key=lambda name: -tensors[name].itemsize)
        self._sampler, self._read = sampler, attrgetter(*(paths[name] for name in names))
        self._sources: dict[tuple[int, ...], list[Tensor]] = {}  # vLLM cycles through a few buffers
        sizes = [tensors[name].nbytes // 4 for name in names]
        with torch.inference_mode(False):
            self._copy = torch.empty(sum(sizes), dtype=torch.int32, device=engine.device)
            for name, part in zip(names, self._copy.split(sizes), strict=True):
                tensors[name] = part.view(tensors[name].dtype)
        self.binding = engine.bind(EngineState(**tensors), extras)

    def copy(self) -> None:
        tensors = self._read(self._sampler)
        addresses = tuple(map(Tensor.data_ptr, tensors))
        if addresses not in self._sources:
            self._sources[addresses] = [tensor.view(torch.int32) for tensor in tensors]
        torch.cat(self._sources[addresses], out=self._copy)
