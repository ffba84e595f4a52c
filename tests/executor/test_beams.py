"""Beam search in the executor against transformers' own, on a real model."""

from functools import cache

import pytest

from tests.executor import models
from tests.executor.models import PROMPTS, complete, make_executor
from trt_sampler import SamplingParams

pytestmark = pytest.mark.model

MAX_TOKENS = 10


@cache
def shared_executor(device):
    return make_executor(device, max_beam_width=8)


def end_ids():
    """Common tokens, so that hypotheses end at many lengths and the stopping rule matters."""
    return [models.tokenizer().encode(text)[0] for text in (".", " the")]


def transformers_beams(device, prompt, width, **settings):
    start, output = models.transformers_generate(
        device,
        prompt,
        num_beams=width,
        num_return_sequences=width,
        max_new_tokens=MAX_TOKENS,
        eos_token_id=end_ids(),
        output_scores=True,
        **settings,
    )
    lengths = (output.beam_indices >= 0).sum(1).tolist()
    sequences = [ids[:length] for ids, length in zip(output.sequences[:, start:].tolist(), lengths, strict=True)]
    return sequences, pytest.approx(output.sequences_scores.tolist(), abs=1e-2)


def beams(width, **settings):
    return {"use_beam_search": True, "n": width, "max_tokens": MAX_TOKENS, "end_id": end_ids(), **settings}


def found(completions):
    return [c.token_ids for c in completions], [c.score for c in completions]


@pytest.mark.parametrize("early_stopping", [True, False, "never"])
@pytest.mark.parametrize(("width", "length_penalty"), [(2, 1.0), (3, 0.0), (4, 2.0), (4, -0.5), (8, 1.0)])
def test_sequences_and_scores_equal_transformers(device, width, length_penalty, early_stopping):
    settings = {"length_penalty": length_penalty, "early_stopping": early_stopping}
    completions = complete(shared_executor(device), PROMPTS[4], **beams(width, **settings))
    assert found(completions) == transformers_beams(device, PROMPTS[4], width, **settings)


def test_the_cases_above_tell_the_stopping_rules_apart():
    def sequences(width, rule):
        settings = beams(width, length_penalty=1.0, early_stopping=rule)
        return found(complete(shared_executor("cpu"), PROMPTS[4], **settings))[0]

    assert sequences(8, True) != sequences(8, False)
    assert sequences(2, False) != sequences(2, "never")


def test_widths_mix_in_one_batch_with_penalties_and_bans(device):
    executor = shared_executor(device)
    settings = {"length_penalty": 1.0, "repetition_penalty": 1.3, "no_repeat_ngram_size": 2}
    cases = [(PROMPTS[0], 5), (PROMPTS[3], 2), (PROMPTS[1], 3)]
    executor.submit(PROMPTS[2], SamplingParams(temperature=1.0, max_tokens=3))
    generations = [executor.submit(p, SamplingParams(**beams(width, **settings))) for p, width in cases]
    executor.finish()
    expected = [transformers_beams(device, prompt, width, **settings) for prompt, width in cases]
    assert [found(generation.completions) for generation in generations] == expected
