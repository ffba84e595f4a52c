"""DRY, and the windows of the penalties and the n-gram ban."""

import math
import random

import numpy as np
import pytest
import torch

from tests.sampler.helpers import INF, NAN, assert_probs, final_probs, random_logits, resume
from tests.support import add, decode, make_sampler, step, toy_model
from trt_sampler import SamplingParams
from trt_sampler.explain import explain

VOCAB = 6
REPEAT = [0, 1, 2, 3, 0, 1, 2]
PENALTIES = {"repetition_penalty": 2, "frequency_penalty": 0.5, "presence_penalty": 0.25}


def losses(device, prompt, output=(), **params):
    """What each logit loses. The last id must be in no history."""
    logprobs = np.log(final_probs(device, [0.0] * VOCAB, prompt, output, **params))
    return logprobs[-1] - logprobs


@pytest.mark.parametrize(
    ("history", "params", "expected"),
    [
        (REPEAT, {}, {3: 1.4}),
        (REPEAT, {"dry_base": 3}, {3: 2.4}),
        (REPEAT, {"dry_base": 1}, {3: 0.8}),
        (REPEAT, {"dry_allowed_length": 3}, {3: 0.8}),
        (REPEAT, {"dry_allowed_length": 4}, {}),
        (REPEAT, {"dry_allowed_length": 2**31 - 1}, {}),
        (REPEAT, {"dry_penalty_last_n": 6}, {3: 0.8}),
        (REPEAT, {"dry_penalty_last_n": 5}, {}),
        (REPEAT, {"dry_penalty_last_n": 0}, {}),
        (REPEAT, {"dry_breaker_ids": [0]}, {3: 0.8}),
        (REPEAT, {"dry_breaker_ids": [1]}, {}),
        (REPEAT, {"dry_breaker_ids": [3]}, {}),  # a breaker is never penalised
        (REPEAT, {"dry_breaker_ids": [[3, 0]]}, {3: 0.8}),
        (REPEAT, {"dry_breaker_ids": [[2, 3], [4, 0]]}, {3: 1.4}),
        ([1, 1, 1, 1], {}, {1: 1.4}),  # the two occurrences overlap
        ([0, 1, 2, 4, 1, 3, 0, 1], {"dry_allowed_length": 1}, {2: 1.4, 3: 0.8}),
        ([0], {"dry_allowed_length": 1}, {}),
    ],
    ids=str,
)
def test_a_dry_example(device, history, params, expected):
    actual = losses(device, history[:2], history[2:], dry_multiplier=0.8, **params)
    assert actual == pytest.approx([expected.get(token, 0) for token in range(VOCAB)], abs=1e-5)


def dry_by_definition(history, dry_multiplier, dry_base, dry_allowed_length, dry_penalty_last_n, dry_breaker_ids):
    tokens, result = history[-(dry_penalty_last_n or len(history)) :], np.zeros(VOCAB)
    ends = [end for end in range(len(tokens) + 1) for word in dry_breaker_ids if tokens[:end][-len(word) :] == word]
    for at, token in enumerate(tokens):
        for length in range(dry_allowed_length, min(at, len(tokens) - max(ends, default=0)) + 1):
            if tokens[at - length : at] == tokens[-length:] and [token] not in dry_breaker_ids:
                result[token] = max(result[token], dry_multiplier * dry_base ** (length - dry_allowed_length))
    return result


def looping(rng, length):
    """Copies of earlier stretches, with a new token now and then."""
    tokens = [0]
    while len(tokens) < length:
        start = rng.randrange(len(tokens))
        tokens += [rng.randrange(VOCAB - 1), *tokens[start : start + rng.randrange(12)]]
    return tokens[:length]


