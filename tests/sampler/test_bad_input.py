"""Bad input raises a ValueError that names the field and the value, and changes nothing."""

import dataclasses
import enum
import re
import tracemalloc
from contextlib import contextmanager

import numpy as np
import pytest
import torch

from tests.sampler.helpers import INF, NAN, emit, ints, resume, tokens_of
from tests.support import add, make_sampler, step
from trt_sampler import FinishReason, NoFreeSlots, Request, SamplingParams, StepInputs, StepOutputs, TorchSampler

VOCAB = 40


def refused(*words):
    return pytest.raises(ValueError, match=".*".join(re.escape(str(word)) for word in words))


@contextmanager
def unchanged(sampler):
    records, free = sampler.core.table.records.clone(), sampler.num_free_slots
    yield
    assert torch.equal(sampler.core.table.records, records)
    assert sampler.num_free_slots == free


BAD_VALUES = {
    "top_n_sigma": [-0.5, NAN, INF],
    "typical_p": [-0.25, 1.5, NAN],
    "epsilon_cutoff": [-0.25, 1.5, NAN],
    "eta_cutoff": [-0.25, 1.5, NAN],
    "xtc_probability": [-0.25, 1.5, NAN],
    "xtc_threshold": [-0.25, 1.5, NAN],
    "temperature_last": [1],
    "watermark_key": [],  # its errors hide the value: see test_refused_settings.py
    "watermark_context": [0, 65, 1.5],
    "penalty_last_n": [-1, 1.5],
    "dry_multiplier": [-0.5, NAN, INF],
    "dry_base": [0.5, NAN, INF],
    "dry_allowed_length": [0, 1.5],
    "dry_penalty_last_n": [-1, 1.5],
    "dry_breaker_ids": [3, "word"],
    "no_repeat_ngram_window": [-1, 1.5],
    "forced_token_ids": [3, "word"],
    "thinking_token_budget": [-1, 1.5],
    "thinking_start_ids": [[], 3],
    "thinking_end_ids": [[], 3],
    "thinking_forced_ids": [[], 3],
    "thinking_exit_ids": [[], 3],
    "repetition_detection": [3, True],
    "temperature": [-0.5, NAN, INF, "hot", True],
    "top_k": [-2, 2.5, True, 2**63],
    "top_p": [-0.25, 1.5, NAN],
    "min_p": [-0.25, 1.5, NAN],
    "seed": [2**64, -(2**63) - 1, 1.5],
    "top_p_decay": [0, 1.5, NAN],
    "top_p_min": [-0.25, 1.5],
    "top_p_base": ["whole", 1],
    "top_p_reset_ids": [-1, "x"],
    "repetition_penalty": [0, -1, INF, NAN, np.float16(0)],
    "presence_penalty": [INF, NAN, 1e39, np.float16(INF)],
    "frequency_penalty": [-INF, NAN, "1"],
    "prompt_ignore_length": [-1, 0.5],
    "logit_bias": [[1, 2]],
    "embedding_bias": [[0.5], torch.tensor([1]), torch.tensor([[0.5]])],
    "allowed_token_ids": [[], 3, "abc", {1: 2.0}],
    "bad_token_ids": [3, "word"],
    "no_repeat_ngram_size": [-1, 2.0],
    "stop_token_ids": [3, "stop"],
    "min_tokens": [-1, 1.5],
    "min_tokens_banned_ids": [-1, "2"],
    "max_tokens": [-1, INF],
    "end_id": [-1, 2.0, 2**31, "</s>"],
    "ignore_eos": [1, "yes"],
    "logprobs": [-1, True],
    "logprobs_mode": ["final"],
    "logprob_token_ids": [3],
    "prompt_logprobs": [-1, True],
    "return_entropy": [1],
    "return_kept_ids": [1],
    "n": [0, 1.5],
    "best_of": [0],
    "use_beam_search": ["yes"],
    "length_penalty": [NAN, 101],
    "early_stopping": ["always", 1],
    "beam_search_diversity_rate": [NAN, INF],
    "beam_width_array": [[], 2],
}


def test_every_field_has_a_bad_value_below():
    assert set(BAD_VALUES) == {field.name for field in dataclasses.fields(SamplingParams)}


