"""Against the real TRL."""

import pytest
import torch

from trt_sampler import TorchSampler

trl = pytest.importorskip("trl")

import transformers as hf  # noqa: E402

from tests.integrations.generating import TOKENS, VOCAB, small_tokenizer  # noqa: E402
from tests.rl import grpo  # noqa: E402
from trt_sampler.integrations import trl as integration  # noqa: E402
from trt_sampler.integrations.transformers import generate  # noqa: E402

FILTERED = {"temperature": 0.8, "top_p": 0.8}


@pytest.fixture
def make(device, tmp_path):
    if device == "cpu" and torch.cuda.is_available():
        pytest.skip("accelerate keeps to one device in a process")

    def make(**settings):
        torch.manual_seed(0)
        sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "num_key_value_heads": 2}
        config = hf.LlamaConfig(vocab_size=VOCAB, num_hidden_layers=1, initializer_range=0.3, **sizes, **TOKENS)
        model = hf.AutoModelForCausalLM.from_config(config).to(device)
        return grpo.make_trainer(model, small_tokenizer(), ["fjdjm", "uee"], tmp_path, **settings)

    return make


@pytest.mark.parametrize("width", [6, 64], ids=["overflowed", "listed"])
def test_it_trains_on_the_samplers_tokens(make, mocker, width):
    settings = {"max_kept_ids": width, "allowed_token_ids": list(range(5, VOCAB))}
    trainer = make(max_steps=4, learning_rate=0.01, num_iterations=2, generation_kwargs=settings, **FILTERED)
    before = trainer.model.lm_head.weight.clone()
    steps, theirs = mocker.spy(TorchSampler, "step"), mocker.spy(torch, "multinomial")
    trainer.train()

    logs = [entry for entry in trainer.state.log_history if "trt_sampler/tokens" in entry]
    assert len(logs) == 2
    assert sum(entry["trt_sampler/tokens"] for entry in logs) == sum(
        c.args[2].counts.sum() for c in steps.call_args_list
    )
    assert theirs.call_count == 0
    assert [entry["trt_sampler/overflow_ratio"] > 0 for entry in logs] == [width == 6] * 2
    assert all(0 < entry["grad_norm"] < 100 for entry in logs)
    assert not trainer.model.lm_head.weight.equal(before)
    assert "generate" not in vars(trainer.model)


@pytest.mark.parametrize(
    ("settings", "width", "reads_logits"),
    [(FILTERED, 64, False), (FILTERED, 6, True), (FILTERED, 1, True), ({}, 6, False)],
    ids=["listed", "some_overflow", "most_overflow", "unfiltered"],
)
def test_the_trainers_logprobs_are_the_samplers(make, mocker, settings, width, reads_logits):
    trainer, spy = (
        make(generation_kwargs={"max_kept_ids": width}, **settings),
        mocker.spy(integration, "replay_logprobs"),
    )
    batch = grpo.generate_batch(trainer)
    assert not batch["completion_mask"].all()
    assert grpo.gaps(trainer, batch).max() < 1e-4
    assert spy.called == reads_logits


def test_without_replay_the_logprobs_are_over_the_vocabulary(make):
    trainer = make(arguments={"replay": False}, **FILTERED)
    assert grpo.gaps(trainer, grpo.generate_batch(trainer)).mean() > 0.1


def test_overflowed_sets_give_the_gradient_and_entropy_of_trls_own_head(make):
    results = []
    for width in (6, 64):
        trainer = make(generation_kwargs={"max_kept_ids": width}, entropy_coef=0.1, **FILTERED)
        logprobs, entropies = grpo.score(trainer, grpo.generate_batch(trainer))
        gradient = torch.autograd.grad((logprobs + entropies).sum(), list(trainer.model.parameters()))
        results.append((logprobs, entropies, gradient))
    torch.testing.assert_close(*results, atol=1e-3, rtol=1e-3)


def test_the_copies_of_a_prompt_differ_though_the_model_has_a_seed(make):
    trainer = make(generation_kwargs={"min_new_tokens": 8})
    trainer.model.generation_config.seed = 1
    assert len(grpo.generate_batch(trainer)["completion_ids"].unique(dim=0)) == 8


def test_custom_generate_in_generation_kwargs_never_reaches_the_sampler(make, mocker):
    """The docs warn of this."""
    trainer = make(kind=trl.GRPOTrainer, generation_kwargs={"custom_generate": generate})
    steps = mocker.spy(TorchSampler, "step")
    assert grpo.generate_batch(trainer)["completion_mask"].any()
    assert steps.call_count == 0


def test_a_turn_that_does_not_call_the_sampler_fails(make, mocker):
    mocker.patch.object(trl.GRPOTrainer, "_generate_single_turn", return_value=([[0]] * 8, None, None))
    with pytest.raises(RuntimeError, match="called trt_sampler 0 times"):
        grpo.generate_batch(make())


def test_a_missing_private_method_is_named(make, monkeypatch):
    monkeypatch.delattr(trl.GRPOTrainer, "_generate_single_turn")
    with pytest.raises(RuntimeError, match=r"_generate_single_turn, which TRL .* lacks"):
        make()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"use_vllm": True}, "with use_vllm, TRL would generate without"),
        ({"use_transformers_continuous_batching": True}, "with use_transformers_continuous_batching"),
        ({"arguments": {"rollout_func": print}}, "with rollout_func"),
        ({"generation_kwargs": {"seed": 1}}, "must not hold seed"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_config_that_would_bypass_or_upset_the_sampler_is_refused(make, settings, message):
    with pytest.raises(ValueError, match=message):
        make(**settings)


@pytest.mark.parametrize("name", ["typical_p", "xtc_probability"])
def test_a_filter_that_drops_the_best_tokens_replays_only_sets_that_are_listed(make, name):
    settings = {"generation_kwargs": {name: 0.6, "max_kept_ids": 8}}
    with pytest.raises(ValueError, match=f"{name} can drop the best tokens"):
        make(**settings)
    trainer = make(top_k=8, **settings)
    assert grpo.gaps(trainer, grpo.generate_batch(trainer)).max() < 1e-4
