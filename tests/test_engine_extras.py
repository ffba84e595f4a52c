"""`Extras`: the settings that an engine has no tensors for. test_engine.py compares random ones with `TorchSampler`."""

import math

import pytest
import torch

from tests.support import no_sync
from tests.test_engine import ROW, engine, entry, ints
from tests.toy_engine import run
from trt_sampler import SamplingParams
from trt_sampler.engine import EngineState

THINKING = {"thinking_start_ids": [1], "thinking_end_ids": [4], "thinking_forced_ids": [3, 4]}


class Greedy:
    """Two greedy slots with the tokens [1, 0], of which the first is the prompt."""

    def __init__(self, device, max_ids=8, **options):
        self.sampler = engine(device, max_slots=2, max_seq_len=8, **options)
        self.extras = self.sampler.make_extras(max_ids)
        self.state = EngineState(
            temperature=torch.zeros(2, device=device),
            seeds=torch.zeros(2, dtype=torch.int64, device=device),
            tokens=torch.tensor([[1, 0]] * 2, dtype=torch.int32, device=device),
        )
        self.binding = self.sampler.bind(self.state, self.extras)
        self.logits, self.lengths = torch.tensor([ROW] * 2, device=device), ints(2).to(device) + 2

    def set(self, slot, **fields):
        self.extras.set(slot, SamplingParams(**fields), prompt_length=1)

    def step(self, binding=None):
        return self.sampler.step(binding or self.binding, self.logits, lengths=self.lengths, flat=True).tokens


def test_a_slot_has_its_latest_settings_and_no_others(device):
    slots = Greedy(device)
    assert slots.step().tolist() == [0, 0]
    slots.set(1, forced_token_ids=[0, 4], no_repeat_ngram_size=1)
    assert slots.step().tolist() == [0, 4]
    slots.set(1, no_repeat_ngram_size=1)
    slots.set(0, thinking_token_budget=1, **THINKING)
    assert slots.step().tolist() == [3, 2]
    assert slots.step(slots.sampler.bind(slots.state)).tolist() == [0, 0]
    slots.extras.clear(0)
    assert (slots.step().tolist(), slots.extras.slots) == ([0, 2], {1})
    slots.set(1, typical_p=1.0)
    assert (slots.step().tolist(), slots.extras.slots) == ([0, 0], set())


def test_a_greedy_slot_has_no_filter(device):
    slots = Greedy(device)
    slots.set(0, xtc_probability=1.0, typical_p=0.45, watermark_key=1, watermark_context=1)
    assert slots.step().tolist() == [0, 0]


def test_a_window_takes_the_place_of_the_states_counts(device):
    entries = [entry(output=[0, 1], presence_penalty=9.0, penalty_last_n=last_n) for last_n in (None, 2, 1, 0)]
    out = run(engine(device, max_seq_len=8, logprobs_mode="processed_logits"), entries, [ROW] * 4, logprobs=5)
    logits = out.logprobs[:, 1:].gather(1, out.logprob_ids[:, 1:].argsort())[:, :2].cpu() - torch.tensor(ROW[:2])
    assert logits.round().tolist() == [[-9, -9], [-9, -9], [0, -9], [0, 0]]


def test_a_processed_row_keeps_its_extra_settings(device):
    entries = [entry(logit_bias={4: 9.0}, no_repeat_ngram_size=1), entry(forced_token_ids=[3])]
    given = {"processed_logits": torch.tensor([[3.0, 1, 2, -math.inf, 0]]), "processed_rows": ints(2)}
    assert run(engine(device, max_seq_len=8), entries, [ROW] * 2, **given).tokens.tolist() == [[2], [3]]


