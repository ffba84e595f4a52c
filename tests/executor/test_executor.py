"""Batching, greedy decoding and logprobs on a real model."""

import math
from functools import cache

import pytest
import torch

from tests.executor import models
from tests.executor.models import PROMPTS, Script, complete, make_executor
from trt_sampler import FinishReason, Request, SamplingParams, SequenceOutput
from trt_sampler.executor import CachedModel
from trt_sampler.speculative.drafters import DraftModel, PromptLookup

pytestmark = pytest.mark.model

LENGTHS = (16, 5, 11, 8, 14)


@cache
def transformers_greedy(device):
    runs = [
        models.transformers_generate(device, prompt, max_new_tokens=length)
        for prompt, length in zip(PROMPTS, LENGTHS, strict=True)
    ]
    return [output.sequences[0, start:].tolist() for start, output in runs]


@pytest.mark.parametrize("slots", [1, 2, 5], ids=["alone", "admitted as others finish", "batched"])
def test_greedy_equals_transformers(device, slots):
    executor = make_executor(device, max_num_sequences=slots)
    generations = [
        executor.submit(prompt, SamplingParams(max_tokens=length))
        for prompt, length in zip(PROMPTS, LENGTHS, strict=True)
    ]
    executor.finish()
    assert [g.completions[0].token_ids for g in generations] == transformers_greedy(device)
    assert [g.text for g in generations] == models.tokenizer().batch_decode(transformers_greedy(device))
    assert executor.sampler.num_free_slots == slots


def test_a_freed_slot_is_refilled_at_the_next_step_with_one_forward_pass(mocker):
    executor = make_executor(max_num_sequences=2)
    a, b, c = (executor.submit([5, length], SamplingParams(max_tokens=length)) for length in (1, 4, 2))
    forward = mocker.spy(executor.model.model.get_input_embeddings(), "forward")
    assert [executor.step() for _ in range(5)] == [[a, b], [b, c], [b, c], [b], []]
    assert forward.call_count == 4


def test_seeded_samples_do_not_depend_on_their_neighbours(device):
    settings = {"temperature": 1.0, "top_k": 40, "seed": 3, "n": 3, "max_tokens": 8}
    executor = make_executor(device)
    alone = complete(executor, PROMPTS[0], **settings)
    executor.submit(PROMPTS[3], SamplingParams(use_beam_search=True, max_tokens=4))
    executor.step()
    assert complete(executor, PROMPTS[0], **settings) == alone
    assert len({completion.text for completion in alone}) == 3


def test_best_of_returns_the_likeliest_sample():
    settings = {"temperature": 1.0, "seed": 1, "max_tokens": 5, "logprobs": 0}
    executor = make_executor()
    samples = complete(executor, PROMPTS[0], n=4, **settings)
    (best,) = complete(executor, PROMPTS[0], best_of=4, **settings)
    assert best.text == max(samples, key=lambda sample: sample.cumulative_logprob).text


def test_prompt_and_output_logprobs_equal_a_plain_forward_pass(device):
    executor = make_executor(device)
    executor.submit(PROMPTS[4], SamplingParams(max_tokens=4))
    executor.step()
    generation = executor.submit(PROMPTS[4], SamplingParams(max_tokens=4, prompt_logprobs=2, logprobs=0))
    executor.finish()
    (completion,) = generation.completions
    ids = torch.tensor(generation.request.prompt_ids + completion.token_ids, device=device)
    with torch.inference_mode():
        logprobs = models.model(device)(ids[None]).logits[0, :-1].log_softmax(-1)
    first, *scored = generation.request.prompt_logprobs
    assert math.isnan(first)
    expected = logprobs.gather(1, ids[1:, None])[:, 0].tolist()
    assert scored + completion.logprobs == pytest.approx(expected, abs=2e-2)


