"""`from_llama_cpp`, and through it DRY, XTC, top-n-sigma and the window, against llama.cpp.

The library is large, so the tests that call it are optional, and the others hold values that it gave:

    micromamba create -y -p ~/llama -c conda-forge 'llama.cpp=9222=cpu*'
    TRT_SAMPLER_TEST_LIBLLAMA=~/llama/lib/libllama.so pytest tests/integrations/test_llama_cpp.py
"""

import math
import random
from dataclasses import replace

import numpy as np
import pytest
import torch

from tests.integrations import llama_cpp
from tests.sampler.helpers import assert_probs, final_probs, random_logits
from tests.sampler.test_dry import looping
from trt_sampler import SamplingParams
from trt_sampler.integrations.params import from_llama_cpp

OFF = {"temperature": 1, "top_k": 0, "top_p": 1, "min_p": 0}
ROW = torch.tensor([1.2, 2.0, -0.4, 1.7, 0.3, 0.9, -2.5, 1.45])
HISTORY = [5, 0, 1, 2, 3, 1, 2, 7, 0, 1, 2]
PENALTIES = {"repeat_penalty": 1.3, "frequency_penalty": 0.2, "presence_penalty": 0.1}
RECORDED = [  # a body, and llama.cpp's probabilities for ROW after HISTORY
    ({}, [0.12554, 0.34127, 0, 0.23455, 0.04076, 0.08629, 0, 0.1716]),
    ({"temperature": 2, "top_k": 5, "top_p": 0.8, "min_p": 0.4}, [0.20371, 0.3039, 0, 0.26157, 0, 0, 0, 0.23083]),
    ({**OFF, "dry_multiplier": 0.8}, [0.17911, 0.39862, 0.03616, 0.07282, 0.07282, 0.13269, 0.00443, 0.10334]),
    (
        {**OFF, "dry_multiplier": 0.8, "dry_base": 2, "dry_allowed_length": 1, "dry_penalty_last_n": 7},
        [0.15367, 0.342, 0.03103, 0.25336, 0.06248, 0.11384, 0.0038, 0.03984],
    ),
    ({**OFF, **PENALTIES}, [0.12673, 0.19199, 0.02451, 0.22739, 0.11206, 0.12289, 0.00681, 0.18761]),
    (
        {**OFF, **PENALTIES, "repeat_last_n": 4},
        [0.10728, 0.19851, 0.02534, 0.31494, 0.07766, 0.14151, 0.00472, 0.13003],
    ),
    ({**OFF, "top_n_sigma": 0.7}, [0.16238, 0.36139, 0, 0.26772, 0, 0, 0, 0.2085]),
    ({**OFF, "top_n_sigma": 0}, [0.13276, 0.29547, 0.0268, 0.21889, 0.05398, 0.09835, 0.00328, 0.17047]),
    (
        {**OFF, "xtc_probability": 1, "xtc_threshold": 0.15},
        [0.27337, 0, 0.05519, 0, 0.11114, 0.20252, 0.00676, 0.35102],
    ),
    ({**OFF, "typical_p": 0.5, "temperature": 0.5}, [0.18632, 0, 0, 0.50648, 0, 0, 0, 0.3072]),
    ({**OFF, "top_k": 6, "typical_p": 0.5, "xtc_probability": 1, "xtc_threshold": 0.25}, [1.0, 0, 0, 0, 0, 0, 0, 0]),
    (
        {**PENALTIES, "dry_multiplier": 0.8, "top_n_sigma": 1.5, "xtc_probability": 1, "xtc_threshold": 0.2},
        [0.18308, 0.30771, 0, 0.06607, 0.15698, 0.17617, 0, 0.10998],
    ),
    ({"samplers": ["top_p", "top_k"], "top_k": 4, "top_p": 0.7}, [0.16238, 0.36139, 0, 0.26772, 0, 0, 0, 0.2085]),
    (
        {"samplers": ["temperature", "min_p", "top_p"], "temperature": 0.5, "min_p": 0.15, "top_p": 0.75},
        [0, 0.53144, 0, 0.29166, 0, 0, 0, 0.1769],
    ),
]


@pytest.fixture(scope="module")
def library():
    return llama_cpp.load()


def our_probs(device, params, row, history):
    settings = {name: value for name, value in vars(params).items() if not name.startswith("logprob")}
    return final_probs(device, row, history[:4], history[4:], **settings)


def converted(body):
    return from_llama_cpp(body, dry_breaker_ids=[])