def test_dry_follows_its_rule_on_random_histories(device):
    rng, penalised = random.Random(0), 0
    for _ in range(80):
        history = looping(rng, rng.randrange(2, 120))
        params = {
            "dry_multiplier": rng.uniform(0.1, 1),
            "dry_base": rng.choice([1, 1.05, 1.15]),
            "dry_allowed_length": rng.randint(1, 4),
            "dry_penalty_last_n": rng.choice([None, 7, 40]),
            "dry_breaker_ids": [rng.choices(range(VOCAB), k=rng.randint(1, 3)) for _ in range(rng.randrange(3))],
        }
        expected, split = dry_by_definition(history, **params), rng.randint(1, len(history))
        assert losses(device, history[:split], history[split:], **params) == pytest.approx(expected, abs=1e-4), params
        penalised += expected.any()
    assert penalised > 30


@pytest.mark.parametrize("params", [{}, {"dry_multiplier": 3e38}, {"dry_base": 3e38}, {"dry_base": 1 + 1e-7}], ids=str)
@pytest.mark.parametrize("logit", [0.0, -3e38])
def test_dry_bans_nothing_however_long_the_repeat(device, params, logit):
    sampler = make_sampler(2, device, max_seq_len=1024)
    request = add(sampler, [1] * 1000, temperature=1, **{"dry_multiplier": 5, **params})
    step(sampler, [request], [[-INF, logit]])
    assert (request.error, request.outputs[0].token_ids) == (None, [1])


def test_dry_lifts_no_ban(device):
    assert_probs(final_probs(device, [-3.4e38, -INF], [1] * 9, dry_multiplier=1), [1, 0])


def test_the_exponent_stops_growing_where_fp32_ends(device):
    """With base 1e10 that is 3."""
    actual = losses(device, [1] * 20, dry_multiplier=2e-30, dry_base=1e10)
    assert actual == pytest.approx([0, 2, 0, 0, 0, 0], abs=1e-4)


def test_the_exponent_stops_growing_at_1024(device):
    for exponent, counted in (1023, 1023), (1024, 1024), (1500, 1024):
        actual = losses(device, [1] * (exponent + 3), max_seq_len=2000, dry_multiplier=1, dry_base=1 + 2**-10)
        assert actual[1] == pytest.approx((1 + 2**-10) ** counted, abs=5e-4)


def test_dry_comes_after_the_bias_and_the_repetition_penalty(device):
    actual = losses(device, REPEAT, dry_multiplier=0.8, repetition_penalty=2, logit_bias={3: 1})
    assert actual[3] == pytest.approx(1.4 - 0.5, abs=1e-5)


@pytest.mark.parametrize(
    ("params", "expected"),
    [
        ({"penalty_last_n": 3}, [2, -0.25, -2.75, 2]),
        ({"penalty_last_n": 1}, [2, 0.25, -1, 2]),
        ({"penalty_last_n": 0}, [2, 2, -1, 2]),
        ({"penalty_last_n": 5}, [0.25, -0.25, -2.75, 1]),
        ({"penalty_last_n": 2**31 - 1}, [0.25, -0.25, -2.75, 1]),
        ({"penalty_last_n": 5, "prompt_ignore_length": 0}, [0.25, -0.25, -2.75, 0.25]),
        ({"penalty_last_n": 9, "prompt_ignore_length": 2}, [0.25, -0.25, -2.75, 2]),
    ],
    ids=str,
)
def test_the_penalties_count_the_tokens_in_their_window(device, params, expected):
    actual = final_probs(device, [2, 2, -1, 2], [3, 3], [0, 1, 2, 1], **PENALTIES, **params)
    assert_probs(actual, torch.tensor(expected).float().softmax(0), 1e-5)


@pytest.mark.parametrize(
    ("size", "window", "banned"), [(2, 4, [2]), (2, 3, []), (2, 0, []), (2, 99, [2]), (1, 2, [1, 3]), (1, 0, [])]
)
def test_the_ngram_ban_sees_only_its_window(device, size, window, banned):
    probs = final_probs(device, [0.0] * 4, [1, 2], [3, 1], no_repeat_ngram_size=size, no_repeat_ngram_window=window)
    assert (probs == 0).nonzero()[0].tolist() == banned


