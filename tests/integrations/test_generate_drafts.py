"""`prompt_lookup_num_tokens` and `assistant_model` change how often the model runs, and nothing else."""

import copy

import pytest
import torch

from tests.rl.test_rollout import tensors_of

hf = pytest.importorskip("transformers")

from tests.integrations.generating import (  # noqa: E402
    PROMPTS,
    TOKENS,
    VOCAB,
    Recorder,
    assert_refused_before_the_model_runs,
    run,
    small_model,
    small_tokenizer,
    small_translator,
)

LONG = {"max_new_tokens": 30, "eos_token_id": None}
SAMPLED = {"do_sample": True, "temperature": 0.5, "top_p": 0.9, "seed": 3}


def windowed_model(device):
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "num_key_value_heads": 2}
    config = hf.MistralConfig(
        vocab_size=VOCAB, num_hidden_layers=2, sliding_window=4, initializer_range=0.3, **sizes, **TOKENS
    )
    return hf.AutoModelForCausalLM.from_config(config).to(device).eval()


def assistant_of(model, noise=0.06):
    """Right most of the time."""
    assistant, generator = copy.deepcopy(model), torch.Generator().manual_seed(0)
    for weights in assistant.parameters():
        weights.data += noise * torch.randn(weights.shape, generator=generator).to(weights)
    assistant.generation_config.update(num_assistant_tokens=4, assistant_confidence_threshold=0)
    return assistant


@pytest.fixture
def model(device):
    return small_model(device)


@pytest.fixture(params=["lookup", "assistant"])
def drafting(request):
    return lambda model: (
        {"prompt_lookup_num_tokens": 4} if request.param == "lookup" else {"assistant_model": assistant_of(model)}
    )


def counting_passes(model, *arguments, **settings):
    """The result, and how many tokens each pass after the prompt's was given."""
    sizes = []
    with model.get_output_embeddings().register_forward_pre_hook(lambda _, inputs: sizes.append(inputs[0].shape[1])):
        return run(model, *arguments, **settings), sizes[1:]


@pytest.mark.parametrize("prompt", PROMPTS[:2], ids=["whole", "padded"])
@pytest.mark.parametrize("make", [small_model, windowed_model])
def test_greedy_drafts_give_transformers_tokens_in_fewer_passes(device, drafting, make, prompt):
    model = make(device)
    settings = {
        **LONG,
        "suppress_tokens": list(range(6, VOCAB)),
        "no_repeat_ngram_size": 5,
    }  # repeats, but not for long
    ours, sizes = counting_passes(model, [prompt], **drafting(model), **settings)
    assert ours.tolist() == run(model, [prompt], ours=False, **settings).tolist()
    assert len(sizes) < 29 < sum(sizes)  # some drafts were accepted, and some were rejected


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"repetition_penalty": 1.2, "no_repeat_ngram_size": 4, "logit_bias": {9: 1.0}},
        {"sequence_bias": [[[9, 9], -3.0], [[3, 5], 2.0]], "repetition_penalty": 1.2},
        {"output_scores": True, "output_logits": True},
        {"eos_token_id": [3, 4], "min_new_tokens": 14},
        {"stopping_criteria": [lambda ids, scores, **_: torch.tensor([ids.shape[1] == 22], device=ids.device)]},
    ],
    ids="-".join,
)
def test_a_seed_gives_the_tokens_and_scores_that_it_gives_without_drafts(model, drafting, settings):
    scores = {"logprobs": 1, "return_entropy": True, "max_kept_ids": 4, "return_dict_in_generate": True}
    settings = {**LONG, **SAMPLED, **scores, "suppress_tokens": list(range(10, VOCAB)), **settings}
    streamers = Recorder(), Recorder()
    drafted, sizes = counting_passes(model, PROMPTS[:1], streamer=streamers[0], **drafting(model), **settings)
    plain = run(model, PROMPTS[:1], streamer=streamers[1], **settings)

    assert len(sizes) < plain.rollout.completion_mask.sum() - 1
    assert streamers[0].calls == streamers[1].calls
    *tensors, cache, _ = plain.keys()
    results = ([tensors_of(each.rollout), *(each[name] for name in tensors)] for each in (drafted, plain))
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)
    assert drafted[cache].get_seq_length() == plain[cache].get_seq_length()


def test_a_stop_string_ends_the_text_among_accepted_drafts(model):
    tokenizer, whole = small_tokenizer(), run(model, PROMPTS[:1], **LONG, **SAMPLED)
    settings = {"stop_strings": tokenizer.decode(whole[0, 5:8]), "tokenizer": tokenizer, **LONG, **SAMPLED}
    ours, sizes = counting_passes(model, PROMPTS[:1], assistant_model=assistant_of(model, noise=0), **settings)
    assert (ours.tolist(), sizes) == (whole[:, :8].tolist(), [5])


@pytest.mark.parametrize(("threshold", "expected"), [(0, [5, 5, 1]), (1, [2] * 5 + [1])])
def test_an_assistant_on_shared_noise_is_always_accepted_and_stops_when_unsure(model, threshold, expected):
    assistant = assistant_of(model, noise=0)
    assistant.generation_config.assistant_confidence_threshold = threshold
    settings = {**SAMPLED, "temperature": 2.0, "repetition_penalty": 1.5, "eos_token_id": None}
    assert counting_passes(model, PROMPTS[:1], assistant_model=assistant, **settings)[1] == expected


def test_an_assistant_stops_at_its_last_position(model):
    config = hf.GPT2Config(vocab_size=VOCAB, n_positions=9, n_embd=8, n_layer=1, n_head=1, **TOKENS)
    assistant = hf.AutoModelForCausalLM.from_config(config).to(model.device).eval()
    assert run(model, PROMPTS[:1], assistant_model=assistant, **LONG).equal(run(model, PROMPTS[:1], **LONG))


def test_prompt_lookup_serves_an_encoder_decoder(device):
    model = small_translator(device)
    ours, sizes = counting_passes(model, PROMPTS[:1], prompt_lookup_num_tokens=3, **LONG)
    assert ours.tolist() == run(model, PROMPTS[:1], ours=False, **LONG).tolist()
    assert len(sizes) < 29


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (lambda: {"prompts": PROMPTS}, "a batch of 3"),
        (lambda: {"prompt_lookup_num_tokens": 0}, "prompt_lookup_num_tokens must be"),
        (lambda: {"use_cache": False}, "use_cache=True"),
        (lambda: {"cache_implementation": "static", "disable_compile": True}, "a cache of StaticLayer"),
        (lambda: {"guidance_scale": 2.0}, "guidance_scale"),
        (lambda: {"output_hidden_states": True, "return_dict_in_generate": True}, "output_hidden_states"),
        (lambda: {"assistant_tokenizer": small_tokenizer()}, "assistant_tokenizer"),
        (lambda: {"num_beams": 2, "assistant_model": small_model("cpu")}, "assistant_model with num_beams"),
        (lambda: {"prompt_lookup_num_tokens": None, "assistant_model": small_model("cpu", 41)}, "40 tokens, got 41"),
        (lambda: {"prompt_lookup_num_tokens": None, "assistant_model": torch.nn.Identity()}, "assistant_model must"),
        (lambda: {"prompt_lookup_num_tokens": None, "assistant_model": small_translator("cpu")}, "is not a decoder"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_go_with_drafts_is_named_before_the_model_runs(model, mocker, settings, message):
    arguments = {"prompts": PROMPTS[:1], "prompt_lookup_num_tokens": 3, **settings()}
    assert_refused_before_the_model_runs(model, mocker, message, arguments)