@pytest.mark.parametrize(
    ("name", "value"), [(name, value) for name, values in BAD_VALUES.items() for value in values], ids=str
)
def test_params_refuse_a_bad_value(name, value):
    with refused(name, value):
        SamplingParams(**{name: value})


@pytest.mark.parametrize(
    ("params", "words"),
    [
        ({"logit_bias": {3: NAN}}, ["logit_bias[3]", "nan"]),
        ({"logit_bias": {3: INF}}, ["logit_bias[3]", "inf"]),
        ({"logit_bias": {3: -(10**400)}}, ["logit_bias[3]", "-1000"]),
        ({"logit_bias": {"3": 1}}, ["logit_bias id", "'3'"]),
        ({"logit_bias": {-3: 1}}, ["logit_bias id", -3]),
        ({"allowed_token_ids": [1, -2]}, ["allowed_token_ids[1]", -2]),
        ({"bad_token_ids": [1, [2, -3]]}, ["bad_token_ids[1][1]", -3]),
        ({"stop_token_ids": [[]]}, ["stop_token_ids[0]", "empty"]),
        ({"stop_token_ids": ["\n"]}, ["stop_token_ids[0]", r"'\n'"]),
        ({"min_tokens": 5, "max_tokens": 4}, ["min_tokens", "max_tokens=4", 5]),
        ({"n": 3, "best_of": 2, "temperature": 1}, ["best_of", "n=3", 2]),
        ({"n": 2}, ["n=2", "greedy"]),
        ({"best_of": 2}, ["best_of=2", "greedy"]),
        ({"length_penalty": 1.0}, ["length_penalty=1.0", "use_beam_search"]),
    ],
)
def test_params_refuse_bad_entries_and_combinations(params, words):
    with refused(*words):
        SamplingParams(**params)


def test_params_are_frozen_hashable_copies():
    stops, bias = [[1, 2]], {1: 2.0}
    params = SamplingParams(stop_token_ids=stops, logit_bias=bias)
    stops[0].clear()
    bias.clear()
    assert params in {SamplingParams(stop_token_ids=[(1, 2)], logit_bias={1: 2})}
    with pytest.raises(dataclasses.FrozenInstanceError):
        params.top_k = 2


def test_numpy_and_torch_values_are_taken():
    params = {
        "temperature": np.float16(0),
        "end_id": np.int64(5),
        "stop_token_ids": torch.tensor([[1, 2]]),
        "n": None,
    }
    assert emit("cpu", [1, 2, 3], prompt=np.arange(3), **params).token_ids == [1, 2]


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("vocab_size", 0),
        ("vocab_size", 2**20 + 1),
        ("vocab_size", 8.0),
        ("max_num_sequences", 0),
        ("max_seq_len", 2**24 + 1),
        ("max_draft_len", 128),
        ("max_beam_width", 1025),
        ("max_steps_in_flight", 0),
        ("max_logit_bias", 4096),
        ("max_logprobs", 2049),
        ("max_kept_ids", -1),
        ("relaxed_delta", NAN),
        ("seed", "x"),
        ("device", "gpu"),
        ("device", "meta"),
        ("device", None),
        ("backend", "triton"),
        ("on_build_failure", "ignore"),
        ("acceptance", "typical"),
    ],
)
def test_args_refuse_a_bad_value(name, value):
    with refused(name, value):
        TorchSampler.Args(**{"vocab_size": 8, name: value})


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"prompt_ids": "text"}, ["prompt_ids", "text"]),
        ({"prompt_ids": [1, -5]}, ["prompt_ids[1]", -5]),
        ({"prompt_ids": [2**32]}, ["prompt_ids[0]", 2**32]),
        ({"prompt_ids": torch.tensor([[1, 2]])}, ["prompt_ids[0]", [1, 2]]),
        ({"prompt_ids": torch.tensor([1.5])}, ["prompt_ids[0]", 1.5]),
        ({"params": {"top_k": 2}}, ["params", "top_k"]),
        ({"logits_processors": [3]}, ["logits_processors", [3]]),
        ({"logits_processors": print}, ["logits_processors", "a list"]),
        ({"output_ids": [-1]}, ["output_ids[0]", -1]),
        ({"output_ids": [1], "params": SamplingParams(temperature=1, n=2)}, ["output_ids", "one sample"]),
        ({"params": SamplingParams(temperature=1, n=10**9)}, ["n and best_of", 10**9]),
    ],
)
def test_request_refuses_a_bad_value(fields, words):
    with refused(*words):
        Request(**{"prompt_ids": [0], **fields})


