"""The KV cache against uncached forward passes, on tiny random models of several families."""

import random

import pytest
import torch

from trt_sampler.executor import CachedModel

transformers = pytest.importorskip("transformers")

VOCAB = 40
SIZES = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "vocab_size": VOCAB}
GROUPED = {"intermediate_size": 32, "num_key_value_heads": 2}
FAMILIES = {
    "llama": GROUPED,
    "gpt2": {},
    "bloom": {},  # ALiBi
    "mistral": {**GROUPED, "sliding_window": 4},
    "gemma2": {**GROUPED, "sliding_window": 4, "head_dim": 8, "final_logit_softcapping": 0.5},
}


def tiny(family, device="cpu", **options):
    torch.manual_seed(0)
    special = {"bos_token_id": 0, "eos_token_id": 0}
    config = transformers.AutoConfig.for_model(family, **SIZES, **special, initializer_range=0.2, **options)
    return transformers.AutoModelForCausalLM.from_config(config).to(device).eval()


@torch.inference_mode()
def uncached(model, sequence, count):
    return model(torch.tensor([sequence], device=model.device), use_cache=False).logits[0, -count:]


@pytest.mark.parametrize("family", FAMILIES)
def test_any_mix_of_joining_forking_and_rolling_back_gives_the_uncached_logits(family, device):
    model, rng = tiny(family, device, **FAMILIES[family]), random.Random(0)
    cached, sequences = CachedModel(model), [[1, 2, 3]]
    for _ in range(14):
        if rng.random() < 0.3:
            sequences = [[*sequence, rng.randrange(VOCAB)] for sequence in sequences]
            counts = [1] * len(sequences)
        else:
            parents = rng.choices([*sequences, *sequences, []], k=rng.randint(1, 4))
            kept = [parent[: len(parent) - rng.choice([0, 0, 1, 2])] for parent in parents]
            sequences = [prefix + rng.choices(range(VOCAB), k=rng.randint(1, 5)) for prefix in kept]
            counts = [rng.randint(1, min(3, len(sequence))) for sequence in sequences]
        expected = torch.cat([uncached(model, *pair) for pair in zip(sequences, counts, strict=True)])
        torch.testing.assert_close(cached(sequences, counts), expected, rtol=0, atol=1e-3)


@pytest.mark.parametrize(
    ("second", "shape"),
    [
        pytest.param([[1, 2, 3, 4, 5], [6, 7, 8]], (2, 1), id="decode"),
        pytest.param([[1, 2, 9]], (1, 1), id="rollback"),
        pytest.param([[6, 7, 1], [6, 7, 2], [1, 2, 3, 4, 3]], (3, 1), id="beams"),
        pytest.param([[9, 9, 9]] * 4, (1, 3), id="samples of a new prompt"),
    ],
)
def test_only_new_tokens_are_computed(second, shape):
    model, shapes = tiny("gpt2"), []
    cached = CachedModel(model)
    cached([[1, 2, 3, 4], [6, 7]])
    model.get_input_embeddings().register_forward_pre_hook(lambda _, ids: shapes.append(ids[0].shape))
    assert len(cached(second)) == len(second)
    assert shapes == [shape]


def test_a_rows_nan_does_not_reach_the_row_that_replaces_it():
    model = tiny("llama", **GROUPED)
    model.get_input_embeddings().weight.data[7] = torch.nan
    cached = CachedModel(model)
    assert cached([[7, 1, 2], [3, 4, 5]]).isnan().any(1).tolist() == [True, False]
    torch.testing.assert_close(cached([[9], [3, 4, 5, 6]])[:1], uncached(model, [9], 1))


def test_a_recurrent_model_is_refused():
    with pytest.raises(ValueError, match="MambaForCausalLM is not a decoder whose only state is a KV cache"):
        CachedModel(tiny("mamba"))
