"""The tensors that vLLM's sampler keeps for each slot, bound to an `EngineSampler`.

Most of them lie in host memory, where each costs every row a read over the bus. So a step binds only the groups that
its batch uses. vLLM moves them to other buffers whenever it admits a request, and cycles through a few such buffers.
"""

from functools import cache
from operator import attrgetter
from typing import Any

import numpy as np

from trt_sampler.engine import Binding, EngineSampler, EngineState

# What a request may use.
MIN_P, PENALTIES, LISTS, BAD_WORDS, NAMED_IDS, LOGPROBS, ENGINE_EDITS, TRACE = (1 << bit for bit in range(8))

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
    """sampler: vLLM's, with `logit_bias_state` and `bad_words_state` as attributes.
    custom:  by slot, whether a custom logits processor edits the request's rows.
    """

    def __init__(self, sampler: Any, engine: EngineSampler) -> None:
        self._sampler, self._engine = sampler, engine
        self.custom = np.zeros(engine.max_slots, bool)
        self._read_used = attrgetter(*_USED_WHERE.values())
        self._seen: tuple[Any, Any] = (None, None)
        self._current: dict[int, Binding] = {}
        self._by_addresses: dict[tuple[int, ...], Binding] = {}
        self.by_slot = np.zeros(engine.max_slots, np.uint8)

    def uses(self, slots: np.ndarray) -> int:
        """All that the requests in these slots use."""
        sampler = self._sampler
        temperature, prefill = sampler.sampling_states.temperature.gpu, sampler.req_states.prefill_len.gpu
        if temperature is not self._seen[0] or prefill is not self._seen[1]:
            self._seen = temperature, prefill
            self._after_admission()
        return int(np.bitwise_or.reduce(self.by_slot[slots]))

    def binding(self, uses: int) -> Binding:
        """To be called after `uses`."""
        groups = uses & ALL_GROUPS
        if (binding := self._current.get(groups)) is None:
            names, read = _fields(groups)
            tensors = read(self._sampler)
            addresses = (groups, *[tensor.data_ptr() for tensor in tensors])
            if (binding := self._by_addresses.get(addresses)) is None:
                state = EngineState(**dict(zip(names, tensors, strict=True)))
                binding = self._by_addresses[addresses] = self._engine.bind(state)
            self._current[groups] = binding
        return binding

    def _after_admission(self) -> None:
        sampler = self._sampler
        budgets, traces = sampler.thinking_budget_state, sampler.trace_replay_state
        columns = list(self._read_used(sampler))  # in the order of their bits
        columns.append(sampler.sampling_states.num_logprobs >= 0)
        columns.append(self.custom | budgets.use_thinking_budget if budgets.enabled else self.custom)
        if traces is not None:
            columns.append(traces.trace_len.np)
        self.by_slot = np.packbits(np.array(columns, bool), axis=0, bitorder="little")[0]
        self._current = {}


@cache
def _fields(groups: int) -> tuple[tuple[str, ...], "attrgetter[Any]"]:
    paths = _ALWAYS | {name: path for bit, group in _GROUPS.items() if groups & bit for name, path in group.items()}
    return tuple(paths), attrgetter(*paths.values())
