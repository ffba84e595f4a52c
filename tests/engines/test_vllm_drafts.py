"""The plug-in draws the drafts of vLLM's model drafters."""

import re
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import transformers

from tests.statistics import assert_follows
from tests.support import DEFAULT_MODEL, require_engine
from trt_sampler import sample_logits
from trt_sampler.integrations.plug_in import ENGINE_DRAFTS, VLLM

require_engine(VLLM)

from vllm import envs  # noqa: E402
from vllm.model_executor.models.qwen3_dflash import DFlashQwen3ForCausalLM  # noqa: E402
from vllm.sampling_params import StructuredOutputsParams  # noqa: E402
from vllm.v1.worker.gpu.spec_decode import speculator as speculators  # noqa: E402
from vllm.v1.worker.gpu.spec_decode.dspark.speculator import DSparkSpeculator  # noqa: E402

from tests.benchmarks import pairs, speculation_engine  # noqa: E402
from tests.engines.vllm_comparison import generate  # noqa: E402
from tests.engines.vllm_engines import SMALL, drafter, running, worker_of  # noqa: E402
from trt_sampler.backends.reference import verify  # noqa: E402
from trt_sampler.integrations.vllm import drafts, scheduler  # noqa: E402

DRAFTS = 3
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
on_the_cpu = pytest.mark.skipif(DEVICE != "cpu", reason="it watches calls that a graph or the kernel would hide")


@pytest.mark.model
class TestTwoRealModels:
    TARGET, PROMPT = "EleutherAI/pythia-31m", [510, 8467, 310, 4797, 15] * 2
    PATTERN = r"The (sky|sea) is"
    MUST_REPEAT = (
        {"seed": 1, "temperature": 0.8, "top_p": 0.9, "presence_penalty": 0.5},
        {"seed": 2, "top_k": 20, "repetition_penalty": 1.2, "extra_args": {"watermark_key": 5}},
        {"seed": 3, "structured_outputs": StructuredOutputsParams(regex=PATTERN)},
        {"temperature": 0, "bad_words": ["blue"]},
    )

    def ask(self, llm, requests):
        return generate(llm, [(self.PROMPT, {"max_tokens": 12} | settings) for settings in requests])

    @pytest.fixture(scope="class")
    def plain_tokens(self):
        with running(self.TARGET, **SMALL, load_format="auto") as llm:
            return [output.token_ids for output in self.ask(llm, self.MUST_REPEAT)]

    @pytest.fixture(scope="class")
    def started(self, plain_tokens):
        """It asks for probabilistic drafts, and its cache is too small for four requests."""
        options = {"speculative_config": drafter(DEFAULT_MODEL, num_speculative_tokens=DRAFTS), "load_format": "auto"}
        with (
            mock.patch.object(speculators, "DraftLogitsCache") as dense_rows,
            mock.patch.object(scheduler.logger, "info") as info,
            running(self.TARGET, **SMALL, **options, async_scheduling=True, num_gpu_blocks_override=6) as llm,
        ):
            yield SimpleNamespace(llm=llm, dense_rows=dense_rows, info=info)

    def test_it_says_that_it_draws_the_drafts_and_allocates_no_dense_rows(self, started):
        assert started.info.call_args.args[0].endswith("It draws the drafts.")
        started.dense_rows.assert_not_called()

    def test_seeded_requests_get_the_tokens_of_plain_decoding(self, started, plain_tokens, mocker):
        steps = mocker.spy(worker_of(started.llm).model_runner.sampler.engine, "step")
        preempt = mocker.spy(started.llm.llm_engine.engine_core.engine_core.scheduler, "_preempt_request")
        assert [output.token_ids for output in self.ask(started.llm, self.MUST_REPEAT)] == plain_tokens
        assert max(out.counts.max() for out in steps.spy_return_list) == 1 + DRAFTS
        assert preempt.called

    @on_the_cpu
    def test_only_unseeded_requests_go_through_the_block_rule(self, started, mocker):
        block = mocker.spy(verify, "block_tokens")
        self.ask(started.llm, [{"seed": 1, "max_tokens": 4}])
        assert not block.called
        grammar = StructuredOutputsParams(regex=self.PATTERN)
        _, constrained = self.ask(started.llm, [{"top_p": 0.9}, {"structured_outputs": grammar, "max_tokens": 30}])
        assert re.fullmatch(self.PATTERN, constrained.text)
        assert max(call.kwargs["closing"] for call in block.call_args_list) == DRAFTS - 1


@pytest.mark.skipif(torch.cuda.device_count() == 1, reason="needs two GPUs, or none")
def test_two_ranks_draw_and_accept_the_same_drafts(toy_model):
    options = {"worker_cls": "tests.engines.vllm_comparison.RecordingWorker", "tensor_parallel_size": 2}
    settings = {"max_tokens": 8, "ignore_eos": True, "presence_penalty": 1.0, "top_k": 8}
    with running(toy_model, **SMALL, **options, speculative_config=drafter(toy_model)) as llm:
        outputs = generate(llm, [([1, 2], settings)] * 3)
        first, second = llm.collective_rpc("last_tokens", args=(8,))
    assert first == second
    assert len(first) < 8  # steps, so some drafts stood
    assert outputs[0].token_ids != outputs[1].token_ids


