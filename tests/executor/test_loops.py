"""A real model's loop, which repetition detection ends and DRY avoids."""

import pytest

from tests.executor import models
from tests.executor.models import PROMPTS, make_executor
from trt_sampler import FinishReason, SamplingParams
from trt_sampler.executor import Executor
from trt_sampler.text import Vocabulary

pytestmark = pytest.mark.model
LOOPS = {"repetition_detection": {"max_pattern_size": 16, "min_count": 3}, "max_tokens": 64}
LIST = "1: yes\n2: yes\n3: yes\n4:"
STRONG = {"dry_multiplier": 50.0, "dry_allowed_length": 1, "max_tokens": 1}


def repeated_phrases(tokens, size=6):
    phrases = [tuple(tokens[at : at + size]) for at in range(len(tokens) - size + 1)]
    return len(phrases) - len(set(phrases))


def test_detection_ends_a_loop_that_dry_avoids(device):
    executor, prompt = make_executor(device), PROMPTS[0]
    generations = [
        executor.submit(prompt, SamplingParams(**settings))
        for settings in ({"max_tokens": 64}, LOOPS, LOOPS | {"dry_multiplier": 0.8})
    ]
    executor.finish()
    plain, ended, avoided = (generation.completions[0] for generation in generations)
    tokens = plain.token_ids
    period = next(size for size in range(1, 17) if tokens[-3 * size :] == tokens[-size:] * 3)

    assert ended.finish_reason is FinishReason.REPETITION
    assert ended.token_ids == tokens[: len(ended.token_ids)]
    assert ended.token_ids[-3 * period :] == ended.token_ids[-period:] * 3
    assert len(ended.token_ids) < 64
    assert plain.text.startswith(ended.text)

    assert avoided.finish_reason is FinishReason.LENGTH
    assert repeated_phrases(avoided.token_ids) < 5 < 20 < repeated_phrases(tokens)


@pytest.mark.parametrize(("breaker", "is_free"), [((), False), ("?", False), (":", True), (["?", "4:"], True)], ids=str)
def test_a_breaker_string_lets_a_list_repeat(device, breaker, is_free):
    executor = make_executor(device)
    generation = executor.submit(LIST, SamplingParams(**STRONG), dry_breaker=breaker)
    executor.finish()
    assert (generation.error, generation.text == " yes") == (None, is_free)


def test_only_breakers_of_several_tokens_have_a_limit_and_a_refusal_harms_no_other():
    executor = make_executor(max_bad_words=4)
    single, spanning = (executor.submit(LIST, SamplingParams(**STRONG), dry_breaker=text) for text in ("e", "e:"))
    executor.finish()
    assert (single.error, len(single.request.params.dry_breaker_ids) > 10_000) == (None, True)
    assert "dry_breaker_ids asks for" in spanning.error
    assert "max_bad_words=4" in spanning.error


def test_an_executor_takes_a_vocabulary_of_the_models_size_only():
    model, tokenizer = models.model("cpu"), models.tokenizer()
    with pytest.raises(ValueError, match="the Vocabulary has size 100"):
        Executor(model, Vocabulary(tokenizer, 100))
