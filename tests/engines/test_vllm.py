"""The plug-in inside a running vLLM: on the GPU where there is one, and else on the CPU."""

import logging
import random
import re

import pytest
import torch

from tests.support import require_engine
from trt_sampler.integrations.plug_in import VLLM

require_engine(VLLM)

from vllm import SamplingParams  # noqa: E402
from vllm.sampling_params import StructuredOutputsParams  # noqa: E402

from tests.engines import vllm_engines  # noqa: E402
from tests.engines.vllm_comparison import LIKELY, SetLogits  # noqa: E402
from tests.engines.vllm_engines import END, SMALL, STOP_THINKING, THINK, VOCAB_SIZE, running, worker_of  # noqa: E402
from trt_sampler.integrations.plug_in import UnsupportedEngine  # noqa: E402
from trt_sampler.integrations.vllm import install  # noqa: E402

COMPARING = SMALL | {
    "worker_cls": "tests.engines.vllm_comparison.Worker",
    "max_logprobs": -1,
    "max_num_batched_tokens": 32,
    "logits_processors": [SetLogits],
    "enable_trace_replay": True,
    "reasoning_config": {"reasoning_start_str": "<think>", "reasoning_end_str": "</think>"},
}
MODES = ("raw_logprobs", "processed_logprobs", "raw_logits", "processed_logits")
NGRAM = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 1, "prompt_lookup_max": 2}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return vllm_engines.save_toy_model(tmp_path_factory.mktemp("toy"))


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


def generate(llm, requests):
    assert not llm.llm_engine.has_unfinished_requests(), "an earlier test broke the engine, which would now spin"
    prompts = [{"prompt_token_ids": prompt} for prompt, _ in requests]
    results = llm.generate(prompts, [SamplingParams(**settings) for _, settings in requests], use_tqdm=False)
    return [result.outputs[0] for result in results]


def compare(llm, requests, mode):
    """Returns the outputs, and counts of what was compared. The worker raises where the samplers differ."""
    worker = worker_of(llm)
    worker.reinstall(mode)
    worker.seen.clear()
    worker.comparing = True
    try:
        return generate(llm, requests), +worker.seen
    finally:
        worker.comparing = False


def left_to_vllm():
    """Requests that need vLLM's own code around the launch, beside one that does not."""
    settings = {"max_tokens": 4, "logprobs": 3, "repetition_penalty": 1.3, "top_k": 20}
    return [
        ([1, 2, 1, 2], settings | {"extra_args": {"set": (LIKELY, -torch.inf)}}),
        ([1, THINK], {"max_tokens": 4, "logprobs": -1, "thinking_token_budget": 2}),
        ([3, 4, 3], {"trace_decode_token_ids": [4, 3, 999], "logprobs": 3}),
        ([5, 6, 5], {"max_tokens": 4, "logprobs": -1}),
        ([7, 8, 7], settings | {"max_tokens": 6}),
    ]


def check_left_to_vllm(outputs):
    edited, thinking, traced, scored, _ = outputs
    assert min(edited.token_ids) >= LIKELY
    assert thinking.token_ids[2] == STOP_THINKING
    assert traced.token_ids == [4, 3, 999]
    assert {len(logprobs) for logprobs in scored.logprobs} == {VOCAB_SIZE}