def save_pairs(folder, drafters_noise):
    """A few tokens lead everywhere, so that penalties and bans matter."""
    target, noise = torch.randn(2, 64, pairs.RANKS, generator=torch.Generator().manual_seed(0))
    target[:, :8] += 6
    logits = {"target": target, "drafter": target + drafters_noise * noise}
    torch.save({role: tuple(rows.log_softmax(1).topk(pairs.RANKS)) for role, rows in logits.items()}, folder / "pairs")
    return folder / "pairs"


@pytest.fixture(scope="module")
def equal_pairs(tmp_path_factory):
    return save_pairs(tmp_path_factory.mktemp("pairs"), drafters_noise=0)


def save_models(method, folder):
    """Returns the target, and the drafter's options."""
    sizes = {"vocab_size": 256, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 32}
    if method == "mtp":
        config = transformers.Qwen2Config(**sizes, architectures=["MiMoForCausalLM"], num_nextn_predict_layers=1)
        config.save_pretrained(folder)
        return folder, {}
    transformers.Qwen3Config(**sizes, architectures=["Qwen3ForCausalLM"]).save_pretrained(folder / "target")
    head = {"architectures": ["DFlashDraftModel"], "dflash_config": {"mask_token_id": 255, "target_layer_ids": [0]}}
    transformers.Qwen3Config(**sizes, **head).save_pretrained(folder / "head")
    return folder / "target", {"model": str(folder / "head")}


SETTINGS = (
    {"top_k": 6, "temperature": 0.7, "top_p": 0.9, "min_p": 0.1},
    {"top_k": 6, "frequency_penalty": 1.0, "repetition_penalty": 1.5, "seed": 1},
    {"allowed_token_ids": [1, 2, 3, 200], "logit_bias": {200: 9.0}, "min_tokens": 6, "stop_token_ids": [2]},
    {"top_k": 6, "_bad_words_token_ids": [[0], [1, 2], [3, 3]], "extra_args": {"no_repeat_ngram_size": 2}},
)


def assert_loses_no_draft(llm, requests):
    """A draft would fall if it missed a setting, an earlier token, or its own record."""
    counts = worker_of(llm).counts
    counts.clear()
    generate(llm, [([row, 1, 2], {"max_tokens": 9} | settings) for row, settings in enumerate(requests)])
    assert torch.cat(counts).unique().tolist() == [1 + DRAFTS]


@pytest.mark.parametrize("method", ["mtp", "dflash"])
def test_a_drafter_that_equals_the_target_loses_no_draft(method, equal_pairs, tmp_path, monkeypatch):
    monkeypatch.setattr(DFlashQwen3ForCausalLM, "precompute_and_store_context_kv", mock.Mock())  # compiled kernels
    target, options = save_models(method, tmp_path)
    options |= {"method": method, "num_speculative_tokens": DRAFTS, "attention_backend": "TRITON_ATTN"}
    replaying = {"worker_cls": f"{speculation_engine.__name__}.OurWorker", "dtype": "bfloat16"}
    replaying |= {"additional_config": {"pairs": str(equal_pairs)}, "skip_tokenizer_init": True}
    with running(str(target), **SMALL | replaying, speculative_config=options) as llm:
        assert_loses_no_draft(llm, SETTINGS)


@pytest.mark.skipif(DEVICE == "cpu", reason="adaptive verification needs CUDA graphs")
def test_under_adaptive_verification_tokens_follow_the_target_and_seeded_ones_are_plain(tmp_path):
    path, seeds, length = save_pairs(tmp_path, drafters_noise=1), torch.arange(32, device=DEVICE), 8
    requests = [{"seed": seed} for seed in seeds.tolist()] + [{}] * 4000
    options = {"is_small": True, "enable_adaptive_verification": True}
    with speculation_engine.running("ours", DRAFTS, DEVICE, path, [64], 16, **options) as llm:
        outputs = generate(llm, [([0], {"max_tokens": length, "ignore_eos": True} | each) for each in requests])
        assert torch.cat(worker_of(llm).counts).max() > 1
    tokens = torch.tensor([output.token_ids for output in outputs], device=DEVICE)
    for place, row in enumerate(pairs.Replay(path, "target", 2048, DEVICE).rows[:length]):
        plain = sample_logits(row.expand(len(seeds), -1), seed=seeds, offset=torch.full_like(seeds, 1 + place))
        assert tokens[: len(seeds), place].tolist() == plain.tokens.tolist()
        assert_follows(tokens[:, place].bincount(minlength=len(row)).cpu(), row.double().softmax(0).cpu())