def test_a_refused_a_failed_and_a_cancelled_request_cost_the_others_nothing():
    executor = make_executor(max_seq_len=32)
    refused = executor.submit([1] * 32)
    failed = executor.submit([1], SamplingParams(allowed_token_ids=[5], bad_token_ids=[[5, 5]]))
    cancelled, unstarted = executor.submit([2]), executor.submit([3])
    good = executor.submit(PROMPTS[0], SamplingParams(max_tokens=LENGTHS[0]))
    executor.cancel(unstarted)
    executor.step()
    executor.cancel(cancelled)
    executor.finish()
    assert "max_seq_len=32" in refused.error
    assert "nothing is left to draw" in failed.error
    ends = [(len(c.token_ids), c.finish_reason) for g in (failed, cancelled, unstarted) for c in g.completions]
    assert ends == [(1, FinishReason.ERROR), (1, FinishReason.CANCELLED), (0, FinishReason.CANCELLED)]
    assert good.completions[0].token_ids == transformers_greedy("cpu")[0]


@pytest.fixture(scope="module")
def idle():
    return make_executor()


@pytest.mark.parametrize(
    ("prompt", "params", "options", "message"),
    [
        ([], {}, {}, "the prompt has no tokens"),
        ("\ud800", {}, {}, "prompt is not valid Unicode"),
        ("a", {"n": 17, "temperature": 1}, {}, "asks for 17, more than Args.max_num_sequences=16"),
        ("a", {}, {"stop": [""]}, "stop cannot hold an empty string"),
        ("a", {}, {"bad": [3]}, r"bad\[0\] must be a string"),
        ("a", {"use_beam_search": True}, {"stop": "."}, "stop strings cannot be used with beams"),
    ],
)
def test_bad_input_is_refused_and_queues_nothing(idle, prompt, params, options, message):
    with pytest.raises(ValueError, match=message):
        idle.submit(prompt, SamplingParams(**params), **options)
    assert idle.step() == []


@pytest.mark.parametrize("settings", [{}, {"temperature": 1.0, "n": 2}, {"use_beam_search": True, "n": 2}], ids=str)
def test_ids_that_the_tokenizer_lacks_are_never_drawn(device, settings):
    executor, known = make_executor(device, max_beam_width=2), len(models.tokenizer())
    padding = dict.fromkeys(range(known, executor.model.vocab_size), 50)
    assert padding
    completions = complete(executor, "Once", logit_bias=padding, max_tokens=3, **settings)
    assert max(token for completion in completions for token in completion.token_ids) < known


def test_a_long_prompt_does_not_pad_a_wide_batch_beyond_the_default_budget():
    executor = make_executor(max_num_sequences=200)
    short = [executor.submit([5], SamplingParams(max_tokens=1)) for _ in range(60)]
    executor.submit([6] * 600, SamplingParams(max_tokens=1))
    assert executor.step() == short


def test_requests_wait_in_order_for_the_budget_and_a_larger_one_runs_alone():
    executor = make_executor(max_num_tokens=12)
    requests = [(3, {"max_tokens": 3}), (2, {"n": 2, "temperature": 1}), (4, {}), (20, {}), (1, {})]
    a, b, c, d, e = (executor.submit([5] * size, SamplingParams(**{"max_tokens": 1, **s})) for size, s in requests)
    assert [executor.step() for _ in range(6)] == [[a, b], [a, c], [a], [d], [e], []]


def test_prompts_to_score_are_spread_over_steps(monkeypatch):
    monkeypatch.setattr("trt_sampler.executor.budget._MAX_SCORED", 10)
    executor = make_executor()
    a, b, c = (executor.submit([5] * 4, SamplingParams(max_tokens=2, prompt_logprobs=0)) for _ in range(3))
    assert [executor.step() for _ in range(3)] == [[a, b], [a, b, c], [c]]


def test_a_huge_prompt_is_refused_from_its_beginning_and_holds_up_no_other(mocker):
    executor, encode = make_executor(), mocker.spy(models.tokenizer(), "encode")
    before, huge, after = (executor.submit(p, SamplingParams(max_tokens=1)) for p in ("a", "word " * 10**6, "b"))
    assert sum(len(call.args[0]) for call in encode.call_args_list) < 100_000
    assert executor.step() == [huge, before, after]
    assert "max_seq_len=2048 leaves no room" in huge.error


