"""What requests get from the plug-in, against vLLM's own sampler: on the GPU where there is one, else on the CPU."""

import random
import re

import pytest
import torch

from tests.support import require_engine
from trt_sampler.integrations.plug_in import VLLM

require_engine(VLLM)

from vllm.sampling_params import StructuredOutputsParams  # noqa: E402

from tests.engines.vllm_comparison import LIKELY, compare, generate, on, results_of  # noqa: E402
from tests.engines.vllm_engines import END, STOP_THINKING, THINK, VOCAB_SIZE, worker_of  # noqa: E402
from trt_sampler.integrations.vllm import scores  # noqa: E402

MODES = ("raw_logprobs", "processed_logprobs", "raw_logits", "processed_logits")


def random_settings(rng, tokenizer):
    def likely(count):
        return rng.sample(range(LIKELY), count)

    choices = [
        {"temperature": rng.choice([0.0, 0.0, 0.6, 1.4])},
        {"top_k": rng.choice([1, 5, 40, 2090])},
        {"top_p": rng.choice([0.3, 0.9])},
        {"min_p": 0.05},
        {"seed": rng.randrange(2**40)},
        {"repetition_penalty": rng.choice([0.8, 1.5])},
        {"frequency_penalty": rng.choice([-0.5, 1.0]), "presence_penalty": rng.choice([0.0, 0.7])},
        {"logit_bias": {token: rng.uniform(-4, 4) for token in likely(5)} | {2000: 9.0}},
        {"allowed_token_ids": likely(12)},
        {"min_tokens": 3, "stop_token_ids": likely(4)},
        {"bad_words": [tokenizer.decode(likely(length)) for length in (1, 2, 2, 2, 2, 2, 2, 2, 2)]},
        rng.choice([{"logprobs": 0}, {"logprobs": 5}, {"logprobs": 30}, {"logprob_token_ids": [*likely(2), 2050]}]),
    ]
    settings = {name: value for choice in choices[:-1] if rng.random() < 0.4 for name, value in choice.items()}
    return {"max_tokens": rng.randint(4, 7)} | settings | (choices[-1] if rng.random() < 0.8 else {})


def random_requests(llm, seed, count=10, **fixed):
    rng = random.Random(seed)
    prompts = [[rng.randrange(LIKELY) for _ in range(rng.choice([3, 14, 36]))] for _ in range(count)]
    return [(prompt, random_settings(rng, llm.get_tokenizer()) | fixed) for prompt in prompts]


def left_to_vllm():
    """Requests that need vLLM's own code around the launch, beside one that does not."""
    settings = {"max_tokens": 4, "logprobs": 3, "repetition_penalty": 1.3, "top_k": 20}
    return [
        ([1, 2, 1, 2], settings | {"extra_args": {"set": (LIKELY, -torch.inf)}}),
        ([1, THINK], {"max_tokens": 4, "logprobs": -1, "thinking_token_budget": 2}),
        ([3, 4, 3], {"trace_decode_token_ids": [4, 3, 999], "logprobs": 3}),
        ([3, 4], {"trace_decode_token_ids": [7, 8], "logprob_token_ids": [2, 2050, 9, 1]}),
        ([5, 6, 5], {"max_tokens": 4, "logprobs": -1}),
        ([7, 8, 7], settings | {"max_tokens": 6}),
    ]


def check_left_to_vllm(outputs):
    edited, thinking, traced, _, scored, _ = outputs
    assert min(edited.token_ids) >= LIKELY
    assert thinking.token_ids[2] == STOP_THINKING
    assert traced.token_ids == [4, 3, 999]
    assert {len(logprobs) for logprobs in scored.logprobs} == {VOCAB_SIZE}


@pytest.mark.parametrize("mode", MODES)
@on("plain")
def test_random_requests_get_what_vllm_gives(llm, mode):
    _, seen = compare(llm, random_requests(llm, MODES.index(mode)), mode)
    assert {"greedy", "logprobs", "chunks"} <= set(seen)


