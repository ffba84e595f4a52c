"""Beam search against exhaustive search, a plain list-based search and transformers."""

import itertools
import math

import pytest
import torch

from tests.support import add, decode, make_sampler, toy_model
from trt_sampler import FinishReason


def search(device, vocab, model, prompt=(0,), **settings):
    sampler = make_sampler(vocab, device, max_beam_width=128, max_num_sequences=128)
    (request,) = decode(sampler, [add(sampler, prompt, use_beam_search=True, **settings)], model)
    return request.outputs


def assert_beams(outputs, expected):
    """`expected` lists (tokens, score), best first."""
    assert [output.token_ids for output in outputs] == [list(tokens) for tokens, _ in expected]
    assert [output.score for output in outputs] == pytest.approx([score for _, score in expected], abs=1e-4)


def path_logprobs(model, prompt, tokens):
    rows = model([[*prompt, *tokens[:at]] for at in range(len(tokens))]).double().log_softmax(1)
    return rows[range(len(tokens)), list(tokens)].tolist()


@pytest.mark.parametrize("length_penalty", [0.0, 1.0, -1.0])
@pytest.mark.parametrize(
    ("settings", "endings"),
    [({}, []), ({"end_id": 2}, [(2,)]), ({"stop_token_ids": [[1, 0], [2, 2]]}, [(1, 0), (2, 2)])],
    ids=["length", "end_id", "stop_words"],
)
def test_a_wide_beam_is_exhaustive_search(device, settings, endings, length_penalty):
    def ends(tokens):
        return len(tokens) == 4 or any(tokens[-len(word) :] == word for word in endings)

    model = toy_model(3)
    complete = [
        (tokens, sum(path_logprobs(model, [1], tokens)) / len(tokens) ** length_penalty)
        for length in range(1, 5)
        for tokens in itertools.product(range(3), repeat=length)
        if ends(tokens) and not any(ends(tokens[:at]) for at in range(1, length))
    ]
    outputs = search(device, 3, model, [1], n=81, max_tokens=4, length_penalty=length_penalty, **settings)
    assert_beams(outputs, sorted(complete, key=lambda pair: -pair[1]))


@pytest.mark.parametrize(
    ("widths", "rate"),
    [([2, 5, 3], 0.0), ([4, 1, 1, 4], 0.0), ([4], 0.7), ([4], -0.7), ([2, 6], 1.5)],
    ids=str,
)
def test_schedules_and_diversity(device, widths, rate):
    model, beams = toy_model(8), [([], 0.0)]
    for step in range(5):
        candidates = [
            (total + logprob + rate * parent, [*tokens, token], total + logprob)
            for parent, (tokens, total) in enumerate(beams)
            for token, logprob in enumerate(model([[0, *tokens]])[0].log_softmax(0).tolist())
        ]
        beams = [beam[1:] for beam in sorted(candidates, reverse=True)[: widths[min(step, len(widths) - 1)]]]
    settings = {"beam_width_array": widths, "beam_search_diversity_rate": rate, "max_tokens": 5}
    outputs = search(device, 8, model, n=widths[-1], **settings)
    assert_beams(outputs, sorted(beams, key=lambda beam: -beam[1]))


def test_ties_go_to_the_lower_parent_and_id(device):
    outputs = search(device, 2, lambda prefixes: torch.zeros(len(prefixes), 2), n=3, max_tokens=3)
    assert [output.token_ids for output in outputs] == [[0, 0, 0], [0, 0, 1], [0, 1, 0]]


@pytest.mark.parametrize("prompt_length", [1, 100])
def test_the_length_penalty_does_not_count_the_prompt(device, prompt_length):
    """Token 0 ends; token 3 takes the rest of each row's mass and is banned."""
    logprobs = {(): {1: -1, 2: -1.5}, (1,): {0: -1}, (2,): {2: -0.5}, (2, 2): {2: -0.5}, (2, 2, 2): {0: -0.5}}

    def model(prefixes):
        rows = [logprobs.get(tuple(prefix[prompt_length:]), {}) for prefix in prefixes]
        probs = torch.tensor([[math.exp(row.get(token, -math.inf)) for token in range(3)] for row in rows])
        return torch.cat([probs, 1 - probs.sum(1, keepdim=True)], 1).log()

    outputs = search(device, 4, model, [3] * prompt_length, n=2, end_id=0, length_penalty=1.0, bad_token_ids=[3])
    assert_beams(outputs, [([2, 2, 2, 0], -0.75), ([1, 0], -1.0)])
    assert [output.cumulative_logprob for output in outputs] == pytest.approx([-3, -2], abs=1e-5)
    assert {output.finish_reason for output in outputs} == {FinishReason.END_ID}


