"""The drafters in the executor."""

from functools import cache

import pytest
import torch

from tests.executor import models
from tests.executor.models import PROMPTS, complete, make_executor
from tests.support import add, make_sampler
from trt_sampler import FinishReason, SamplingParams
from trt_sampler.executor import CachedModel
from trt_sampler.speculative import SpecWorkerBase
from trt_sampler.speculative.drafters import DraftModel, PromptLookup

DRAFTERS = {
    "prompt lookup": lambda device: PromptLookup(),
    "draft model": lambda device: DraftModel(CachedModel(models.perturbed_model(device))),
}
DRAWS = {"greedy": {}, "seeded": {"temperature": 0.7, "top_k": 50, "top_p": 0.95, "seed": 5}}


def run_mixed_batch(executor, draw):
    encode = models.tokenizer().encode
    penalties = {"repetition_penalty": 1.1, "presence_penalty": 0.2, "frequency_penalty": 0.1}
    bans = {"no_repeat_ngram_size": 4, "bad_token_ids": [encode(" of the")]}
    requests = [
        (PROMPTS[0], {**penalties, "max_tokens": 17}, {"bad": ["e c"]}),
        (
            PROMPTS[3],
            {"stop_token_ids": [encode(","), encode(" the")], "min_tokens": 6, "max_tokens": 20},
            {},
        ),
        (PROMPTS[3], {"max_tokens": 20}, {"stop": ["o-y", "o m"]}),
        (PROMPTS[4], {**bans, "max_tokens": 14}, {}),
        (PROMPTS[1], {"max_tokens": 1}, {}),
        (PROMPTS[1], {**penalties, "allowed_token_ids": [20, 21], "max_tokens": 16}, {}),
    ]
    generations = [
        executor.submit(prompt, SamplingParams(**DRAWS[draw], **params), **strings)
        for prompt, params, strings in requests
    ]
    executor.finish()
    return [generation.completions[0] for generation in generations]


@cache
def plain(device, draw):
    return run_mixed_batch(make_executor(device), draw)


@pytest.mark.model
@pytest.mark.parametrize("draw", DRAWS)
@pytest.mark.parametrize("drafter", DRAFTERS)
def test_strict_speculation_equals_plain_decoding(device, drafter, draw):
    executor = make_executor(device, drafter=DRAFTERS[drafter](device), acceptance="strict", max_num_sequences=3)
    assert run_mixed_batch(executor, draw) == plain(device, draw)
    assert [c.finish_reason for c in plain(device, draw)[1:3]] == [FinishReason.STOP_WORDS] * 2
    assert 0 < executor.draft_stats.accepted < executor.draft_stats.drafted


@pytest.mark.model
@pytest.mark.parametrize("rule", ["strict", "rejection", "block", "relaxed"])
def test_a_model_drafting_for_itself_is_always_accepted(device, rule):
    drafter = DraftModel(CachedModel(models.model(device)))
    executor = make_executor(device, drafter=drafter, acceptance=rule)
    (completion,) = complete(executor, PROMPTS[0], temperature=0.8, seed=1, max_tokens=10, ignore_eos=True)
    assert len(completion.token_ids) == 10
    assert vars(executor.draft_stats) == {"steps": 3, "drafted": 7, "accepted": 7}


@pytest.mark.model
def test_drafts_stop_at_the_last_position_and_leave_beams_and_samples_alone():
    executor = make_executor(drafter=PromptLookup(), max_seq_len=12, max_beam_width=2)
    settings = [{}, {"use_beam_search": True, "n": 2}, {"temperature": 0.1, "n": 2}]
    generations = [executor.submit([5, 6] * 4, SamplingParams(ignore_eos=True, **s)) for s in settings]
    executor.finish()
    assert [[len(c.token_ids) for c in g.completions] for g in generations] == [[4], [4, 4], [4, 4]]
    assert executor.draft_stats.drafted > 0


@pytest.mark.parametrize(
    ("tokens", "count", "drafts"),
    [
        pytest.param([1], 3, [], id="one token"),
        pytest.param([1, 2, 3], 3, [], id="no repeat"),
        pytest.param([1, 2, 3, 4, 5, 1], 3, [2, 3, 4], id="one match"),
        pytest.param([1, 2, 3, 4, 5, 1], 0, [], id="no budget"),
        pytest.param([1, 7, 1, 8, 1], 1, [8], id="the latest"),
        pytest.param([1, 2, 7, 0, 2, 8, 1, 2], 2, [7, 0], id="the longest"),
        pytest.param([1, 2, 1], 5, [2, 1, 2, 1, 2], id="a loop"),
    ],
)
def test_prompt_lookup(tokens, count, drafts):
    assert PromptLookup().continuation(tokens, count) == drafts


class Counting:
    """Predicts each token's successor, and fails on an id that it does not have."""

    max_length = None

    def __init__(self, vocab_size):
        self.vocab_size = vocab_size

    def __call__(self, sequences):
        return torch.eye(self.vocab_size).roll(1, 1)[[sequence[-1] for sequence in sequences]]


@pytest.mark.parametrize(("width", "expected"), [(6, [[2, 3, 4], [1], []]), (12, [[2, 3, 4], [7], []])])
def test_a_draft_model_may_have_fewer_or_more_columns_and_keeps_to_each_budget(width, expected):
    sampler = make_sampler(8, max_draft_len=3)
    requests = [add(sampler, [token]) for token in (1, 6, 2)]
    DraftModel(Counting(width)).propose(SpecWorkerBase(sampler), requests, [3, 1, 0], lambda _: None)
    assert [request.draft_ids for request in requests] == expected