@on("plain")
def test_a_preempted_request_goes_on_with_its_penalties(llm):
    settings = {"max_tokens": 7, "logprobs": 20, "frequency_penalty": 1.0, "repetition_penalty": 1.2}
    _, seen = compare(llm, [([7] * 14, settings)] * 6, "processed_logprobs")
    assert seen["resumed"]


@pytest.mark.parametrize("mode", MODES[:2])
@on("plain", "ngram")
def test_what_the_launch_cannot_do_is_left_to_vllm(llm, mode):
    check_left_to_vllm(compare(llm, left_to_vllm(), mode)[0])


@on("plain")
def test_structured_output_follows_its_grammar(llm):
    grammar = StructuredOutputsParams(regex="[a-c]{3}x")
    requests = [([1], {"structured_outputs": grammar, "logprobs": 5, "top_p": 0.9}), ([2], {"max_tokens": 3})]
    (output, _), _ = compare(llm, requests, "raw_logprobs")
    assert re.fullmatch("[a-c]{3}x", output.text)


@on("plain")
def test_min_tokens_yields_to_a_finished_grammar(llm):
    grammar = StructuredOutputsParams(regex="a")
    (output,), _ = compare(llm, [([1], {"structured_outputs": grammar, "min_tokens": 5})], "raw_logprobs")
    assert (output.text, output.token_ids[-1]) == ("a", END)


@on("plain")
def test_a_seeded_request_does_not_depend_on_its_batch(llm):
    seeded = ([1, 2, 3], {"seed": 7, "max_tokens": 4, "top_k": 500, "presence_penalty": 0.3})
    (alone,) = generate(llm, [seeded])
    *_, among_others, other_seed = generate(llm, [*left_to_vllm(), seeded, (seeded[0], seeded[1] | {"seed": 8})])
    assert alone.token_ids == among_others.token_ids != other_seed.token_ids


@on("plain")
def test_a_token_that_is_forced_with_infinity_is_drawn(llm):
    forcing = [{"logit_bias": {77: torch.inf}}, {"logit_bias": {77: 1e39}}, {"extra_args": {"set": (3, torch.inf)}}]
    outputs = generate(llm, [([1], {"max_tokens": 2, "top_p": 0.9} | each) for each in forcing])
    assert [(output.token_ids, output.finish_reason) for output in outputs] == [
        ([token] * 2, "length") for token in (77, 77, 0)
    ]


@on("ngram")
def test_drafts_without_logits_are_verified_as_vllm_does(llm):
    requests = random_requests(llm, 5, count=5) + random_requests(llm, 6, count=3, temperature=0)
    _, seen = compare(llm, requests, "processed_logprobs")
    assert {"greedy", "logprobs", "accepted", "rejected"} <= set(seen)


@pytest.mark.parametrize("rule", ["standard", "block"])
@on("drafter")
def test_drafts_with_logits_are_verified_as_vllm_does(llm, rule, monkeypatch):
    worker = worker_of(llm)
    monkeypatch.setattr(worker.vllm_config.speculative_config, "rejection_sample_method", rule)
    monkeypatch.setattr(worker.stock[1], "use_block_verification", rule == "block")
    requests = random_requests(llm, 5, count=3) + random_requests(llm, 6, count=2, temperature=0)
    _, seen = compare(llm, requests, "processed_logprobs")
    assert {"greedy", "logprobs", "accepted", "rejected", "with_draft_logits"} <= set(seen)


@on("plain", "ngram")
def test_sampling_masks_are_vllms(llm, monkeypatch):
    monkeypatch.setattr(worker_of(llm).stock[0], "return_sampling_mask", True)
    monkeypatch.setattr(llm.llm_engine.engine_core.engine_core.scheduler, "return_sampling_mask", True)
    requests = [(prompt, {"top_k": 30} | settings) for prompt, settings in random_requests(llm, 6, 4, temperature=0.9)]
    outputs, seen = compare(llm, [*requests, ([1], {"top_k": 2090, "max_tokens": 2})], "processed_logprobs")
    assert seen["kept sets"]
    assert [len(kept) for kept in outputs[-1].sampling_mask.token_ids] == [2090, 2090]


