"""Against the real TRL."""

import pytest
import torch

from trt_sampler import TorchSampler

trl = pytest.importorskip("trl")

import transformers as hf  # noqa: E402

from tests.integrations.generating import TOKENS, VOCAB, small_model, small_tokenizer  # noqa: E402
from tests.rl import grpo  # noqa: E402
from trt_sampler.integrations import trl as integration  # noqa: E402

FILTERED = {"temperature": 0.8, "top_p": 0.8}


@pytest.fixture
def make(device, tmp_path):
    if device == "cpu" and torch.cuda.is_available():
        pytest.skip("accelerate keeps to one device in a process")

    def make(model=None, **settings):
        torch.manual_seed(0)
        sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "num_key_value_heads": 2}
        config = hf.LlamaConfig(vocab_size=VOCAB, num_hidden_layers=1, initializer_range=0.3, **sizes, **TOKENS)
        model = model or hf.AutoModelForCausalLM.from_config(config).to(device)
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


BANS = {"suppress_tokens": [3, 30], "min_new_tokens": 2}


@pytest.mark.parametrize(
    ("settings", "own", "reads_logits"),
    [
        (FILTERED, {"max_kept_ids": 64}, False),
        (FILTERED, BANS, True),
        (FILTERED, {"max_kept_ids": 1}, True),
        ({}, {}, False),
        ({}, {**BANS, "forced_token_ids": [4]}, False),
        ({"top_k": 5, "repetition_penalty": 1.5}, {"logit_bias": {9: 2.0}}, True),
    ],
    ids=["listed", "some_overflow", "most_overflow", "unfiltered", "bans", "penalty"],
)
def test_the_trainers_logprobs_are_the_samplers(make, mocker, settings, own, reads_logits):
    trainer = make(generation_kwargs={"max_kept_ids": 6} | own, **settings)
    batch, spy = grpo.generate_batch(trainer), mocker.spy(integration, "replay_logprobs")
    assert grpo.gaps(trainer, batch).max() < 1e-4
    assert spy.called == reads_logits


def test_banned_tokens_that_have_nearly_all_the_mass_leave_the_logprobs_exact(make):
    trainer = make(generation_kwargs={"max_kept_ids": 6, "suppress_tokens": [3]})
    trainer.model.lm_head.bias = torch.nn.Parameter(30 * torch.eye(VOCAB, device=trainer.model.device)[3])
    assert grpo.gaps(trainer, grpo.generate_batch(trainer)).max() < 1e-4


def test_padding_does_not_shift_absolute_positions(make, device):
    trainer = make(small_model(device), **FILTERED)
    assert grpo.gaps(trainer, grpo.generate_batch(trainer)).max() < 1e-4


@pytest.mark.parametrize("in_models_config", [{}, {"presence_penalty": 2.0, "min_new_tokens": 2}], ids="-".join)
def test_each_turn_around_a_tools_result_is_replayed(make, mocker, in_models_config):
    trainer = make(generation_kwargs={"max_kept_ids": 6})
    vars(trainer.model.generation_config).update(in_models_config)
    one_turn, result = trainer._generate_single_turn, [11, 12]

    def two_turns(prompts, *args, **kwargs):
        """Joins tokens, logprobs and sets as TRL's loop over tool calls does."""
        first = one_turn(prompts, *args, **kwargs)
        second = one_turn([a + b + result for a, b in zip(prompts, first[0], strict=True)], *args, **kwargs)
        parts = zip(first, (result, [0.0, 0.0], [[token] for token in result]), second, strict=True)
        return [[a + between + b for a, b in zip(before, after, strict=True)] for before, between, after in parts]

    trainer._generate_single_turn = two_turns
    batch, spy = grpo.generate_batch(trainer), mocker.spy(integration, "replay_logprobs")
    assert grpo.gaps(trainer, batch).max() < 1e-4
    assert spy.called == bool(in_models_config)


def test_a_setting_in_the_models_config_that_cannot_be_replayed_is_named(make):
    trainer = make(generation_kwargs={"max_kept_ids": 6})
    trainer.model.generation_config.no_repeat_ngram_size = 2
    with pytest.raises(ValueError, match=r"^no_repeat_ngram_size .* replay=False"):
        grpo.generate_batch(trainer)


def test_without_replay_the_logprobs_are_over_the_vocabulary(make):
    trainer = make(arguments={"replay": False}, **FILTERED)
    assert grpo.gaps(trainer, grpo.generate_batch(trainer)).mean() > 0.1


@pytest.mark.parametrize("settings", [FILTERED, {}], ids=["logits", "fused_less_bans"])
def test_overflowed_sets_give_the_gradient_and_entropy_of_trls_own_head(make, settings):
    results = []
    for width in (6, 64):
        trainer = make(generation_kwargs={"max_kept_ids": width, **BANS}, entropy_coef=0.1, **settings)
        logprobs, entropies = grpo.score(trainer, grpo.generate_batch(trainer))
        gradient = torch.autograd.grad((logprobs + entropies).sum(), list(trainer.model.parameters()))
        results.append((logprobs, entropies, gradient))
    torch.testing.assert_close(*results, atol=1e-3, rtol=1e-3)


def test_the_copies_of_a_prompt_differ_though_the_model_has_a_seed(make):
    trainer = make(max_completion_length=21, generation_kwargs={"min_tokens": 21})
    trainer.model.generation_config.seed = 1
    assert len(grpo.generate_batch(trainer)["completion_ids"].unique(dim=0)) == 8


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
        ({"generation_kwargs": {"dry_multiplier": 1}}, "dry_multiplier did to the logits"),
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
