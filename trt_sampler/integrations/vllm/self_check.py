"""Gives the same probe requests to vLLM's samplers and to ours, in the slots of an engine that has no requests yet.

The two have different noise. So a probe that samples is judged by its processed logprobs, which hold its whole kept
set, and a probe with drafts is built so that its outcome is certain.
"""

import copy
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from vllm import SamplingParams
from vllm.v1.worker.gpu.input_batch import InputBatch, InputBuffers
from vllm.v1.worker.gpu.sample.prompt_logprob import compute_prompt_logprobs_with_chunking

from trt_sampler.integrations.plug_in import VLLM
from trt_sampler.integrations.vllm import samplers, scores

_WIDTH = 16  # so many tokens have a finite logit
_PROMPT, _OUTPUT = [3, 1], [2, 0, 2]
_PENALTIES = {"repetition_penalty": 1.3, "frequency_penalty": 0.37, "presence_penalty": 0.21}
_SETTINGS: list[dict[str, Any]] = [
    {"temperature": 0, "logit_bias": {9: 3.1}},
    {"temperature": 0.7, "top_k": 5},
    {"temperature": 1.4, "top_p": 0.8, "min_p": 0.05},
    {"top_k": 9, "top_p": 0.7, "logit_bias": {1: 0.9}, **_PENALTIES},
    {"min_p": 0.3, "allowed_token_ids": [1, 2, 5, 14]},
    {"min_tokens": 9, "stop_token_ids": [1], "_bad_words_token_ids": [[4], [2, 3], [1, 5]]},
    {"logprobs": 2, "logprob_token_ids": [7, 2]},
]
_LIKELY, _RARE, _DRAFTERS = 4, 5, 6  # the target's best token, one that it all but bans, and the drafter's best


class _Probe(NamedTuple):
    """logits:       [_WIDTH], of each of its rows.
    draft_logits: for each draft, the drafter's logit of the rare token. Its best is 0.
    """

    settings: dict[str, Any]
    logits: Tensor
    drafts: Sequence[int] = ()
    draft_logits: Sequence[float] = ()

    def __str__(self) -> str:
        return f"{self.settings}" + (f" with the drafts {self.drafts}" if self.drafts else "")


def run(runner: Any, take_over: Callable[[Any], samplers.Sampler]) -> None:
    """`take_over` makes our sampler from one of vLLM's. Raises UnsupportedEngine where the two disagree."""
    with VLLM.self_check():
        slope = torch.arange(_WIDTH) * -0.25 + 1
        plain = [_Probe(settings, slope) for settings in _SETTINGS]
        for mode in dict.fromkeys([runner.sampler.logprobs_mode, "processed_logprobs"]):
            theirs = copy.copy(runner.sampler)
            theirs.logprobs_mode = mode
            ours = take_over(theirs)
            _compare(runner, ours, (ours, theirs), plain)
            _compare_prompts(ours, _logits(runner, slope.expand(3, -1)))
        if runner.rejection_sampler is not None:
            verifier = copy.copy(runner.rejection_sampler)
            verifier.sampler = theirs
            for probes in _with_drafts(verifier.num_speculative_steps, runner.speculator.draft_logits is not None):
                _compare(runner, ours, (samplers.RejectionSampler(verifier, ours), verifier), probes)


def _with_drafts(count: int, has_logits: bool) -> Iterator[list[_Probe]]:
    def row(rare: float) -> Tensor:
        return _two_tokens(_LIKELY, rare)

    cold, last_fails = {"temperature": 0.5}, [_LIKELY] * (count - 1) + [_RARE]
    yield [
        _Probe(cold, row(-20), [_LIKELY] * count),
        _Probe(cold, row(-20), last_fails),
        _Probe({"temperature": 0, "frequency_penalty": 2.0}, row(-1), [_LIKELY] * count),
    ]
    if has_logits:
        # A draft that the target finds a little likelier than the drafter did must stand, and one that it finds e^10
        # times less likely must fall. Both are so rare that another temperature for the drafter turns one around.
        stands, falls = [-20.25], [-15.0]
        outcomes = (stands * count, falls * count, stands * (count - 1) + falls)
        yield [_Probe(cold, row(-20), [_RARE] * count, logits) for logits in outcomes]


def _compare(runner: Any, ours: samplers.Sampler, sides: tuple[Any, Any], probes: list[_Probe]) -> None:
    size = ours.req_states.max_num_reqs
    for some in (probes[start : start + size] for start in range(0, len(probes), size)):
        logits = _logits(runner, torch.cat([probe.logits.expand(1 + len(probe.drafts), -1) for probe in some]))
        with _admitted(ours, some) as slots, _drafted(runner, slots, some) as more:
            batch = _batch(slots, some, logits.device)
            found, expected = (_read(side(logits.clone(), batch, *more), batch) for side in sides)
        for probe, (tokens, logprobs), (their_tokens, their_logprobs) in zip(some, found, expected, strict=True):
            if probe.drafts or probe.settings.get("temperature") == 0:
                VLLM.require_agreement("tokens", probe, tokens, their_tokens)
            VLLM.require_agreement("kept sets", probe, logprobs.isfinite(), their_logprobs.isfinite())
            VLLM.require_agreement("logprobs", probe, logprobs, their_logprobs)