LIMITS = {
    "max_num_sequences": 3,
    "max_seq_len": 8,
    "max_logit_bias": 2,
    "max_stop_words": 3,
    "max_bad_words": 2,
    "max_word_tokens": 6,
    "max_logprobs": 4,
    "max_logprob_token_ids": 2,
}


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"prompt": [0, 40]}, ["prompt_ids", "id 40"]),
        ({"output": [41]}, ["output_ids", "id 41"]),
        ({"end_id": 40}, ["end_id", "id 40"]),
        ({"end_id": 40, "ignore_eos": True}, ["end_id", "id 40"]),
        ({"logit_bias": {40: 1}}, ["logit_bias", "id 40"]),
        ({"allowed_token_ids": [1, 40]}, ["allowed_token_ids", "id 40"]),
        ({"bad_token_ids": [[40, 1]]}, ["bad_token_ids", "id 40"]),
        ({"stop_token_ids": [[1, 40]]}, ["stop_token_ids", "id 40"]),
        ({"top_p_reset_ids": 40}, ["top_p_reset_ids", "id 40"]),
        ({"logprob_token_ids": [40]}, ["logprob_token_ids", "id 40"]),
        ({"embedding_bias": torch.zeros(39)}, ["embedding_bias", [40], [39]]),
        ({"prompt": [0] * 8}, ["prompt_ids", 8, "max_seq_len=8"]),
        ({"output": [0] * 7}, ["output_ids", 7, "max_seq_len"]),
        ({"output": [0] * 2, "max_tokens": 2}, ["output_ids", 2, "max_tokens"]),
        ({"temperature": 1, "n": 3}, ["3 slots", "max_num_sequences=3"]),
        ({"logit_bias": {0: 1, 1: 1, 2: 1}}, ["logit_bias", 3, "max_logit_bias=2"]),
        ({"stop_token_ids": [1, 2, 3], "end_id": 4}, ["stop_token_ids", 4, "max_stop_words=3"]),
        ({"bad_token_ids": [1, 2, 3]}, ["bad_token_ids", 3, "max_bad_words=2"]),
        (
            {"bad_token_ids": [[1] * 4], "stop_token_ids": [[2] * 3]},
            ["bad_token_ids", 7, "max_word_tokens=6"],
        ),
        ({"logprobs": 5}, ["logprobs", 5, "max_logprobs=4"]),
        ({"prompt_logprobs": 5}, ["prompt_logprobs", 5, "max_logprobs=4"]),
        ({"logprob_token_ids": [1, 2, 3]}, ["logprob_token_ids", 3, "max_logprob_token_ids=2"]),
    ],
)
def test_add_request_refuses_what_is_outside_the_vocabulary_or_past_a_limit(device, fields, words):
    sampler = make_sampler(VOCAB, device, **LIMITS)
    add(sampler)
    with unchanged(sampler), refused(*words):
        resume(sampler, **fields)


def test_request_at_every_limit_at_once_stays_inside_its_slot(device):
    sampler = make_sampler(VOCAB, device, **LIMITS)
    params = {
        "logit_bias": {0: 1, 39: 2},
        "allowed_token_ids": range(VOCAB),
        "stop_token_ids": [[1, 2], [3, 4], 5],
        "bad_token_ids": [[6, 7], 8],
        "logprobs": 4,
        "logprob_token_ids": [1, 2],
    }
    requests = [add(sampler, [9], **params) for _ in range(3)]
    for _ in range(7):
        step(sampler, requests, torch.zeros(3, VOCAB))
    assert [(tokens_of(request), request.finished) for request in requests] == [([39] * 7, True)] * 3