class TestWithoutDrafts:
    @pytest.fixture(scope="class")
    @classmethod
    def llm(cls, model):
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("VLLM_COMPUTE_NANS_IN_LOGITS", "1")
            with running(model, **COMPARING, async_scheduling=True, num_gpu_blocks_override=10) as llm:
                yield llm

    @pytest.mark.parametrize("mode", MODES)
    def test_random_requests_get_what_vllm_gives(self, llm, mode):
        _, seen = compare(llm, random_requests(llm, MODES.index(mode)), mode)
        assert {"greedy", "logprobs", "chunks"} <= set(seen)

    def test_a_preempted_request_goes_on_with_its_penalties(self, llm):
        settings = {"max_tokens": 7, "logprobs": 20, "frequency_penalty": 1.0, "repetition_penalty": 1.2}
        _, seen = compare(llm, [([7] * 14, settings)] * 6, "processed_logprobs")
        assert seen["resumed"]

    @pytest.mark.parametrize("mode", MODES[:2])
    def test_what_the_launch_cannot_do_is_left_to_vllm(self, llm, mode):
        check_left_to_vllm(compare(llm, left_to_vllm(), mode)[0])

    def test_structured_output_follows_its_grammar(self, llm):
        grammar = StructuredOutputsParams(regex="[a-c]{3}x")
        requests = [([1], {"structured_outputs": grammar, "logprobs": 5, "top_p": 0.9}), ([2], {"max_tokens": 3})]
        (output, _), _ = compare(llm, requests, "raw_logprobs")
        assert re.fullmatch("[a-c]{3}x", output.text)

    def test_min_tokens_yields_to_a_finished_grammar(self, llm):
        grammar = StructuredOutputsParams(regex="a")
        (output,), _ = compare(llm, [([1], {"structured_outputs": grammar, "min_tokens": 5})], "raw_logprobs")
        assert (output.text, output.token_ids[-1]) == ("a", END)

    def test_a_seeded_request_does_not_depend_on_its_batch(self, llm):
        seeded = ([1, 2, 3], {"seed": 7, "max_tokens": 4, "top_k": 500, "presence_penalty": 0.3})
        (alone,) = generate(llm, [seeded])
        *_, among_others, other_seed = generate(llm, [*left_to_vllm(), seeded, (seeded[0], seeded[1] | {"seed": 8})])
        assert alone.token_ids == among_others.token_ids != other_seed.token_ids

    @pytest.mark.parametrize(("value", "cause"), [(torch.nan, "NaN"), (-torch.inf, "banned")])
    def test_a_bad_row_gets_token_0_and_one_warning_and_harms_no_other(self, llm, value, cause, mocker):
        worker_of(llm).reinstall("raw_logprobs")
        warning = mocker.spy(logging.getLogger("vllm.trt_sampler"), "warning")
        good = ([1, 2, 3], {"seed": 7, "max_tokens": 4})
        bad = ([1], {"max_tokens": 4, "logprobs": 2, "extra_args": {"set": (VOCAB_SIZE, value)}})
        (alone,), (broken, beside) = generate(llm, [good]), generate(llm, [bad, good])
        assert broken.token_ids == [0] * 4
        assert beside.token_ids == alone.token_ids
        (call,) = warning.call_args_list
        assert cause in call.args[0] % call.args[1:]

    def test_nans_from_the_model_are_counted_for_vllm(self, llm, mocker):
        runner = worker_of(llm).model_runner
        logits = torch.zeros(1, VOCAB_SIZE, device=runner.device)
        logits[0, 5:8] = torch.nan
        mocker.patch.object(runner.model_state, "compute_sample_logits", return_value=logits)
        sample = mocker.spy(runner, "sample")
        generate(llm, [([1], {"max_tokens": 1})])
        assert sample.spy_return[0].num_nans.tolist() == [3]

    def test_installing_twice_changes_nothing_and_logs_once(self, llm, mocker):
        worker = worker_of(llm)
        info = mocker.spy(logging.getLogger("vllm.trt_sampler"), "info")
        mocker.patch.object(worker.model_runner, "sampler", worker.stock[0])
        install(worker)
        first = worker.model_runner.sampler
        install(worker)
        assert worker.model_runner.sampler is first is not worker.stock[0]
        assert info.call_count == 1

    @pytest.mark.parametrize(
        ("path", "message"),
        [
            ("thinking_budget_state", "its Sampler has no thinking_budget_state.enabled"),
            ("penalties_state.prompt_bin_mask", "its Sampler has no penalties_state.prompt_bin_mask"),
        ],
    )
    def test_a_missing_member_is_named(self, llm, path, message, monkeypatch):
        worker = worker_of(llm)
        monkeypatch.setattr(worker.model_runner, "sampler", worker.stock[0])
        *owner, name = path.split(".")
        monkeypatch.delattr(getattr(worker.stock[0], *owner) if owner else worker.stock[0], name)
        with pytest.raises(UnsupportedEngine, match=rf"{message}\. It supports vllm==0\.35"):
            install(worker)
        assert worker.model_runner.sampler is worker.stock[0]

    def test_a_changed_signature_is_named(self, llm, monkeypatch):
        worker = worker_of(llm)
        monkeypatch.setattr(worker.model_runner, "sampler", worker.stock[0])
        monkeypatch.setattr(type(worker.stock[0]), "get_logprobs_dims", lambda self, slots, more: None)
        with pytest.raises(UnsupportedEngine, match=r"get_logprobs_dims takes \['slots', 'more'\]"):
            install(worker)