@pytest.mark.parametrize(("body", "probs"), RECORDED, ids=range(len(RECORDED)))
def test_a_body_gives_the_recorded_distribution(device, body, probs):
    assert_probs(our_probs(device, converted(body), ROW, HISTORY), probs, 2e-5)


def test_the_recorded_distributions_are_llama_cpps(library):
    for body, probs in RECORDED:
        assert_probs(llama_cpp.chain_probs(library, body, ROW, HISTORY), probs, 1e-5)


CHOICES = {
    **{"temperature": [0, 0.6, 1, 1.7], "top_k": [-1, 0, 7, 150], "top_p": [0.6, 1, 1.5], "min_p": [0, 0, 0.2]},
    **{"top_n_sigma": [0, 1.2, 3], "typical_p": [0.4, 0.9, 1], "xtc_probability": [1], "xtc_threshold": [0.03, 0.6]},
    **{"repeat_penalty": [0.8, 1.4], "frequency_penalty": [0.1], "presence_penalty": [-0.5, 0.7], "min_keep": [1]},
    **{"repeat_last_n": [-1, 0, 5], "dry_multiplier": [0.3, 0.8], "dry_base": [1, 1.1], "dry_allowed_length": [1, 4]},
    "dry_penalty_last_n": [0, 9, 50],
}


def random_case(rng, share):
    row = random_logits(rng.choice([8, 300]), seed=rng.randrange(10**6))
    row[:5] += 2  # the tokens of the history
    row[6] = rng.choice([0.5, -math.inf])
    body = {name: rng.choice(values) for name, values in CHOICES.items() if rng.random() < share}
    return body, row, looping(rng, rng.randrange(5, 120))


def assert_agree(ours, theirs, case):
    """llama.cpp's fp32 has no probabilities as small as those that DRY can leave."""
    np.testing.assert_allclose(ours, theirs, rtol=1e-3, atol=1e-7, err_msg=str(case))


@pytest.mark.parametrize("order", ["default", "shuffled"])
def test_a_chain_that_converts_is_llama_cpps(library, device, order):
    rng, compared = random.Random(0), 0
    for _ in range(1500):
        body, row, history = random_case(rng, 0.45)
        if order == "shuffled":
            body["samplers"] = rng.sample(llama_cpp.DEFAULTS["samplers"], rng.randint(2, 6))
        try:
            params = converted(body)
        except ValueError:
            continue
        theirs = llama_cpp.chain_probs(library, body, row, history)
        assert_agree(our_probs(device, params, row, history), theirs, (body, history))
        compared += 1
    assert compared > 700


ON = {
    **{"penalties": PENALTIES, "dry": {"dry_multiplier": 0.8}, "top_n_sigma": {"top_n_sigma": 1.5}},
    **{"top_k": {"top_k": 5}, "typ_p": {"typical_p": 0.6}, "top_p": {"top_p": 0.8}, "min_p": {"min_p": 0.2}},
    **{"xtc": {"xtc_probability": 1}, "temperature": {"temperature": 0.6}},
}


@pytest.mark.parametrize("first", ON)
def test_two_samplers_are_refused_only_where_their_order_matters(library, first):
    rng = random.Random(0)
    cases = [random_case(rng, 0)[1:] for _ in range(60)]
    for second in set(ON) - {first}:
        body = {**OFF, **ON[first], **ON[second], "samplers": [first, second]}
        try:
            converted(body)
        except ValueError:
            both = {**OFF, **ON[first], **ON[second]}
            is_never_taken = {first, second} == {"top_n_sigma", "typ_p"}
            swapped = SamplingParams(**both) if is_never_taken else converted({**body, "samplers": [second, first]})
            assert any(
                not np.allclose(our_probs("cpu", swapped, *case), llama_cpp.chain_probs(library, body, *case), 1e-3)
                for case in cases
            ), body


