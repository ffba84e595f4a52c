"""This sampler's own settings, scores and seeds, as keywords of `model.generate`."""

import dataclasses
import inspect

import pytest
import torch

from tests.rl.test_rollout import tensors_of
from tests.support import add, decode, make_sampler
from trt_sampler import SamplingParams
from trt_sampler.rl import Rollout

hf = pytest.importorskip("transformers")

from tests.integrations.generating import (  # noqa: E402
    END,
    PAD,
    PROMPTS,
    VOCAB,
    assert_refused_before_the_model_runs,
    run,
    small_model,
    small_translator,
)
from trt_sampler.integrations.transformers import generate  # noqa: E402

SAMPLED = {"temperature": 1.3, "top_k": 0, "top_p": 0.9}
SCORES = {"logprobs": 2, "logprob_token_ids": [3, 8], "return_entropy": True, "return_kept_ids": True}
THINKING = {"thinking_token_budget": 2, "thinking_start_ids": [31], "thinking_end_ids": [32, 33]}
UNCHANGED = [lambda input_ids, scores: scores]  # moves transformers' own processors out of the kernel


@pytest.fixture
def model(device):
    return small_model(device)


def by_the_sampler(model, seeds, **settings):
    """The rollout of requests with these settings, from a model that has no cache and sees no padding."""
    sampler = make_sampler(VOCAB, model.device, max_kept_ids=5)
    requests = [
        add(sampler, [token for token in prompt if token != PAD], seed=seed, max_tokens=12, end_id=END, **settings)
        for prompt, seed in zip(PROMPTS, seeds, strict=True)
    ]

    @torch.no_grad()
    def forward(prefixes):
        return torch.cat([model(torch.tensor([prefix], device=model.device)).logits[:, -1] for prefix in prefixes])

    return Rollout.from_requests(decode(sampler, requests, forward), pad_id=PAD, device=model.device)


def test_every_setting_is_transformers_own_or_a_keyword():
    offered = {*inspect.signature(generate).parameters, *vars(hf.GenerationConfig())}
    assert {field.name for field in dataclasses.fields(SamplingParams)} <= offered


@pytest.mark.parametrize(
    "settings",
    [
        {"logit_bias": {9: 3.0, 4: -2.0}, "repetition_penalty": 1.7},
        {"presence_penalty": 1.5, "frequency_penalty": 0.5},
        {"prompt_ignore_length": 4, "repetition_penalty": 3.0, "presence_penalty": 0.5},
        {"allowed_token_ids": range(5, 15), "min_tokens": 6, "no_repeat_ngram_size": 2},
        {"bad_token_ids": list(range(10, 30)), "ignore_eos": True},
        {"stop_token_ids": list(range(10, 20))},
        {"top_p_decay": 0.7, "top_p_min": 0.1},
        {"top_k": 6, "top_p_base": "row"},
        {"top_n_sigma": 1.5, "xtc_probability": 0.5, "typical_p": 0.9, "temperature_last": True},
        {"dry_multiplier": 4.0, "dry_allowed_length": 1, "dry_breaker_ids": [9], "dry_penalty_last_n": 9},
        {"repetition_penalty": 3.0, "penalty_last_n": 2, "no_repeat_ngram_size": 1, "no_repeat_ngram_window": 1},
        {"forced_token_ids": [30, 31], **THINKING},
        {"repetition_detection": {"max_pattern_size": 2, "min_count": 2}, "allowed_token_ids": [3, 4]},
        {"watermark_key": 5, "watermark_context": 2},
    ],
    ids="-".join,
)
def test_a_setting_gives_the_samplers_tokens(model, settings):
    expected = by_the_sampler(model, [1, 2, 3], **SAMPLED | settings).completion_ids.tolist()
    for processors in (None, UNCHANGED):
        ours = run(model, do_sample=True, seed=[1, 2, 3], logits_processor=processors, **SAMPLED | settings)
        assert ours[:, 5:].tolist() == expected
    assert expected != run(model, do_sample=True, seed=[1, 2, 3], **SAMPLED)[:, 5:].tolist()


@pytest.mark.parametrize("beams", [1, 3])
def test_own_biases_and_bans_add_to_transformers(model, beams):
    theirs = {"sequence_bias": [[[6], 2.0], [[8], 1.0]], "suppress_tokens": list(range(20, 30))}
    ours = run(model, num_beams=beams, logit_bias={6: 1.5, 9: 2.0}, bad_token_ids=list(range(30, 40)), **theirs)
    together = {"sequence_bias": [[[6], 3.5], [[8], 1.0], [[9], 2.0]], "suppress_tokens": list(range(20, 40))}
    assert ours.tolist() == run(model, ours=False, num_beams=beams, **together).tolist()


def test_a_row_that_an_own_stop_ended_is_padded(model):
    first = run(model, eos_token_id=None)[0, 5].item()
    assert run(model, eos_token_id=None, stop_token_ids=[first])[0, 5:7].tolist() == [first, PAD]


def test_a_row_that_looped_is_padded(model):
    loops = {"max_pattern_size": 2, "min_count": 2}
    settings = {"eos_token_id": None, "forced_token_ids": [4, 5, 6, 5, 6], "repetition_detection": loops}
    assert run(model, **settings)[:, 5:].tolist() == [[4, 5, 6, 5, 6]] * 3
    start = {"thinking_token_budget": 0, "thinking_start_ids": [33], "thinking_end_ids": [10, 11, 12]}
    rows = run(model, eos_token_id=None, allowed_token_ids=[8], repetition_detection=loops, **start)[:, 5:]
    assert rows.tolist() == [[8, 8, PAD, PAD, PAD]] * 2 + [[10, 11, 12, 8, 8]]