@pytest.mark.parametrize(("drafter", "rule"), [("ngram", "standard"), ("model", "standard"), ("model", "block")])
def test_drafts_are_verified_as_vllm_does(model, drafter, rule):
    drawn = {
        "method": "draft_model",
        "model": model,
        "num_speculative_tokens": 2,
        "draft_sample_method": "probabilistic",
    }
    speculation = (NGRAM if drafter == "ngram" else drawn) | {"rejection_sample_method": rule}
    with running(model, **COMPARING, speculative_config=speculation) as llm:
        requests = random_requests(llm, 5, count=5) + random_requests(llm, 6, count=3, temperature=0)
        _, seen = compare(llm, requests, "processed_logprobs")
        assert {"greedy", "logprobs", "accepted", "rejected"} <= set(seen)
        assert bool(seen["with_draft_logits"]) == (drafter == "model")
        if drafter == "ngram":
            check_left_to_vllm(compare(llm, left_to_vllm(), "raw_logprobs")[0])


@pytest.mark.parametrize("speculation", [None, NGRAM], ids=["no drafts", "drafts"])
def test_sampling_masks_are_vllms(model, speculation):
    options = {"return_sampling_mask": True, "logprobs_mode": "processed_logprobs", "logits_processors": None}
    with running(model, **COMPARING | options, speculative_config=speculation) as llm:
        requests = [
            (prompt, {"top_k": 30} | settings) for prompt, settings in random_requests(llm, 6, 6, temperature=0.9)
        ]
        outputs, seen = compare(llm, [*requests, ([1], {"top_k": 2090, "max_tokens": 2})], "processed_logprobs")
    assert seen["kept sets"]
    assert [len(kept) for kept in outputs[-1].sampling_mask.token_ids] == [2090, 2090]


@pytest.mark.skipif(torch.cuda.device_count() == 1, reason="needs two GPUs, or none")
def test_tensor_parallel_ranks_draw_the_same_tokens_without_a_seed(model):
    worker = "tests.engines.vllm_comparison.RecordingWorker"
    with running(model, **SMALL, worker_cls=worker, tensor_parallel_size=2) as llm:
        outputs = generate(llm, [([1, 2], {"max_tokens": 4, "ignore_eos": True, "presence_penalty": 0.5})] * 2)
        first, second = llm.collective_rpc("last_tokens", args=(4,))
    assert first == second == [list(step) for step in zip(*(output.token_ids for output in outputs), strict=True)]
    assert outputs[0].token_ids != outputs[1].token_ids


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"watermark_config": {"key": 1}}, "watermarking or the model has put a GPUWatermarkSampler"),
        (
            {"speculative_config": NGRAM | {"rejection_sample_method": "synthetic", "synthetic_acceptance_length": 2}},
            "rejection_sample_method='synthetic' is not one of standard, block",
        ),
    ],
    ids=["watermark", "synthetic"],
)
def test_a_set_up_that_cannot_be_served_fails_at_start_up(model, options, message):
    with pytest.raises(UnsupportedEngine, match=message), running(model, **SMALL, **options):
        pass


def test_an_old_flashinfer_fails_at_start_up(model, mocker):
    mocker.patch("flashinfer.__version__", "0.6.3")
    with pytest.raises(ImportError, match=r"0\.6\.4"), running(model, **SMALL):
        pass
