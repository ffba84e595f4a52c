"""What went wrong never looks like an ordinary result, and an error shows at most a line of its cause."""

from dataclasses import replace
from types import MappingProxyType

import pytest
import torch

from tests.sampler.helpers import NAN, draw_steps, step_inputs, tokens_of
from tests.support import add, make_sampler, step
from trt_sampler import Request, SamplingParams, TorchSampler
from trt_sampler.explain import explain

VOCAB = 8
SECRET = 123456789


def favouring(*tokens):
    return 9 * torch.eye(VOCAB)[list(tokens)]


@pytest.mark.parametrize("change", [{"n": 2}, {"seed": 5}, {"logprobs": 1}, {"top_k": 2}], ids=str)
def test_update_params_does_nothing_to_a_finished_request(change):
    sampler = make_sampler(VOCAB)
    request = add(sampler, temperature=1.0, max_tokens=0)
    before = request.params
    sampler.update_params(request, replace(before, **change))
    assert request.params is before


def test_prefixes_and_processors_see_the_tokens_of_tensor_level_steps(device):
    def note(token_ids, logits):
        seen.append(token_ids)
        return logits

    sampler, request, seen = make_sampler(VOCAB, device), Request([1], logits_processors=[note]), []
    sampler.add_request(request)
    logits = favouring(5).to(device)
    processed = {"processed_logits": logits, "processed_rows": torch.zeros(1, dtype=torch.int32, device=device)}
    draw_steps(sampler, step_inputs(sampler, [request], logits, **processed), 2)
    state = sampler.sample_async([request], favouring(6).to(device))
    assert (seen, request.row_prefixes()) == ([[1, 5, 5]], [[1, 5, 5, 6]])
    sampler.update_requests(state)
    assert (tokens_of(request), request.row_prefixes()) == ([5, 5, 6], [[1, 5, 5, 6]])


@pytest.mark.parametrize("fetch", ["preempt", "step"])
def test_best_of_says_when_it_lacks_the_logprobs_to_rank_by(device, fetch):
    sampler = make_sampler(VOCAB, device)
    request = add(sampler, temperature=1.0, best_of=2)
    draw_steps(sampler, step_inputs(sampler, [request], favouring(1, 2).to(device)), 1)
    sampler.preempt(request) if fetch == "preempt" else step(sampler, [request], favouring(1, 2))
    assert "best_of cannot rank" in request.error


def test_commit_leaves_no_earlier_scores_in_the_outputs(device):
    sampler = make_sampler(VOCAB, device)
    batch, out = step_inputs(sampler, [add(sampler, logprobs=1)], favouring(3).to(device)), sampler.make_outputs(1)
    sampler.step(batch, out)
    candidates = batch.slots.new_zeros(1, 1, 3, 2)
    sampler.nominate(batch, candidates[0])
    sampler.commit(batch, candidates, out)
    assert (out.new_tokens.item(), out.logprobs.isnan().item(), out.top_ids[0, 0].item()) == (3, True, -1)


@pytest.mark.parametrize("stops", [{"end_id": 2}, {"end_id": 2, "min_tokens": 1}, {"stop_token_ids": [2]}], ids=str)
def test_explain_draws_nothing_after_the_end(stops):
    with pytest.raises(ValueError, match="already ended"):
        explain(torch.zeros(VOCAB), [0], SamplingParams(**stops), output_ids=[2])


@pytest.mark.parametrize("mask", [torch.ones(2, dtype=torch.bool), torch.tensor([5], dtype=torch.int32), [5, 5]])
def test_explain_refuses_a_bitmask_that_it_would_misread(mask):
    with pytest.raises(ValueError, match=r"bitmasks\['grammar'\] must"):
        explain(torch.zeros(64), [0], SamplingParams(), bitmasks={"grammar": mask})


def test_explain_draws_nothing_from_a_nan():
    explanation = explain(torch.tensor([1.0, NAN]), [0], SamplingParams(top_k=2))
    assert (explanation.drawn, explanation.error) == (None, "the logits hold a NaN or +inf")


def _update_named_ids():
    sampler = make_sampler(VOCAB)
    sampler.update_params(add(sampler), SamplingParams(logprob_token_ids=[1] * 999))


def _draft_a_bad_tree():
    request = Request([1])
    request.draft_ids, request.draft_parents = [1], [0] * 999
    request.row_prefixes()


@pytest.mark.parametrize(
    ("call", "field"),
    [
        (lambda: SamplingParams(top_k=[[[["x" * 99] * 9] * 9] * 9] * 9), "top_k"),
        (lambda: SamplingParams(top_k=10**5000), "top_k"),
        (lambda: SamplingParams(temperature=10**999), "temperature"),
        (lambda: SamplingParams(logprobs_mode="raw\n" * 999), "logprobs_mode"),
        (lambda: SamplingParams(top_p=torch.zeros(2, 1, 1)), "top_p"),
        (lambda: TorchSampler.Args(vocab_size=1, backend=list(range(999))), "backend"),
        (lambda: Request([1], {"watermark_key": SECRET}), "params"),
        (lambda: Request([1], [MappingProxyType({"watermark": {"key": SECRET}})]), "params"),
        (_update_named_ids, "logprob_token_ids"),
        (_draft_a_bad_tree, "draft_parents"),
    ],
)
def test_an_error_is_one_line_without_a_secret(call, field):
    with pytest.raises(ValueError, match=field) as caught:
        call()
    (line,) = str(caught.value).splitlines()
    assert len(line) < 200
    assert str(SECRET) not in line


def test_a_processors_error_is_cut_to_a_line():
    def fail(token_ids, logits):
        raise ValueError(f"cannot go on from\n{token_ids}")

    sampler, request = make_sampler(VOCAB), Request([1] * 99, logits_processors=[fail])
    sampler.add_request(request)
    step(sampler, [request], favouring(1))
    assert request.error.startswith("a logits processor raised ValueError: cannot go on from [1, 1")
    assert len(request.error) <= 200