def test_logprobs_follow_each_beams_own_path(device):
    model = toy_model(9)
    outputs = search(device, 9, model, n=3, best_of=5, max_tokens=5, end_id=4, logprobs=2, logprob_token_ids=[7])
    assert len(outputs) == 3
    for output in outputs:
        tokens = output.token_ids
        rows = model([[0, *tokens[:at]] for at in range(len(tokens))]).log_softmax(1)
        assert output.logprobs == pytest.approx(path_logprobs(model, [0], tokens), abs=1e-5)
        assert output.cumulative_logprob == pytest.approx(sum(output.logprobs), abs=1e-4)
        assert [list(top)[:2] for top in output.top_logprobs] == rows.topk(2).indices.tolist()
        assert [named[7] for named in output.named_logprobs] == pytest.approx(rows[:, 7].tolist(), abs=1e-5)


def test_a_bias_is_added_to_the_logprobs_without_renormalising(device):
    settings = {"logit_bias": {1: 0.5}, "embedding_bias": torch.tensor([0, 0, -1.0, 0.25])}
    outputs = search(device, 4, lambda prefixes: torch.zeros(len(prefixes), 4), n=4, max_tokens=1, **settings)
    assert_beams(outputs, [([token], bias - math.log(4)) for token, bias in [(1, 0.5), (3, 0.25), (0, 0), (2, -1)]])


@pytest.fixture(scope="module")
def tiny_gpt():
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(
        vocab_size=14,
        n_positions=32,
        n_embd=16,
        n_layer=1,
        n_head=2,
        initializer_range=0.4,
        bos_token_id=0,
        eos_token_id=0,
    )
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return transformers.GPT2LMHeadModel(config).eval()


def assert_equals_transformers(device, gpt, width, shared, ours, theirs):
    prompt, ends = [3, 7, 3, 9], ours.get("end_id", [5])
    result = gpt.generate(
        torch.tensor([prompt]),
        attention_mask=torch.ones(1, len(prompt), dtype=torch.int64),
        num_beams=width,
        num_return_sequences=width,
        max_new_tokens=10,
        eos_token_id=ends,
        pad_token_id=0,
        do_sample=False,
        output_scores=True,
        return_dict_in_generate=True,
        **shared,
        **theirs,
    )
    lengths = (result.beam_indices >= 0).sum(1).tolist()
    sequences = [row[len(prompt) :][:length] for row, length in zip(result.sequences.tolist(), lengths, strict=True)]

    @torch.no_grad()
    def model(prefixes):
        ids = torch.tensor(prefixes)
        return gpt(ids, attention_mask=torch.ones_like(ids)).logits[:, -1]

    outputs = search(device, 14, model, prompt, n=width, max_tokens=10, **shared, **ours | {"end_id": ends})
    assert_beams(outputs, list(zip(sequences, result.sequences_scores.tolist(), strict=True)))


@pytest.mark.parametrize("early_stopping", [False, True, "never"])
@pytest.mark.parametrize("length_penalty", [0.0, 1.0, 2.0, -0.5])
@pytest.mark.parametrize("width", [2, 5])
def test_stopping_rules_equal_transformers(device, tiny_gpt, width, length_penalty, early_stopping):
    shared = {"length_penalty": length_penalty, "early_stopping": early_stopping}
    assert_equals_transformers(device, tiny_gpt, width, shared, {"end_id": [5, 11]}, {})


BAD_WORDS = [[9, 1], [2], [4, 4], [8, 8], [11, 11], [12, 6]]


@pytest.mark.parametrize(
    ("shared", "ours", "theirs"),
    [
        ({}, {}, {}),
        ({"repetition_penalty": 1.7}, {}, {}),
        ({"no_repeat_ngram_size": 2}, {}, {}),
        ({}, {"bad_token_ids": BAD_WORDS}, {"bad_words_ids": BAD_WORDS}),
        ({}, {"min_tokens": 6, "end_id": [1, 5, 8, 11]}, {"min_new_tokens": 6}),
        ({}, {"end_id": [1, 5, 8, 11]}, {}),
    ],
    ids=["plain", "repetition", "ngram", "bad_words", "min_tokens", "end_ids"],
)
@pytest.mark.parametrize("width", [3, 8])
def test_settings_equal_transformers(device, tiny_gpt, width, shared, ours, theirs):
    assert_equals_transformers(device, tiny_gpt, width, shared | {"length_penalty": 1.0}, ours, theirs)