def test_drafts_count_towards_a_thinking_budget(device):
    entries = [entry(output=[1], drafts=drafts, thinking_token_budget=1, **THINKING) for drafts in ([0, 3, 4], [0, 0])]
    out = run(engine(device, max_drafts=3, max_seq_len=8), entries, [ROW] * 7)
    assert out.tokens.tolist() == [[0, 3, 4, 0], [0, 3, -1, -1]]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"temperature": 0.5}, "temperature is not among the extra settings"),
        ({"repetition_detection": {"max_pattern_size": 2, "min_count": 2}}, "repetition_detection is not among"),
        ({"embedding_bias": torch.zeros(5)}, "embedding_bias is not among"),
        ({"ignore_eos": True}, "ignore_eos is not among"),
        ({"forced_token_ids": [5]}, "forced_token_ids holds id 5, outside the vocabulary"),
        ({"dry_multiplier": 1.0, "dry_breaker_ids": [[1, 9]]}, "dry_breaker_ids holds id 9"),
        ({"forced_token_ids": [1] * 5}, "forced_token_ids would take 5 ids, and extra settings have room for 4"),
        ({"top_p_base": "top_k"}, "top_p_base='top_k' cannot replace the sampler's 'row'"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_wrong_settings_are_refused_by_name_and_change_nothing(fields, message):
    slots = Greedy("cpu", max_ids=4, top_p_base="row")
    slots.set(0, forced_token_ids=[2] * 4, dry_multiplier=1.0, dry_breaker_ids=[1])  # it is full
    with pytest.raises(ValueError, match=message):
        slots.set(0, **fields)
    assert slots.step().tolist() == [2, 0]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda it: it.set(2, typical_p=0.5), r"slot must be in \[0, 1\]"),
        (lambda it: it.extras.clear(-1), r"slot must be in \[0, 1\]"),
        (lambda it: it.extras.set(0, {}, prompt_length=1), "params must be a SamplingParams"),
        (lambda it: it.extras.set(0, SamplingParams(), prompt_length=9), r"prompt_length must be in \[0, 8\]"),
        (
            lambda it: engine("cpu").make_extras().set(0, SamplingParams(no_repeat_ngram_size=2), prompt_length=1),
            "no_repeat_ngram_size reads the request's tokens",
        ),
        (lambda it: engine("cpu").bind(it.state, it.extras), "must come from this sampler"),
        (lambda it: it.sampler.bind(EngineState(), it.extras), "need a state that has tokens"),
        (lambda it: it.sampler.bind(EngineState(tokens=ints(2, 9)), it.extras), "more than max_seq_len=8"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_wrong_call_is_refused_by_name(call, message):
    with pytest.raises(ValueError, match=message):
        call(Greedy("cpu"))


@pytest.mark.gpu
def test_a_change_never_waits_and_a_graph_reads_it():
    slots, graph = Greedy("cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        tokens = slots.step()
    with no_sync():
        slots.set(0, forced_token_ids=[0, 3])
        slots.set(1, forced_token_ids=[0, 4])
        slots.extras.clear(0)
        graph.replay()
    assert tokens.tolist() == [0, 4]


def test_filters_and_forced_ids_need_no_tokens(device):
    sampler = engine(device, max_slots=2, max_list_ids=0)
    extras = sampler.make_extras()
    extras.set(0, SamplingParams(forced_token_ids=[3, 4]), prompt_length=5)
    extras.set(1, SamplingParams(top_n_sigma=0.001), prompt_length=5)
    logits, lengths = torch.tensor([ROW] * 2, device=device), ints(2).to(device) + 6
    out = sampler.step(sampler.bind(EngineState(), extras), logits, lengths=lengths, max_kept_ids=4)
    assert (out.tokens.tolist(), out.kept_counts.tolist()) == ([[4], [ROW.index(max(ROW))]], [1, 1])


def test_lists_given_by_address_can_move_under_one_binding(device):
    sampler, ids = engine(device, max_slots=1), torch.tensor([3, 4], dtype=torch.int32, device=device)
    biases, address = torch.tensor([99.0], device=device), torch.tensor([ids.data_ptr()], device=device)
    one = ints(1).to(device) + 1
    state = EngineState(bias_ids=address, biases=biases[None], num_biases=one, top_k=one)
    binding, logits = sampler.bind(state), torch.tensor([ROW], device=device)
    assert sampler.step(binding, logits, lengths=one).tokens.item() == 3
    address += ids.itemsize
    assert sampler.step(binding, logits, lengths=one).tokens.item() == 4