@pytest.mark.parametrize("drafting", [False, True])
def test_a_constraint_that_raises_fails_its_own_request_alone(drafting):
    executor = make_executor(drafter=DraftModel(CachedModel(models.model("cpu"))) if drafting else None)
    broken = executor.submit([1], constraints=[Script([5, 6])])
    good = executor.submit(PROMPTS[0], SamplingParams(max_tokens=LENGTHS[0]))
    executor.finish()
    assert broken.error.startswith("a constraint raised IndexError")
    assert (broken.finished, broken.completions[0].token_ids) == (True, [5, 6])
    assert good.completions[0].token_ids == transformers_greedy("cpu")[0]


@pytest.mark.parametrize("neighbour", [False, True])
def test_a_request_for_no_tokens_scores_its_prompt(device, neighbour):
    executor = make_executor(device, drafter=PromptLookup())
    scored, plain = (executor.submit(PROMPTS[0], SamplingParams(max_tokens=0, prompt_logprobs=p)) for p in (0, None))
    usual = SamplingParams(max_tokens=1, prompt_logprobs=0)
    other = executor.submit(PROMPTS[0], usual) if neighbour else None
    assert executor.step()[:2] == [scored, plain]
    other = other or executor.submit(PROMPTS[0], usual)
    executor.finish()
    assert scored.request.prompt_logprobs[1:] == pytest.approx(other.request.prompt_logprobs[1:], abs=2e-2)
    ends = [(g.finished, g.error, c.token_ids, c.finish_reason) for g in (scored, plain) for c in g.completions]
    assert ends == [(True, None, [], FinishReason.LENGTH)] * 2


@pytest.mark.parametrize("settings", [{"n": 2, "temperature": 1.0}, {"n": 2, "use_beam_search": True}], ids=str)
def test_a_step_builds_no_prefix_from_its_beginning(mocker, settings):
    executor, rebuilt = make_executor(max_beam_width=2), mocker.spy(Request, "row_prefixes")
    assert [len(c.token_ids) for c in complete(executor, [5], max_tokens=4, ignore_eos=True, **settings)] == [4, 4]
    assert rebuilt.call_count == 0


def test_a_step_reads_only_the_new_tokens_of_an_output(monkeypatch):
    executor, sizes, token_ids = make_executor(), [], SequenceOutput.token_ids.fget

    def counted(output):
        sizes.append(len(token_ids(output)))
        return token_ids(output)

    monkeypatch.setattr(SequenceOutput, "token_ids", property(counted))
    executor.submit([5], SamplingParams(max_tokens=20, ignore_eos=True), stop="never")
    assert len([generation.text for generation in executor.run()]) == 20
    assert sum(sizes) == 20


def test_the_end_token_of_either_the_generation_config_or_the_tokenizer_ends_an_answer(monkeypatch):
    monkeypatch.setattr(models.model("cpu").generation_config, "eos_token_id", 15)
    for end in (15, models.tokenizer().eos_token_id):
        (completion,) = complete(make_executor(), "Once", forced_token_ids=[20, end], max_tokens=3)
        assert (completion.token_ids, completion.finish_reason) == ([20, end], FinishReason.END_ID)


def test_a_beam_that_fails_is_reported_though_the_search_goes_on(monkeypatch):
    executor = make_executor(max_beam_width=2)
    generation = executor.submit("Once", SamplingParams(use_beam_search=True, best_of=2, max_tokens=2))
    executor.step()
    monkeypatch.setattr(executor.vocabulary, "ban_unused", lambda rows: rows.index_fill(0, torch.tensor([1]), math.nan))
    executor.finish()
    assert (generation.completions[0].finish_reason, "NaN" in generation.error) == (FinishReason.LENGTH, True)