def test_default_limits_take_more_than_openai_style_servers_do():
    sampler = make_sampler(2000)
    stops = [range(start, start + 50) for start in range(64)]
    add(
        sampler,
        logit_bias=dict.fromkeys(range(1024), 100),
        stop_token_ids=stops,
        logprobs=20,
        prompt_logprobs=20,
    )
    assert sampler.num_free_slots == 63


BAD_STEPS = {
    "too few rows": (lambda device: {"logits": torch.zeros(1, VOCAB, device=device)}, ["logits", 2, [1, 40]]),
    "too many rows": (
        lambda device: {"logits": torch.zeros(3, VOCAB, device=device)},
        ["logits", 2, [3, 40]],
    ),
    "too few columns": (
        lambda device: {"logits": torch.zeros(2, 39, device=device)},
        ["logits", 40, [2, 39]],
    ),
    "three dimensions": (
        lambda device: {"logits": torch.zeros(2, 1, VOCAB, device=device)},
        ["logits", [2, 1, 40]],
    ),
    "float64": (
        lambda device: {"logits": torch.zeros(2, VOCAB, device=device).double()},
        ["logits", "float64"],
    ),
    "integers": (lambda device: {"logits": torch.zeros(2, VOCAB, device=device).long()}, ["logits", "int64"]),
    "another device": (lambda device: {"logits": torch.zeros(2, VOCAB, device="meta")}, ["logits", "meta"]),
    "no tensor": (lambda device: {"logits": [[0.0] * VOCAB] * 2}, ["logits", "a tensor"]),
    "narrow bitmask": (lambda device: {"bitmask": ints([[-1]] * 2, device)}, ["bitmask", 2, 1]),
    "short bitmask": (lambda device: {"bitmask": ints([[-1, -1]], device)}, ["bitmask", [1, 2]]),
    "boolean bitmask": (lambda device: {"bitmask": ints([[1, 1]] * 2, device).bool()}, ["bitmask", "bool"]),
    "numpy bitmask": (lambda device: {"bitmask": np.ones((2, 2), np.int32)}, ["bitmask", "a tensor"]),
}


@pytest.mark.parametrize("name", BAD_STEPS)
def test_sample_async_refuses_a_bad_tensor_and_the_step_can_be_repeated(device, name):
    fields, words = BAD_STEPS[name]
    sampler = make_sampler(VOCAB, device, max_steps_in_flight=1)
    requests, logits = [add(sampler), add(sampler)], torch.eye(VOCAB, device=device)[3:5]
    with unchanged(sampler), refused(*words):
        sampler.sample_async(requests, **{"logits": logits, **fields(device)})
    step(sampler, requests, logits)
    assert [tokens_of(request) for request in requests] == [[3], [4]]


@pytest.mark.parametrize("name", BAD_STEPS)
def test_step_refuses_a_bad_input(device, name):
    fields, words = BAD_STEPS[name]
    sampler = make_sampler(VOCAB, device)
    slots = ints(add(sampler, temperature=1, n=2).slots, device)
    batch = StepInputs(**{"logits": torch.zeros(2, VOCAB, device=device), "slots": slots, **fields(device)})
    with unchanged(sampler), refused(*words):
        sampler.step(batch, sampler.make_outputs(2))


@pytest.mark.parametrize(
    ("name", "shape", "words"),
    [
        ("new_tokens", [1], ["new_tokens", [2], [1]]),
        ("status", [2, 4], ["status", [4, 2], [2, 4]]),
        ("scores", [2, 5], ["scores", 6, 5]),
        ("kept_ids", [2, 8], ["kept_ids needs scores"]),
    ],
)
def test_step_refuses_a_bad_output(device, name, shape, words):
    sampler = make_sampler(VOCAB, device)
    slots = ints(add(sampler, temperature=1, n=2).slots, device)
    out = StepOutputs(**{"new_tokens": slots.clone(), name: slots.new_zeros(shape)})
    with unchanged(sampler), refused(*words):
        sampler.step(StepInputs(logits=torch.zeros(2, VOCAB, device=device), slots=slots), out)


