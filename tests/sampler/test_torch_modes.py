"""torch's global modes change no result."""

import pytest
import torch

from tests.support import add, decode, default_dtype, make_sampler, toy_model
from trt_sampler import SamplingParams, StepInputs
from trt_sampler.explain import explain
from trt_sampler.rl import Rollout

VOCAB = 40
MODEL = toy_model(VOCAB)


@pytest.fixture(
    params=[
        pytest.param(lambda: torch.device("meta"), id="default device"),
        pytest.param(lambda: default_dtype(torch.bfloat16), id="bf16 default"),
        pytest.param(lambda: default_dtype(torch.float64), id="fp64 default"),
        pytest.param(lambda: torch.autocast("cpu", torch.bfloat16), id="autocast"),
        pytest.param(torch.inference_mode, id="inference mode"),
    ]
)
def mode(request):
    return request.param


def decoded(model=MODEL):
    sampler = make_sampler(VOCAB, max_beam_width=2, max_draft_len=1)
    drafted = add(
        sampler,
        top_p=0.9,
        repetition_penalty=1.3,
        allowed_token_ids=range(9),
        logprobs=2,
        logprobs_mode="processed",
        max_tokens=4,
    )
    requests = [drafted, add(sampler, max_tokens=3), add(sampler, use_beam_search=True, n=2, max_tokens=3)]
    indirection = sampler.get_cache_indirection(requests[2]).tolist()
    drafted.draft_ids, drafted.draft_probs = [1], model([[1]]).softmax(1)
    decode(sampler, requests, model)
    return indirection, [(output.token_ids, output.logprobs) for request in requests for output in request.outputs]


def sharded():
    sampler = make_sampler(VOCAB)
    slots = torch.tensor(add(sampler, temperature=1).slots, dtype=torch.int32, device="cpu")
    logits, candidates = MODEL([[0]]), slots.new_zeros(2, 1, 3, 2)
    for shard, offset in enumerate((0, 20)):
        batch = StepInputs(logits=logits[:, offset : offset + 20], slots=slots, vocab_offset=offset)
        sampler.nominate(batch, candidates[shard])
    out = sampler.make_outputs(1)
    sampler.commit(batch, candidates, out)
    return out.new_tokens.tolist(), out.counts.tolist()


def explained():
    return explain(MODEL([[0]])[0], [0], SamplingParams(top_k=3, seed=1))


@pytest.mark.parametrize("run", [decoded, sharded, explained])
def test_a_mode_changes_nothing(mode, run):
    expected = run()
    with mode():
        assert run() == expected


def test_logits_and_draft_probabilities_may_require_grad():
    assert decoded(lambda prefixes: MODEL(prefixes).requires_grad_() * 1) == decoded()


@pytest.mark.parametrize("settings", [{}, {"frequency_penalty": 0.3}, {"presence_penalty": 0.7}], ids=str)
def test_a_replay_keeps_its_settings_in_fp32(settings):
    sampler, row = make_sampler(VOCAB), torch.arange(VOCAB) / 2
    scores = {"logprobs": 0, "logprobs_mode": "processed", "return_kept_ids": True}
    request = add(sampler, temperature=0.7, seed=1, max_tokens=16, **scores, **settings)
    rollout = Rollout.from_requests(decode(sampler, [request], lambda prefixes: row[None]))
    with default_dtype(torch.bfloat16):
        replayed = rollout.replay(row.expand(1, 16, -1))
    torch.testing.assert_close(replayed, rollout.logprobs, rtol=0, atol=1e-4)