DEFAULT = SamplingParams(temperature=0.8, top_k=40, top_p=0.95, min_p=0.05, top_p_base="top_k", temperature_last=True)
TAGS = {"thinking_start_ids": [7], "thinking_end_ids": [9]}


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ({"prompt": "Hi", "stream": True, "cache_prompt": True, "stop": [], "grammar": ""}, {}),
        (llama_cpp.DEFAULTS | {"mirostat": 0, "mirostat_tau": 5.0, "dynatemp_range": 0.0, "n_probs": 0}, {}),
        ({"samplers": "edskypmxta", "adaptive_target": -1.0, "seed": 2**32 - 1, "n_predict": -1}, {}),
        ({"n_predict": 5.0, "max_tokens": 9, "seed": 3, "n": 2}, {"max_tokens": 5, "seed": 3, "n": 2}),
        ({"logit_bias": [[4, 1.0], [5, False], [4, 0.5]]}, {"logit_bias": {4: 1.5, 5: -math.inf}}),
        ({"logit_bias": {"4": 1}, "ignore_eos": True}, {"logit_bias": {4: 1, 2: -math.inf}}),
        ({"n_probs": 3, "post_sampling_probs": True}, {"logprobs": 3, "logprobs_mode": "processed"}),
        ({"logprobs": True, "top_logprobs": 2}, {"logprobs": 2}),
        ({"dry_multiplier": 1, "dry_base": 0}, {"dry_multiplier": 1, "dry_breaker_ids": [8], "dry_penalty_last_n": 64}),
        ({"dry_multiplier": 1, "dry_penalty_last_n": -1}, {"dry_multiplier": 1, "dry_breaker_ids": [8]}),
        ({"verbose": True, "echo": False, "sse_ping_interval": 1, "reasoning_control": True, "tfs_z": 1}, {}),
        ({"samplers": ["top_k", "tfs_z", "typical_p", "top_p", "min_p", "temperature"], "typical_p": 0.5}, {}),
        ({"samplers": ["Top-K", "nucleus", "minp", "temp"]}, {}),
        ({"samplers": "kfypmt"}, {}),
        ({"repeat_penalty": 1.1}, {"repetition_penalty": 1.1, "penalty_last_n": 64, "prompt_ignore_length": 0}),
        ({"reasoning_budget_tokens": -1}, {}),
        ({"thinking_budget_tokens": 0}, {"thinking_token_budget": 0, **TAGS}),
    ],
)
def test_the_other_fields_convert(body, expected):
    assert from_llama_cpp(body, end_id=2, dry_breaker_ids=[8], **TAGS) == replace(DEFAULT, end_id=2, **expected)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ({"typical_p": 0.9}, "typical_p before top_p"),
        ({"typical_p": 0.9, "top_p": 1}, "typical_p before min_p"),
        ({**OFF, "typical_p": 0.9, "top_n_sigma": 1}, "top_n_sigma with typical_p"),
        ({"temperature": 0, "xtc_probability": 0.5}, "temperature=0 with xtc_probability"),
        ({"samplers": ["top_p", "temperature", "min_p"]}, "temperature between top_p and min_p"),
        ({"samplers": "mpk"}, "top_p before top_k"),
        ({"samplers": "te", "presence_penalty": 1}, "temperature before penalties"),
        ({"samplers": [1]}, "a sampler must be a str"),
        ({"samplers": "pp"}, "act twice"),
        ({"samplers": "ki"}, "'infill' in samplers"),
        ({"samplers": "ka", "adaptive_target": 0.5}, "adaptive_target=0.5"),
        ({"mirostat": 2}, "mirostat=2"),
        ({"dynatemp_range": 0.5}, "dynatemp_range=0.5"),
        ({"min_keep": 2}, "min_keep=2"),
        ({"stop": ["a"], "grammar": "root ::= [a]"}, "stop=.*grammar="),
        ({"dry_multiplier": 0.8}, "dry_sequence_breakers=.* dry_breaker_ids"),
        ({"dry_multiplier": 0.8, "dry_allowed_length": 0}, "dry_allowed_length"),
        ({"reasoning_budget_tokens": 5}, "needs thinking_start_ids"),
        ({"reasoning_budget_tokens": 5, "reasoning_budget_message": "So"}, "without thinking_forced_ids"),
        ({"logit_bias": [["Hello", 1]]}, "logit_bias id"),
        ({"logit_bias": [[1]]}, "an id and a bias"),
        ({"repeat_last_n": -2}, "repeat_last_n"),
        ({"top_k": "many"}, "top_k"),
        ({"repetition_penalty": 1.1}, "unknown settings: repetition_penalty"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_has_no_equal_here_is_named(body, message):
    with pytest.raises(ValueError, match=message):
        from_llama_cpp(body)


def test_every_key_of_the_server_is_known():
    with pytest.raises(ValueError, match=r"^unknown settings: novel\."):
        from_llama_cpp(dict.fromkeys([*llama_cpp.KEYS, "novel"], 1))
