"""Random `generate` arguments give transformers' own distribution at each step, and its own beams.

The logits have no ties and the prompts no padding, so none of the documented differences applies.
"""

import math
import random
from dataclasses import replace

import pytest
import torch

from tests.support import make_sampler, step
from trt_sampler import Request, TorchSampler

hf = pytest.importorskip("transformers")

from tests.integrations.generating import END, run, small_model  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:Unfeasible length")

VOCAB = 80  # more than transformers' default top-k
PROMPTS = [[5, 9, 3, 9], [20, 4, 4, 61]]
MANY = list(range(10, 30))

COMMON = {
    "max_new_tokens": [1, 3, 6],
    "min_new_tokens": [None, -1, 0, 2, 9],
    "min_length": [None, -1, 0, 7],
    "eos_token_id": [None, -1, 0, MANY, torch.tensor(MANY), [END, 500]],
    "repetition_penalty": [None, 1, 0.5, 1.8],
    "no_repeat_ngram_size": [None, -1, 0, 1, 2],
    "bad_words_ids": [None, [[END], [11], [40]], [[9, token] for token in range(30, 60)]],
    "suppress_tokens": [None, [], [-1, 0, 500], range(40, 60), torch.arange(30, 50)],
    "sequence_bias": [None, [[[6], 4.0], [[8], -math.inf]], {(0,): 3.0}],
    "encoder_no_repeat_ngram_size": [None, -1, 0],
    "guidance_scale": [None, 1],
    "stopping_criteria": [None, None, None, [hf.EosTokenCriteria(list(range(25, 35)))]],
}
IN_TORCH = {
    "sequence_bias": [[[[9, 6], 5.0]]],
    "begin_suppress_tokens": [None, MANY],
    "renormalize_logits": [None, False, True],
    "exponential_decay_length_penalty": [None, (1, 1.5)],
    "logits_processor": [None, [hf.TopKLogitsWarper(60)], [hf.TemperatureLogitsWarper(2.0)]],
    "output_scores": [True],
}
FILTERS = {
    "temperature": [None, 1, 0.6, 2.5],
    "top_k": [None, 0, 1, 5, 60, 500],
    "top_p": [None, 0, 0.5, 0.9, 1, 1.5],
    "min_p": [None, 0, 0.05, 0.3, 1],
}
SAMPLING = {
    **FILTERS,
    "typical_p": [None, 0.7, 1, 1.5],
    "epsilon_cutoff": [None, -1, 0, 0.02, 1],
    "eta_cutoff": [None, -1, 0, 0.1, 1],
    "penalty_alpha": [None, -1, 0, 0.6],
    "num_beam_groups": [None, 0, 2],
    "num_return_sequences": [1, 2],
    "length_penalty": [None, 0, 10],
}
GREEDY = {**FILTERS, "do_sample": [None, False, 0], "top_k": [None, -1, 0, 5], "penalty_alpha": [None, -1, 0]}
BEAMS = {
    **FILTERS,
    "num_return_sequences": [1, 2],
    "length_penalty": [-1, 0, 0.5, 2, 10],
    "early_stopping": [None, False, True, "never", 0, 1],
    "penalty_alpha": [None, 0.6],
    "num_beam_groups": [None, 0, 1],
    "stopping_criteria": [None],  # transformers sizes and pads its beams by the config's end tokens alone
}


@pytest.fixture
def model(device):
    return small_model(device, VOCAB)


def random_arguments(seed, search):
    """Each argument is left out half of the time, and a quarter of the calls keep their processors in torch."""
    rng = random.Random(seed)
    choices = {**COMMON, **search, **(IN_TORCH if seed % 4 == 0 else {})}
    arguments = {name: rng.choice(values) for name, values in choices.items() if rng.random() < 0.5}
    if arguments.get("exponential_decay_length_penalty"):
        arguments.update(eos_token_id=END, min_new_tokens=0)  # transformers cannot raise a missing or banned token
    return {"max_new_tokens": 5, "return_dict_in_generate": True, **arguments}


def kernel_distributions(model, mocker, arguments):
    """The sequences, and each live row's `{id: logprob}` at each step, from a replay of what the sampler was given."""
    added, steps = mocker.spy(TorchSampler, "add_request"), mocker.spy(TorchSampler, "step")
    sequences = run(model, PROMPTS, **arguments).sequences
    reporting = {"logprobs": VOCAB, "logprobs_mode": "processed"}
    requests = [Request(c.args[1].prompt_ids, replace(c.args[1].params, **reporting)) for c in added.call_args_list]
    all_logits = [call.args[1].logits for call in steps.call_args_list]
    mocker.stopall()

    sampler = make_sampler(VOCAB, model.device, max_logprobs=VOCAB)
    for request in requests:
        sampler.add_request(request)
    for logits in all_logits:
        rows = [
            at * request.params.n + sample for at, request in enumerate(requests) for sample in request.live_samples
        ]
        step(sampler, [request for request in requests if not request.finished], logits[rows])
    return sequences, [output.top_logprobs for request in requests for output in request.outputs]


def kept(logprobs):
    return {token: logprob for token, logprob in logprobs.items() if logprob > -math.inf}


def check_sampling(model, mocker, arguments):
    sequences, distributions = kernel_distributions(model, mocker, {**arguments, "do_sample": True, "seed": 0})
    mocker.patch("torch.multinomial", side_effect=sequences[:, len(PROMPTS[0]) :].T[:, :, None].unbind())
    theirs = run(model, PROMPTS, ours=False, **{**arguments, "do_sample": True, "output_scores": True})
    assert sequences.tolist() == theirs.sequences.tolist()
    for row, own in enumerate(distributions):
        for logprobs, scores in zip(own, theirs.scores, strict=False):
            expected = dict(enumerate(scores[row].log_softmax(0).tolist()))
            assert kept(logprobs) == pytest.approx(kept(expected), abs=1e-4)


@pytest.mark.parametrize("seed", range(80))
def test_sampling_draws_from_transformers_distribution(model, mocker, seed):
    check_sampling(model, mocker, random_arguments(seed, SAMPLING))


@pytest.mark.parametrize("top_k", [None, 20])
def test_min_p_comes_after_top_p(model, mocker, top_k):
    arguments = {"top_k": top_k, "top_p": 0.7, "min_p": 0.2, "max_new_tokens": 5, "return_dict_in_generate": True}
    check_sampling(model, mocker, arguments)


@pytest.mark.parametrize("filters", [{}, {"top_k": 30, "top_p": 0.9, "min_p": 0.01}], ids=["alone", "after_others"])
@pytest.mark.parametrize(("name", "value"), [("typical_p", 0.6), ("epsilon_cutoff", 0.02), ("eta_cutoff", 0.1)])
def test_another_filter_is_transformers_own(model, mocker, name, value, filters):
    arguments = {"top_k": 0, **filters, name: value, "max_new_tokens": 5, "return_dict_in_generate": True}
    check_sampling(model, mocker, arguments)


@pytest.mark.parametrize("seed", range(20))
@pytest.mark.parametrize(("search", "width"), [(GREEDY, 1), (BEAMS, 3)], ids=["greedy", "beams"])
def test_a_search_gives_transformers_sequences(model, search, width, seed):
    arguments = {**random_arguments(seed, search), "num_beams": width}
    ours, theirs = (run(model, PROMPTS, ours=ours, **arguments) for ours in (True, False))
    assert ours.sequences.tolist() == theirs.sequences.tolist()
