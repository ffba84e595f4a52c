"""Ctrl-C at any point of a step costs no request a token, a character or its prompt's scores."""

import itertools

import pytest

import trt_sampler.executor
import trt_sampler.text
from tests.executor.test_cached_model import VOCAB, tiny
from tests.executor.test_vocabulary import decoders, make_tokenizer
from tests.support import interrupted
from trt_sampler import SamplingParams
from trt_sampler.executor import Executor


def submit_all(executor):
    return [
        executor.submit([1, 2], SamplingParams(max_tokens=3, allowed_token_ids=[3]), stop="d,d"),
        executor.submit([4, 5], SamplingParams(max_tokens=0, prompt_logprobs=0)),
        executor.submit([6], SamplingParams(max_tokens=2, temperature=1, seed=1)),
    ]


def result(generation):
    scores = (generation.request.prompt_logprobs or [])[1:]
    return generation.text, generation.completions, generation.error, [round(score, 2) for score in scores]


@pytest.mark.parametrize("package", [trt_sampler.executor, trt_sampler.text], ids=["executor", "text"])
def test_an_interrupted_run_ends_like_an_undisturbed_one(package):
    words = [f"{chr(ord('b') + index)}," for index in range(VOCAB - 1)]
    executor = Executor(tiny("gpt2"), make_tokenizer(words, decoders.Fuse()), max_num_sequences=2)
    undisturbed = submit_all(executor)
    executor.finish()
    expected = list(map(result, undisturbed))
    for number in itertools.count():
        generations = submit_all(executor)
        if not interrupted(executor.finish, number, package):
            break
        assert all(result(g) == due for g, due in zip(generations, expected, strict=True) if g.finished), number
        executor.finish()
        assert (list(map(result, generations)), executor.sampler.num_free_slots) == (expected, 2), number
    assert number > 100