@pytest.mark.parametrize("window", [1, 5, 33])
def test_a_window_is_transformers_processor_on_the_last_tokens(device, window):
    hf = pytest.importorskip("transformers.generation.logits_process")
    history, row = looping(random.Random(window), 60), random_logits(VOCAB, seed=window)
    processors = hf.LogitsProcessorList([hf.RepetitionPenaltyLogitsProcessor(1.7), hf.NoRepeatNGramLogitsProcessor(3)])
    expected = processors(torch.tensor([history[-window:]]), row[None].clone())[0].softmax(0)
    params = {"repetition_penalty": 1.7, "no_repeat_ngram_size": 3}
    windows = {"penalty_last_n": window, "no_repeat_ngram_window": window}
    assert_probs(final_probs(device, row, history[:40], history[40:], **params, **windows), expected, 1e-5)


MOVING = {
    "dry": {"dry_multiplier": 1.5, "dry_allowed_length": 1, "dry_penalty_last_n": 9, "dry_breaker_ids": [[1, 2], 5]},
    "penalties": {**PENALTIES, "penalty_last_n": 4, "prompt_ignore_length": 0},
    "ngram": {"no_repeat_ngram_size": 2, "no_repeat_ngram_window": 6},
}


@pytest.mark.parametrize("name", MOVING)
def test_a_window_moves_with_the_output(device, name):
    """Each token of a run is the one that a request resumed just before it gets."""
    sampler, model = make_sampler(VOCAB, device), toy_model(VOCAB, scale=1)
    params = {"temperature": 0.7, "seed": 1, **MOVING[name]}
    tokens = decode(sampler, [add(sampler, REPEAT, max_tokens=40, **params)], model)[0].outputs[0].token_ids
    resumed = [resume(sampler, REPEAT, tokens[:at], max_tokens=at + 1, **params) for at in range(40)]
    assert [request.outputs[0].token_ids[-1] for request in decode(sampler, resumed, model)] == tokens


@pytest.mark.parametrize("name", MOVING)
def test_each_beam_has_its_own_window(device, name):
    """A beam's logprob is what plain requests give its tokens one by one, whose rows the penalties do not rescale."""
    sampler, model = make_sampler(VOCAB, device, max_beam_width=3), toy_model(VOCAB, scale=1)
    params = {**MOVING[name], "repetition_penalty": None}
    request = add(sampler, REPEAT, use_beam_search=True, n=3, max_tokens=12, **params)
    for output in decode(sampler, [request], model)[0].outputs:
        total = 0
        for at, token in enumerate(output.token_ids):
            before = output.token_ids[:at]
            probs = final_probs("cpu", torch.zeros(VOCAB + 1), REPEAT, before, **params)
            total += float(model([REPEAT + before])[0].log_softmax(0)[token]) + math.log(probs[token] / probs[-1])
        assert output.cumulative_logprob == pytest.approx(total, abs=1e-3)


def test_explain_shows_dry_and_the_windows():
    params = SamplingParams(
        dry_multiplier=0.8,
        dry_base=3,
        presence_penalty=1,
        penalty_last_n=1,
        no_repeat_ngram_size=1,
        no_repeat_ngram_window=2,
    )
    explanation = explain(torch.zeros(VOCAB), REPEAT[:2], params, output_ids=REPEAT[2:])
    stages = {
        stage.name: [stage.logprobs[5] - stage.logprobs[at] for at in range(4)] for stage in explanation.stages[:4]
    }
    assert stages["presence_penalty"] == pytest.approx([0, 0, 1, 0], abs=1e-5)
    assert stages["dry_multiplier"] == pytest.approx([0, 0, 1, 2.4], abs=1e-5)
    assert stages["no_repeat_ngram_size"] == pytest.approx([0, INF, INF, 2.4], abs=1e-5)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *(("dry_multiplier", value) for value in (-1, NAN, INF)),
        *(("dry_base", value) for value in (0.9, NAN, INF)),
        *(("dry_allowed_length", value) for value in (0, 1.5)),
        *(("dry_breaker_ids", value) for value in (["\n"], [[]], [-1], 5)),
        *(
            (name, value)
            for name in ("dry_penalty_last_n", "penalty_last_n", "no_repeat_ngram_window")
            for value in (-1, 0.5)
        ),
    ],
    ids=str,
)
def test_a_wrong_value_is_named(name, value):
    with pytest.raises(ValueError, match=f"^{name}.* must"):
        SamplingParams(**{name: value})