def by_id(logprobs):
    return {id_: (each.logprob, each.rank) for id_, each in logprobs.items()}


@pytest.mark.parametrize("mode", ["processed_logprobs", "raw_logits"])
@on("plain")
def test_prompts_get_vllms_scores_from_the_kernel(llm, mode, mocker):
    mocker.patch.object(scores, "_CHUNK_ROWS", 20)
    asked = [{"prompt_logprobs": 0}, {"prompt_logprobs": 5}, {"prompt_logprob_token_ids": [[9, 2050]] * 4}]
    requests = [(list(range(size)), {"max_tokens": 1} | each) for size, each in zip((3, 40, 5), asked, strict=True)]
    worker = worker_of(llm)
    worker.reinstall(mode)
    launches = mocker.spy(worker.ours[0].engine, "score")
    ours = results_of(llm, requests)
    assert launches.call_count >= 3
    worker.uninstall()
    theirs = results_of(llm, requests)

    for found, expected in zip(ours[:2], theirs[:2], strict=True):
        for row, their_row in zip(found.prompt_logprobs[1:], expected.prompt_logprobs[1:], strict=True):
            assert by_id(row) == {id_: pytest.approx(each, abs=1e-4) for id_, each in by_id(their_row).items()}
    assert ours[2].prompt_token_id_logprobs == pytest.approx(theirs[2].prompt_token_id_logprobs, abs=1e-4)


@on("plain")
def test_a_placeholder_outside_the_vocabulary_keeps_its_id_in_a_prompts_scores(llm):
    engine = worker_of(llm).ours[0].engine
    tokens, logits = torch.tensor([VOCAB_SIZE + 5], device=engine.device), torch.zeros(1, VOCAB_SIZE)
    found = scores.of_prompt(engine, tokens, logits.to(engine.device), torch.clone, 0, "raw_logprobs")
    assert [part.item() for part in found] == [VOCAB_SIZE + 5, -torch.inf, VOCAB_SIZE + 1]


@on("plain")
def test_a_logprob_has_the_same_bits_in_a_prompt_an_output_and_a_trace_beside_any_neighbour(llm, mocker):
    runner = worker_of(llm).model_runner
    row = torch.randn(VOCAB_SIZE, generator=torch.Generator().manual_seed(0)).to(runner.device, torch.bfloat16)
    mocker.patch.object(runner.model, "compute_logits", lambda hidden: row.repeat(len(hidden), 1))
    drawing = ([1], {"max_tokens": 3, "seed": 1, "logprobs": 20})
    (alone,) = generate(llm, [drawing])
    tokens, expected = list(alone.token_ids), list(map(by_id, alone.logprobs))

    traced = ([1], {"trace_decode_token_ids": tokens, "logprobs": 20})
    scored = ([1, *tokens], {"max_tokens": 1, "prompt_logprobs": 20})
    wide = ([1, *tokens], drawing[1] | {"logprobs": -1, "prompt_logprobs": -1})
    beside, replayed, prompt, everything = results_of(llm, [drawing, traced, scored, wide])
    for logprobs in (beside.outputs[0].logprobs, replayed.outputs[0].logprobs, prompt.prompt_logprobs[1:]):
        assert list(map(by_id, logprobs)) == expected
    for whole in (everything.prompt_logprobs[1], everything.outputs[0].logprobs[0]):
        values = [whole[id_].logprob for id_ in range(VOCAB_SIZE)]
        assert values == pytest.approx(row.float().log_softmax(0).tolist(), abs=1e-4)
        assert all(values[id_] == logprob for id_, (logprob, _) in expected[0].items())