def test_logits_with_an_axis_for_drafts_are_refused(device):
    sampler = make_sampler(VOCAB, device)
    with refused("logits", "[rows, vocab]", [1, 3, VOCAB]):
        sampler.sample_async([add(sampler)], torch.zeros(1, 3, VOCAB, device=device))


@pytest.mark.gpu
def test_logits_on_the_host_are_refused():
    sampler = make_sampler(VOCAB, "cuda")
    with refused("logits", "cuda", "cpu"):
        sampler.sample_async([add(sampler)], torch.zeros(1, VOCAB))


def preempted(sampler):
    request = add(sampler)
    sampler.preempt(request)
    return request


@pytest.mark.parametrize(
    ("second", "words"),
    [
        (lambda sampler, first: first, ["requests[1]", "twice"]),
        (lambda sampler, first: Request([0]), ["requests[1]", "not been added"]),
        (lambda sampler, first: add(make_sampler(VOCAB)), ["requests[1]", "not been added"]),
        (lambda sampler, first: preempted(sampler), ["requests[1]", "not been added"]),
        (lambda sampler, first: None, ["requests", "None"]),
    ],
    ids=["twice", "never added", "another sampler's", "preempted", "no request"],
)
def test_sample_async_refuses_a_request_that_it_does_not_hold(second, words):
    sampler = make_sampler(VOCAB)
    first = add(sampler)
    requests = [first, second(sampler, first)]
    with unchanged(sampler), refused(*words):
        sampler.sample_async(requests, torch.zeros(2, VOCAB))


def test_request_is_added_once():
    sampler = make_sampler(VOCAB)
    request = add(sampler)
    with unchanged(sampler), refused("already been added"):
        sampler.add_request(request)
    sampler.cancel(request)
    with unchanged(sampler), refused("already finished"):
        sampler.add_request(request)


@pytest.mark.parametrize("leave", ["cancel", "preempt"])
def test_another_samplers_request_is_not_released(leave):
    sampler, stranger = make_sampler(VOCAB), add(make_sampler(VOCAB))
    add(sampler)
    with unchanged(sampler), refused("another sampler"):
        getattr(sampler, leave)(stranger)
    assert (stranger.finished, len(stranger.slots)) == (False, 1)


def test_a_string_enum_will_do_for_a_choice():
    mode = enum.Enum("Mode", {"TEMPERED": "tempered"}, type=str).TEMPERED
    assert repr(SamplingParams(logprobs_mode=mode).logprobs_mode) == "'tempered'"


@pytest.mark.parametrize("fields", [{"end_id": torch.tensor(2)}, {"stop_token_ids": [torch.tensor(2)]}], ids=str)
def test_a_tensor_in_place_of_an_id_is_shown_as_given(fields):
    with refused(*fields, "an integer", "tensor(2)"):
        SamplingParams(**fields)


def test_too_many_samples_are_refused_before_they_are_made():
    sampler = make_sampler(VOCAB)
    tracemalloc.start()
    try:
        request = Request([0], SamplingParams(temperature=1, n=100_000))
        with pytest.raises(NoFreeSlots):
            sampler.add_request(request)
        sampler.cancel(request)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 16 * 100_000  # a sample takes some 300 bytes


def test_a_request_has_all_its_samples_before_it_is_added():
    def fresh():
        return Request([7], SamplingParams(temperature=1, n=3))

    assert (fresh().num_rows, fresh().live_samples, fresh().row_prefixes()) == (3, [0, 1, 2], [[7]] * 3)
    assert [output.index for output in fresh().outputs] == [0, 1, 2]
    make_sampler(VOCAB).cancel(cancelled := fresh())
    assert [output.finish_reason for output in cancelled.outputs] == [FinishReason.CANCELLED] * 3
    assert cancelled.live_samples == []


@pytest.mark.parametrize("name", ["batch", "out"])
def test_step_refuses_a_tensor_in_place_of_a_record(name):
    sampler = make_sampler(VOCAB)
    slots = torch.tensor(add(sampler).slots, dtype=torch.int32)
    records = {"batch": StepInputs(logits=torch.zeros(1, VOCAB), slots=slots), "out": sampler.make_outputs(1)}
    with unchanged(sampler), refused(name, "must be a Step"):
        sampler.step(**records | {name: slots})
