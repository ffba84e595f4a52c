"""Requests that were stopped half-way, as users store them. It uses only the API of the first release.

`python -m tests.request.stored FOLDER` pickles them. Each folder in golden/requests/ was written that way by the
release that introduced its version of the format, and is never rewritten.
"""

import pickle
import sys
from pathlib import Path

import torch

from tests.support import make_sampler, step, toy_model
from trt_sampler import Request, SamplingParams

VOCAB = 50
PROMPT = [7, 3, 49, 3, 11]
MODEL = toy_model(VOCAB)
SCORES = {"logprobs": 2, "logprob_token_ids": [1, 2]}


def new_sampler(device="cpu", seed=0):
    return make_sampler(VOCAB, device, max_beam_width=4, max_draft_len=2, max_kept_ids=4, seed=seed)


def _advance(sampler, request, steps):
    for _ in range(steps):
        step(sampler, [request], MODEL(request.row_prefixes()))


def _preempted(steps, **settings):
    sampler, request = new_sampler(), Request(PROMPT, SamplingParams(max_tokens=10, **settings))
    sampler.add_request(request)
    _advance(sampler, request, steps)
    sampler.preempt(request)
    return request


def scored():
    """Its seed is derived. Of the prompt's scores and of the tokens', some have been read and some not."""
    params = SamplingParams(
        **SCORES,
        temperature=0.9,
        top_p=0.9,
        repetition_penalty=1.3,
        logit_bias={4: 1.5, 5: -float("inf")},
        embedding_bias=torch.linspace(0, 1, VOCAB),
        bad_token_ids=[9, [3, 8]],
        prompt_logprobs=1,
        return_entropy=True,
        return_kept_ids=True,
        max_tokens=10,
    )
    sampler, request = new_sampler(), Request(PROMPT, params, output_ids=[6])
    prompt_logits = MODEL([PROMPT[: at + 1] for at in range(len(PROMPT))])
    sampler.add_request(request)
    sampler.score_prompt(request, prompt_logits[:2])
    _advance(sampler, request, 2)
    assert request.prompt_logprobs
    assert request.outputs[0].logprobs
    sampler.score_prompt(request, prompt_logits[2:], start=2)
    _advance(sampler, request, 2)
    sampler.preempt(request)
    request.tenant = "a caller's own attribute"
    return request


def samples():
    request = _preempted(4, **SCORES, temperature=1.0, n=3, seed=5, end_id=range(10))
    assert 0 < len(request.live_samples) < 3
    return request


def best_of():
    return _preempted(4, temperature=1.0, n=2, best_of=4, seed=2)


def beams():
    settings = {"use_beam_search": True, "n": 3, "beam_width_array": [2, 3, 4], "length_penalty": 1.0}
    request = _preempted(4, **SCORES, **settings, end_id=range(20), no_repeat_ngram_size=2)
    assert any(output.finish_reason for output in request.outputs)
    return request


def drafted():
    """Its last step accepted two drafts, and it has new ones."""
    sampler, request = new_sampler(), Request(PROMPT, SamplingParams(max_tokens=10))
    sampler.add_request(request)
    for _ in range(2):
        request.draft_ids = [*request.draft_ids, MODEL(request.row_prefixes()[-1:]).argmax().item()]
    _advance(sampler, request, 1)
    sampler.preempt(request)
    request.draft_ids, request.draft_parents = [1, 2], [-1, -1]
    assert request.accepted_drafts == [0, 1]
    return request


def unstarted():
    return Request(PROMPT, SamplingParams(temperature=1.0, n=2, seed=3, max_tokens=4))


def finished():
    return _preempted(10, **SCORES, use_beam_search=True, n=2)


REQUESTS = {make.__name__: make for make in (scored, samples, best_of, beams, drafted, unstarted, finished)}

if __name__ == "__main__":
    folder = Path(sys.argv[1])
    folder.mkdir(parents=True)
    for name, make in REQUESTS.items():
        (folder / f"{name}.pickle").write_bytes(pickle.dumps(make()))