@pytest.mark.parametrize(
    ("breakers", "message"),
    [
        ([VOCAB], "dry_breaker_ids holds id 6"),
        ([[VOCAB, 1]], "dry_breaker_ids holds id 6"),
        ([[1, 2], [2, 3]], "dry_breaker_ids asks for 2, more than Args.max_bad_words=1"),
        ([[1, 2, 3, 4, 5]], "dry_breaker_ids asks for 5, more than Args.max_word_tokens=4"),
    ],
)
def test_breakers_that_do_not_fit_are_refused_and_take_no_slot(breakers, message):
    sampler = make_sampler(VOCAB, max_num_sequences=1, max_bad_words=1, max_word_tokens=4)
    with pytest.raises(ValueError, match=message):
        add(sampler, dry_multiplier=1, dry_breaker_ids=breakers)
    assert add(sampler, dry_multiplier=1, dry_breaker_ids=[*range(VOCAB), [1, 2, 3, 4]]).slots


@pytest.mark.parametrize(
    ("name", "others"),
    [("no_repeat_ngram_size", {}), ("dry_allowed_length", {"dry_multiplier": 1, "dry_breaker_ids": [[1, 2]]})],
)
def test_a_repeat_of_more_than_1024_tokens_is_not_searched_for(name, others):
    sampler = make_sampler(VOCAB, max_num_sequences=1, max_seq_len=2000)
    with pytest.raises(ValueError, match=f"{name} must .*1024"):
        add(sampler, **{name: 1025}, **others)
    assert add(sampler, **{name: 1024}, **others).slots


def test_a_breaker_may_have_64_tokens_and_no_more():
    assert SamplingParams(dry_multiplier=1, dry_breaker_ids=[[1] * 64]).dry_breaker_ids == ((1,) * 64,)
    with pytest.raises(ValueError, match="dry_breaker_ids may have at most 64 tokens, got 65"):
        SamplingParams(dry_multiplier=1, dry_breaker_ids=[2, [1] * 65])


def test_many_breakers_that_end_alike(device):
    rng, penalised = random.Random(1), 0
    for _ in range(40):
        history = [token % 3 for token in looping(rng, 60)]
        words = [rng.choices(range(3), k=rng.choice([3, 5, 5, 6, 6, 7])) for _ in range(20)]
        params = {"dry_multiplier": 0.5, "dry_base": 1.1, "dry_allowed_length": 1, "dry_breaker_ids": words}
        params["dry_penalty_last_n"] = rng.choice([None, 6])
        expected = dry_by_definition(history, **params)
        assert losses(device, history, [], **params) == pytest.approx(expected, abs=1e-4), params
        penalised += expected.any()
    assert 10 < penalised < 40


def test_a_constant_text_is_searched_back_to_a_breaker_that_ends_with_its_token(device):
    length, settings = 120, {"dry_multiplier": 0.8, "dry_base": 1.01, "dry_breaker_ids": [[4, 0]]}
    lost = losses(device, [0] * 30 + [4], [0] * (length - 31), **settings)
    assert lost[0] == pytest.approx(0.8 * 1.01 ** (length - 32 - 2), rel=5e-4)