class TestEagle:
    @pytest.fixture(scope="class")
    def eagle(self, equal_pairs):
        """The benchmark's engine, as a dry run has it."""
        with speculation_engine.running("ours", DRAFTS, DEVICE, equal_pairs, [4], 16, is_small=True) as llm:
            yield llm

    @pytest.fixture
    def runner(self, eagle, monkeypatch):
        """What `take_over` replaces is put back after the test."""
        runner = worker_of(eagle).model_runner
        for name in ("sample_draft", "prepare_propose", "draft_logits"):
            monkeypatch.setattr(runner.speculator, name, getattr(runner.speculator, name))
        return runner

    def take_over(self, runner):
        return drafts.take_over(runner, runner.sampler.engine, runner.sampler.bound)

    def test_no_draft_is_lost_and_no_setting_outlives_its_request(self, eagle):
        assert_loses_no_draft(eagle, SETTINGS)
        assert_loses_no_draft(eagle, [{"top_k": 6}] * 3 + [{"temperature": 0}])

    def test_the_benchmark_counts_the_tokens_of_a_step(self, eagle):
        found = speculation_engine.measure(eagle, {"top_k": 6}, batch=2, tokens=5, rounds=2)
        assert (found["tokens_a_step"], found["error"]) == (1 + DRAFTS, 0)

    @on_the_cpu
    def test_adaptive_verification_still_sees_the_drafters_logits(self, eagle, runner, monkeypatch):
        monkeypatch.setattr(runner.speculator, "acceptance_estimator", estimator := mock.Mock())
        generate(eagle, [([1], {"max_tokens": 4})])
        assert estimator.step.called
        assert [call.args[0].shape for call in estimator.predict.call_args_list[:DRAFTS]] == [(1, 2048)] * DRAFTS

    @on_the_cpu
    def test_a_drafter_may_have_fewer_logits_than_the_target(self, eagle, runner, monkeypatch, mocker):
        self.take_over(runner)
        narrow = torch.eye(50, device=runner.device)[[7]]
        monkeypatch.setattr(runner.speculator, "compute_draft_logits", lambda *args: narrow)
        draws = mocker.spy(runner.sampler.engine, "draft")
        generate(eagle, [([1], {"max_tokens": 2, "temperature": 0})])
        assert torch.cat(draws.spy_return_list).unique().tolist() == [7]

    @on_the_cpu
    @pytest.mark.parametrize("is_invariant", [False, True])
    def test_batch_invariance_makes_every_request_repeat(self, eagle, runner, is_invariant, monkeypatch, mocker):
        with mock.patch.object(envs, "VLLM_BATCH_INVARIANT", is_invariant):
            self.take_over(runner)
        monkeypatch.setattr(runner.speculator, "compute_draft_logits", lambda *args: torch.zeros(1, 2048))
        block = mocker.spy(verify, "block_tokens")
        generate(eagle, [([1], {"max_tokens": 2})])
        assert block.called != is_invariant

    def test_dense_rows_that_a_users_worker_has_loaded_are_given_back(self, runner, monkeypatch):
        runner.speculator.draft_logits = SimpleNamespace(values=torch.zeros(25))
        monkeypatch.setattr(runner, "model_memory_usage", 1000)
        self.take_over(runner)
        assert (runner.speculator.draft_logits, runner.model_memory_usage) == (None, 900)

    @pytest.mark.parametrize(
        ("owner", "name", "value", "cause"),
        [
            ("speculative_config", "draft_temperature_scale", 0.0, "draft_temperature_scale"),
            ("speculative_config", "use_local_argmax_reduction", True, "use_local_argmax_reduction"),
            ("parallel_config", "enable_batch_sharded_sampling", True, "enable_batch_sharded_sampling"),
            ("parallel_config", "prefill_context_parallel_size", 2, "prefill context parallelism"),
            ("speculator", "__class__", DSparkSpeculator, "DSparkSpeculator"),
            ("the class", "sample_draft", lambda self, hidden_states: None, "sample_draft has changed"),
            ("the environment", ENGINE_DRAFTS, "1", ENGINE_DRAFTS),
        ],
    )
    def test_vllm_keeps_its_drafts_and_the_line_says_why(self, runner, owner, name, value, cause, monkeypatch):
        if owner == "the environment":
            monkeypatch.setenv(name, value)
        else:
            patched = type(runner.speculator) if owner == "the class" else getattr(runner, owner)
            monkeypatch.setattr(patched, name, value, raising=False)
        monkeypatch.setattr(runner.speculator, "use_draft_logits", True)
        before = runner.speculator.sample_draft
        drafts.forgo_dense_rows(runner)
        assert re.fullmatch(rf"vLLM draws the drafts, since .*{cause}.*\.", self.take_over(runner))
        assert (runner.speculator.sample_draft, runner.speculator.use_draft_logits) == (before, True)
