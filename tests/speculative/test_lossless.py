"""The output follows the target's distribution, whatever the drafter's."""

import itertools
import math

import pytest
import torch

from tests.backends.twins import slots_of
from tests.speculative.markov import speculate
from tests.statistics import SIGNIFICANCE, assert_follows, p_value
from tests.support import add, make_sampler
from trt_sampler import StepInputs
from trt_sampler.backends.reference import verify
from trt_sampler.layout import Purpose

TARGET = torch.tensor([[0.2, 1.1, 0.7, -0.4], [0.9, 0.8, -0.6, 0.3], [-0.2, 0.5, 1.4, 0.6], [1.0, 0.1, 0.4, 0.75]])
DRAFT = torch.tensor([[1.0, 1.4, -0.9, 0.0], [-0.5, 0.9, 0.2, 1.0], [0.3, 1.5, 0.4, -0.6], [0.0, 0.2, 1.3, 0.9]])
SETTINGS = {"temperature": 0.9, "top_k": 3, "top_p": 0.8, "repetition_penalty": 1.3, "frequency_penalty": 0.2}


def draws(device, on_cpu):
    return on_cpu if device == "cpu" else 2**17


def next_probabilities(output):
    """Worked out here, and not by the reference."""
    history, logits = [0, *output], []
    for token, logit in enumerate(TARGET[history[-1]].tolist()):
        if token in history:
            logit = logit / 1.3 if logit > 0 else logit * 1.3
        logits.append((logit - 0.2 * output.count(token)) / 0.9)
    best = sorted(range(4), key=lambda token: -logits[token])[:3]
    total, kept = sum(math.exp(logits[token]) for token in best), {}
    for token in best:
        if sum(kept.values()) < 0.8 * total:
            kept[token] = math.exp(logits[token])
    return [kept.get(token, 0) / sum(kept.values()) for token in range(4)]


def joint(device, rule, count, **kwargs):
    """Counts and exact probabilities of the 256 outputs of four tokens."""
    tokens, _ = speculate(device, rule, TARGET, DRAFT, count, depth=2, length=4, **SETTINGS, **kwargs)
    exact = [
        math.prod(next_probabilities(output[:at])[output[at]] for at in range(4))
        for output in itertools.product(range(4), repeat=4)
    ]
    return (tokens @ torch.tensor([64, 16, 4, 1])).bincount(minlength=256), exact


@pytest.mark.parametrize(("rule", "with_probs"), [("rejection", False), ("block", True)])
def test_four_tokens_follow_the_target(device, rule, with_probs):
    assert_follows(*joint(device, rule, draws(device, 800), with_probs=with_probs))


@pytest.mark.gpu
@pytest.mark.parametrize(("rule", "with_probs"), [("rejection", True), ("block", False), ("strict", False)])
def test_four_tokens_follow_the_target_with_the_other_drafters(rule, with_probs):
    assert_follows(*joint("cuda", rule, 2**17, with_probs=with_probs))


@pytest.mark.parametrize("rule", ["rejection", "block"])
def test_the_test_catches_a_residual_that_is_the_target(monkeypatch, rule):
    monkeypatch.setattr(verify, "_draw_residual", lambda node, _: node.draw(Purpose.RESIDUAL))
    assert p_value(*joint("cpu", rule, 800)) < SIGNIFICANCE


def constant(probabilities):
    return torch.tensor(probabilities).log().repeat(len(probabilities), 1)


@pytest.mark.parametrize(("rule", "lengths"), [("rejection", [3, 2, 4]), ("block", [3, 1, 5])])
def test_block_verification_accepts_more(device, rule, lengths):
    """The two-token example of Sun et al.: 11/9 drafts a step, against 10/9 token by token."""
    target, draft = constant([1 / 3, 2 / 3]), constant([2 / 3, 1 / 3])
    tokens, firsts = speculate(device, rule, target, draft, draws(device, 500), depth=2, length=3)
    assert_follows(firsts.bincount(minlength=4)[1:], lengths)
    assert_follows(tokens.sum(1).bincount(minlength=4), [1, 6, 12, 8])


@pytest.mark.parametrize("rule", ["rejection", "block"])
def test_the_verifier_does_not_share_the_drafters_noise(device, rule):
    target, draft = constant([0.1, 0.5, 0.3, 0.1]), constant([0.5, 0.4, 0.05, 0.05])
    tokens, firsts = speculate(device, rule, target, draft, draws(device, 600), depth=1, length=2)
    assert_follows(tokens[:, 0].bincount(minlength=4), [0.1, 0.5, 0.3, 0.1])
    assert_follows(firsts.bincount()[1:], [0.4, 0.6])
    assert_follows(tokens[firsts == 1, 0].bincount(minlength=4), [0, 0.25, 0.625, 0.125])


@pytest.mark.parametrize("given", [None, [1.0, 0, 0, 0]], ids=["no_probs", "one_hot"])
def test_a_greedy_drafter_counts_as_certain(device, given):
    count = 500 if device == "cpu" else 8192
    sampler = make_sampler(4, device, max_num_sequences=count, max_draft_len=1)
    slots = slots_of(sampler, [add(sampler, temperature=1.0, n=count)])
    batch = StepInputs(
        logits=constant([0.4, 0.3, 0.2, 0.1])[0].repeat(2 * count, 1).to(device),
        slots=slots,
        draft_ids=torch.zeros_like(slots)[:, None],
        draft_probs=given and torch.tensor(given, device=device).expand(count, 1, 4),
    )
    out = sampler.make_outputs(count, num_drafts=1, scores=False)
    sampler.step(batch, out)
    first = out.accepted_tokens[:, 0]
    assert_follows(first.bincount(minlength=4), [0.4, 0.3, 0.2, 0.1])
    assert torch.equal(out.counts == 2, first == 0)