def test_a_watermark_leaves_the_scores_as_they_are(model):
    settings = {"do_sample": True, "typical_p": 0.8, "top_k": 0, "output_scores": True, "return_dict_in_generate": True}
    ours, theirs = run(model, watermark_key=1, **settings), run(model, ours=False, **settings)
    torch.testing.assert_close(ours.scores[0], theirs.scores[0])


@pytest.mark.parametrize("processors", [None, UNCHANGED], ids=["kernel", "torch"])
@pytest.mark.parametrize("mode", ["raw", "tempered", "processed"])
def test_the_rollout_is_the_samplers(model, mode, processors):
    settings = {**SAMPLED, **SCORES, "logprobs_mode": mode, "frequency_penalty": 1.5, "stop_token_ids": [11, 25]}
    output = run(
        model,
        do_sample=True,
        seed=torch.tensor([1, 2, 3]),
        num_return_sequences=2,
        max_kept_ids=5,
        logits_processor=processors,
        return_dict_in_generate=True,
        **settings,
    )
    rollout = output.rollout
    torch.testing.assert_close(
        tensors_of(rollout), tensors_of(by_the_sampler(model, [1, 2, 3], n=2, **settings)), atol=1e-4, rtol=0
    )
    assert torch.cat([rollout.prompt_ids, rollout.completion_ids], 1).equal(output.sequences)
    assert not rollout.completion_mask.all()


REPLAYED = {"do_sample": True, "logprobs": 0, "logprobs_mode": "processed", "return_dict_in_generate": True, **SAMPLED}


@pytest.mark.parametrize("side", ["left", "right"])
def test_a_padded_batch_replays_from_a_forward_pass(model, side):
    prompts = [sorted(prompt, key=lambda token: (token == PAD) == (side == "right")) for prompt in PROMPTS]
    output = run(model, prompts, seed=0, max_kept_ids=4, repetition_penalty=1.4, suppress_tokens=[9], **REPLAYED)
    rollout = output.rollout
    assert rollout.prompt_ids.tolist() == output.sequences[:, :5].tolist() == PROMPTS
    replayed = rollout.replay(model(**rollout.model_inputs()).logits)
    torch.testing.assert_close(replayed, rollout.logprobs, atol=1e-4, rtol=0)


def test_a_rollout_replays_a_processor_only_if_it_masks_and_the_sets_are_listed(device):
    def replay(**settings):
        output = run(small_translator(device), seed=0, output_logits=True, **REPLAYED, **settings)
        return output.rollout.replay(torch.stack(output.logits, 1)), output.rollout.logprobs

    torch.testing.assert_close(*replay(max_kept_ids=VOCAB), atol=1e-4, rtol=0)
    with pytest.raises(ValueError, match="ForcedEOSTokenLogitsProcessor can drop"):
        replay(max_kept_ids=2)
    with pytest.raises(ValueError, match="cannot repeat what RepetitionPenaltyLogitsProcessor"):
        replay(max_kept_ids=VOCAB, repetition_penalty=1.2)


def test_the_mask_ends_where_a_criterion_stopped_the_row(model):
    def after_row_plus_one(input_ids, scores, **kwargs):
        return torch.arange(len(input_ids), device=input_ids.device) + 6 <= input_ids.shape[1]

    settings = {"eos_token_id": None, "logprobs": 0, "return_dict_in_generate": True}
    rollout = run(model, stopping_criteria=[after_row_plus_one], **settings).rollout
    assert rollout.completion_mask.tolist() == (rollout.logprobs != 0).tolist() == [[1, 0, 0], [1, 1, 0], [1, 1, 1]]


def test_a_list_of_seeds_tells_copies_of_a_prompt_apart(model):
    settings = {"do_sample": True, "temperature": 3.0, "eos_token_id": None}
    rows = run(model, PROMPTS[:1] * 8, seed=range(8), **settings).tolist()
    assert len(set(map(tuple, rows))) == 8
    assert rows[5:6] == run(model, PROMPTS[:1], seed=5, **settings).tolist()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"seed": [1, 2]}, "each of the 3 prompts, got 2"),
        ({"seed": [1, 2, 0.5]}, r"seed\[2\]"),
        ({"n": 2}, "use num_return_sequences"),
        ({"max_tokens": 2}, "use max_new_tokens"),
        ({"prompt_logprobs": 0}, "prompt_logprobs"),
        ({"logprobs": -1}, "logprobs must be"),
        ({"max_kept_ids": 5000}, "max_kept_ids"),
        ({"logit_bias": [1]}, "logit_bias"),
        ({"top_n_sigma": 1.0}, "top_n_sigma needs do_sample=True"),
        ({"watermark_key": 1}, "watermark_key needs do_sample=True"),
        ({"stop_token_ids": [3], "eos_token_id": None, "pad_token_id": None}, "stop_token_ids .* needs pad_token_id"),
        ({"thinking_token_budget": 1}, "needs thinking_start_ids"),
        ({"forced_token_ids": [1], "num_beams": 2}, "cannot take forced_token_ids"),
        ({**THINKING, "output_scores": True, "return_dict_in_generate": True}, "output_scores with thinking_token_b"),
        ({"return_entropy": True}, "return_dict_in_generate=True"),
        ({"logprobs": 0, "num_beams": 2, "return_dict_in_generate": True}, "logprobs with num_beams"),
        ({"logit_bias": {1: 1}, "output_scores": True, "return_dict_in_generate": True}, "output_scores with logit_b"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_wrong_keyword_is_named_before_the_model_runs(model, mocker, settings, message):
    assert_refused_before_the_model_runs(model, mocker, message, settings)


def test_an_own_id_outside_the_vocabulary_is_named(model):
    with pytest.raises(ValueError, match="bad_token_ids holds id 500"):
        run(model, bad_token_ids=[500])