def _compare_prompts(ours: samplers.Sampler, logits: Tensor) -> None:
    arguments = torch.tensor([0, 7, 3], device=logits.device), logits, torch.clone, 2, ours.logprobs_mode
    sides = scores.of_prompt(ours.engine, *arguments), compute_prompt_logprobs_with_chunking(*arguments)
    for what, found, expected in zip(("ids", "logprobs", "ranks"), *sides, strict=True):
        VLLM.require_agreement(what, "a prompt", found, expected)


def _read(output: Any, batch: Any) -> list[tuple[list[int], Tensor]]:
    """For each entry, its tokens, and the reported logprobs of their rows by token id."""
    ids, values = (part[:, 1:].cpu() for part in output.logprobs_tensors[:2])
    places = ids.long().where(values.isfinite(), _WIDTH)  # tokens that tie at -inf may come in any order
    by_id = torch.full((len(ids), _WIDTH + 1), -torch.inf).scatter_(1, places, values)
    entries = zip(output.sampled_token_ids.tolist(), output.num_sampled.tolist(), batch.cu_num_logits_np, strict=False)
    return [(tokens[:count], by_id[first : first + count]) for tokens, count, first in entries]


@contextmanager
def _admitted(sampler: samplers.Sampler, probes: list[_Probe]) -> Iterator[list[int]]:
    """Gives their slots. The two sides share this state."""
    states, names = sampler.req_states, [f"_probe_{index}_" for index in range(len(probes))]
    tokens = _PROMPT + _OUTPUT
    for name, probe in zip(names, probes, strict=True):
        states.add_request(name, len(_PROMPT), tokens, num_computed_tokens=len(tokens) - 1, max_tokens=16)
        params = SamplingParams(**{"seed": 0, "logprobs": _WIDTH} | probe.settings)
        sampler.add_request(states.req_id_to_index[name], params)
    slots = [states.req_id_to_index[name] for name in names]
    states.apply_staged_writes()
    sampler.apply_staged_writes()
    states.prefill_len.np[slots] -= 1  # as if a step had drawn the last token, for only then do drafts count
    states.prefill_len.copy_to_uva()
    try:
        yield slots
    finally:
        for name in reversed(names):  # which leaves the free slots in their order
            states.remove_request(name)


@contextmanager
def _drafted(runner: Any, slots: list[int], probes: list[_Probe]) -> Iterator[tuple[Any, ...]]:
    """Gives a verifier's third argument, where the probes have draft logits."""
    if not probes[0].draft_logits:
        yield ()
        return
    cache = runner.speculator.draft_logits
    before = cache.values[slots]
    rows = torch.stack([_two_tokens(_DRAFTERS, rare) for probe in probes for rare in probe.draft_logits])
    cache.values[slots] = _widened(rows, before.shape[2]).to(before).view_as(before)
    try:
        yield (cache,)
    finally:
        cache.values[slots] = before


def _batch(slots: list[int], probes: list[_Probe], device: torch.device) -> Any:
    def on_device(values: Any, dtype: torch.dtype = torch.int32) -> Tensor:
        return torch.tensor(values, dtype=dtype, device=device)

    length, sizes = len(_PROMPT + _OUTPUT), np.array([1 + len(probe.drafts) for probe in probes])
    depths, bounds = np.concatenate([np.arange(size) for size in sizes]), np.cumsum([0, *sizes], dtype=np.int32)
    return dataclasses.replace(
        InputBatch.make_dummy(len(slots), len(depths), InputBuffers(len(slots), len(depths), device)),
        idx_mapping=on_device(slots, torch.int64),
        idx_mapping_np=np.array(slots),
        expanded_idx_mapping=on_device(np.repeat(slots, sizes), torch.int64),
        expanded_local_pos=on_device(depths),
        num_draft_tokens=len(depths) - len(slots),
        seq_lens=on_device(length - 1 + sizes),
        seq_lens_cpu_upper_bound=torch.tensor(length - 1 + sizes, dtype=torch.int32),
        input_ids=on_device([token for probe in probes for token in (_OUTPUT[-1], *probe.drafts)]),
        positions=on_device(length - 1 + depths, torch.int64),
        logits_indices=torch.arange(len(depths), device=device),
        cu_num_logits=on_device(bounds),
        cu_num_logits_np=bounds,
    )


def _two_tokens(best: int, rare: float) -> Tensor:
    row = torch.full((_WIDTH,), -torch.inf)
    row[best], row[_RARE] = 0, rare
    return row


def _logits(runner: Any, rows: Tensor) -> Tensor:
    states = runner.sampler.req_states
    return _widened(rows, states.vocab_size).to(states.device, runner.model_config.head_dtype)


def _widened(rows: Tensor, width: int) -> Tensor:
    return torch.nn.functional.pad(rows, (0, width - _WIDTH), value=-torch.inf)
