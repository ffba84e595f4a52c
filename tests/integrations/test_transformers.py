from collections import ChainMap
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from tests.support import MODEL, add, decode, default_dtype, make_sampler
from trt_sampler import Request, SamplingParams

hf = pytest.importorskip("transformers")

from tests.integrations.generating import (  # noqa: E402
    END,
    PAD,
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
from trt_sampler.integrations.transformers import generate, pool  # noqa: E402


@pytest.fixture
def model(device):
    return small_model(device)


@pytest.fixture
def translator(device):
    return small_translator(device)


class Favour(hf.LogitsProcessor):
    """Depends on the row, on the prefix, and on coming after the repetition penalty."""

    def __call__(self, input_ids, scores):
        rows = torch.arange(len(scores), device=scores.device)
        return scores.index_put((rows, (input_ids[:, -2] + rows // 3) % VOCAB), scores.new_tensor(3.0), True)


class StopAtMultiple(hf.StoppingCriteria):
    def __call__(self, input_ids, scores, **kwargs):
        return input_ids[:, -1] % 5 == 0


class OwnEndToken(hf.EosTokenCriteria):
    pass


KERNEL_SETTINGS = [
    {},
    {"eos_token_id": [END, 11, 25, 500]},
    {"eos_token_id": list(range(8, 30)), "min_new_tokens": 4},
    {"eos_token_id": list(range(8, 30)), "min_length": 8},
    {"max_new_tokens": None, "max_length": 9},
    {"repetition_penalty": 1.8, "suppress_tokens": [PAD, 500]},
    {"no_repeat_ngram_size": 2, "suppress_tokens": [PAD]},
    {"bad_words_ids": [[END], *[[token, token] for token in range(2, VOCAB)]]},
    {"sequence_bias": [[[6], 4.0], [[8], -1.0]]},
    {"use_cache": False},
    {"suppress_tokens": torch.arange(-1, 20)},
    {"min_new_tokens": -1, "no_repeat_ngram_size": -1, "encoder_no_repeat_ngram_size": -1},
    {"penalty_alpha": 0.6, "top_k": None},
    {"remove_invalid_values": 1, "renormalize_logits": 1},
]
TORCH_SETTINGS = [
    {"logits_processor": [Favour()], "repetition_penalty": 1.8},
    {"logits_processor": [hf.RepetitionPenaltyLogitsProcessor(3.0)], "repetition_penalty": 1.1},
    {"sequence_bias": [[[12, 6], 9.0]]},
    {"forced_eos_token_id": END, "begin_suppress_tokens": list(range(20))},
    {"prefix_allowed_tokens_fn": lambda prompt, ids: [10 + prompt, 20 + len(ids) % 3, 30, 31]},
    {"renormalize_logits": True, "suppress_tokens": list(range(20))},
    {"stopping_criteria": [hf.EosTokenCriteria(list(range(20, 30)))], "min_new_tokens": 4},
    {"stopping_criteria": [hf.EosTokenCriteria(END)], "eos_token_id": list(range(20, 30)), "min_length": 9},
    {"stopping_criteria": [hf.EosTokenCriteria(list(range(20)))], "bad_words_ids": [[token] for token in range(20)]},
]


def names(value):
    return "-".join(value) if isinstance(value, dict) else None


@pytest.mark.parametrize("search", [{}, {"num_beams": 3, "num_return_sequences": 2}], ids=["greedy", "beams"])
@pytest.mark.parametrize("settings", KERNEL_SETTINGS + TORCH_SETTINGS, ids=names)
def test_the_tokens_are_transformers_own(model, settings, search):
    assert run(model, **settings, **search).tolist() == run(model, ours=False, **settings, **search).tolist()


def test_the_kernel_does_the_work_of_the_built_processors(model, mocker):
    spy, settings = mocker.spy(hf.LogitsProcessorList, "__call__"), ChainMap(*KERNEL_SETTINGS)
    run(model, do_sample=True, top_p=0.9, temperature=0.7, min_p=0.01, **settings)
    assert spy.call_count == 0


@pytest.mark.parametrize(
    ("length_penalty", "early_stopping"),
    [(0.0, False), (2.0, False), (2.0, True), (0.0, "never"), (10, "never"), (10, 1), (10, np.True_)],
    ids=repr,
)
def test_beams_end_where_transformers_ends_them(model, length_penalty, early_stopping):
    settings = {"num_beams": 4, "num_return_sequences": 4, "eos_token_id": [END, 11, 25, 30]}
    settings.update(length_penalty=length_penalty, early_stopping=early_stopping)
    assert run(model, **settings).tolist() == run(model, ours=False, **settings).tolist()


@pytest.mark.parametrize(
    "settings",
    [
        {"stopping_criteria": [StopAtMultiple()]},
        {"stopping_criteria": [StopAtMultiple()], "eos_token_id": None},
        {"stopping_criteria": [hf.MaxLengthCriteria(20), hf.EosTokenCriteria([11, 25])]},
        {"stopping_criteria": [OwnEndToken(list(range(20, 30)))], "eos_token_id": None},
        {"max_time": 1e-9},
        {"cache_implementation": "static", "disable_compile": True},
        {"guidance_scale": 2.0},
    ],
    ids=names,
)
def test_a_streamer_sees_what_transformers_would_send(model, settings):
    ours, theirs = Recorder(), Recorder()
    result = run(model, streamer=ours, **settings)
    assert result.tolist() == run(model, ours=False, streamer=theirs, **settings).tolist()
    assert ours.calls == theirs.calls


@pytest.mark.parametrize("search", [{}, {"num_beams": 3, "num_return_sequences": 2}], ids=["greedy", "beams"])
@pytest.mark.parametrize("kind", ["model", "translator"])
def test_the_returned_dict_is_transformers_own(request, device, kind, search):
    model = request.getfixturevalue(kind)
    settings = {f"output_{name}": True for name in ("scores", "logits", "attentions", "hidden_states")}
    settings.update(search, return_dict_in_generate=True, repetition_penalty=1.3, min_new_tokens=4, max_new_tokens=4)
    settings["suppress_tokens"] = [PAD]
    ours, theirs = run(model, **settings), run(model, ours=False, **settings)
    assert (type(ours), ours.keys()) == (type(theirs), theirs.keys())
    *tensors, cache = theirs.keys()
    torch.testing.assert_close(
        [ours[name] for name in tensors], [theirs[name] for name in tensors], atol=1e-4, rtol=1e-4
    )
    assert ours[cache].get_seq_length() == theirs[cache].get_seq_length()


def test_a_drawn_token_has_a_finite_score_even_among_ties(model):
    flat = [lambda input_ids, scores: torch.zeros_like(scores)]
    settings = {"do_sample": True, "top_p": 0.25, "temperature": 0.5, "eos_token_id": None, "seed": 0}
    output = run(model, logits_processor=flat, output_scores=True, return_dict_in_generate=True, **settings)
    assert output.sequences[:, 5:].max() < 10
    assert model.compute_transition_scores(output.sequences, output.scores).isfinite().all()


def test_embeddings_can_stand_for_the_prompt(model):
    embeddings = model.get_input_embeddings()(torch.tensor(PROMPTS[:1], device=model.device))
    settings = {"inputs_embeds": embeddings, "max_new_tokens": 8}
    assert model.generate(**settings, custom_generate=generate).tolist() == model.generate(**settings).tolist()


@pytest.mark.parametrize("given", ["input_ids", "inputs_embeds"])
def test_padding_on_the_right_is_moved_to_the_left(model, given):
    def continued(prompts):
        ids = torch.tensor(prompts, device=model.device)
        inputs = {given: ids if given == "input_ids" else model.get_input_embeddings()(ids)}
        return model.generate(**inputs, attention_mask=ids != PAD, max_new_tokens=6, custom_generate=generate).tolist()

    assert continued([sorted(prompt, key=PAD.__eq__) for prompt in PROMPTS]) == continued(PROMPTS)


def test_a_returned_cache_continues_the_text(model):
    first = run(model, PROMPTS[:1], max_new_tokens=4, eos_token_id=None, return_dict_in_generate=True)
    name = list(first.keys())[-1]
    rest = model.generate(
        first.sequences, max_new_tokens=4, eos_token_id=None, custom_generate=generate, **{name: first[name]}
    )
    assert rest.tolist() == run(model, PROMPTS[:1], ours=False, max_new_tokens=8, eos_token_id=None).tolist()


def test_a_seed_gives_each_padded_prompt_the_samplers_tokens(model, device):
    model.generation_config.update(do_sample=True, temperature=1.5, top_k=12, top_p=0.9, repetition_penalty=1.2)
    rows = run(model, seed=5, num_return_sequences=2)[:, 5:].tolist()

    sampler = make_sampler(VOCAB, device)
    params = {"temperature": 1.5, "top_k": 12, "top_p": 0.9, "repetition_penalty": 1.2, "end_id": END}
    requests = [
        add(sampler, [t for t in prompt if t != PAD], seed=5, n=2, max_tokens=12, **params) for prompt in PROMPTS
    ]

    @torch.no_grad()
    def forward(prefixes):
        return torch.cat([model(torch.tensor([prefix], device=device)).logits[:, -1] for prefix in prefixes])

    expected = [output.token_ids for request in decode(sampler, requests, forward) for output in request.outputs]
    assert rows == [tokens + [PAD] * (len(rows[0]) - len(tokens)) for tokens in expected]


def test_torchs_seed_repeats_a_run_and_equal_prompts_differ(model):
    def sample():
        return run(model, PROMPTS[:1] * 2, do_sample=True, temperature=3.0, eos_token_id=None).tolist()

    hf.set_seed(3)
    first, second = sample(), sample()
    hf.set_seed(3)
    assert sample() == first != second
    assert first[0] != first[1]


def test_top_k_none_is_off(device):
    model = small_model(device, vocab_size=200)
    settings = {"do_sample": True, "temperature": 100.0, "num_return_sequences": 40, "max_new_tokens": 1}
    output = run(model, PROMPTS[:1], top_k=None, seed=0, output_logits=True, return_dict_in_generate=True, **settings)
    ranks = (output.logits[0] > output.logits[0].gather(1, output.sequences[:, -1:])).sum(1)
    assert (ranks >= 50).sum() > 20  # 30 are expected


def test_a_configs_seed_serves_unless_the_call_has_one(model):
    expected = [run(model, do_sample=True, seed=seed).tolist() for seed in (5, 6)]
    model.generation_config.seed = 5
    assert [run(model, do_sample=True).tolist(), run(model, do_sample=True, seed=6).tolist()] == expected


@pytest.mark.parametrize("search", [{}, {"num_beams": 3}], ids=["greedy", "beams"])
@pytest.mark.parametrize("settings", [{}, {"output_scores": True}, {"renormalize_logits": True}], ids=names)
def test_a_configs_presence_and_frequency_penalties_hold(model, settings, search):
    def penalize(input_ids, scores):
        counts = torch.nn.functional.one_hot(input_ids[:, 5:], VOCAB).sum(1)
        return scores - 0.5 * counts - 1.5 * counts.sign()

    settings = {**settings, **search, "eos_token_id": None, "return_dict_in_generate": True}
    config = hf.GenerationConfig(presence_penalty=1.5, frequency_penalty=0.5)
    ours = run(model, generation_config=config, **settings)
    theirs = run(model, ours=False, logits_processor=[penalize], **settings)
    assert ours.sequences.tolist() == theirs.sequences.tolist() != run(model, **settings).sequences.tolist()
    torch.testing.assert_close(ours.scores, theirs.scores, atol=1e-4, rtol=1e-4)


def test_the_presence_penalty_is_not_rounded_to_torchs_default_dtype(model):
    settings = {"presence_penalty": 0.7, "max_new_tokens": 3, "output_scores": True, "return_dict_in_generate": True}
    expected = run(model, **settings).scores
    with default_dtype(torch.bfloat16):
        found = run(model, **settings).scores
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    "settings",
    [
        {"sequence_bias": [[[token], token % 7 / 2] for token in range(1, 5001)]},
        {"suppress_tokens": list(range(100, 70_000))},
    ],
    ids=names,
)
def test_a_list_may_be_longer_than_the_kernels_limit(device, settings):
    model, settings = small_model(device, vocab_size=70_000), {**settings, "max_new_tokens": 3}
    assert run(model, **settings).tolist() == run(model, ours=False, **settings).tolist()


def test_a_prompt_with_too_few_hypotheses_is_padded(model):
    settings = {"num_beams": 3, "num_return_sequences": 2, "output_scores": True, "return_dict_in_generate": True}
    output = run(model, PROMPTS[:1], prefix_allowed_tokens_fn=lambda _, ids: [9 if len(ids) == 5 else END], **settings)
    assert output.sequences[:, 5:].tolist() == [[9, END], [PAD, PAD]]
    assert output.sequences_scores.isfinite().tolist() == [True, False]


def test_without_a_pad_token_no_row_is_filled_with_token_0(model):
    def spoil_row_0(input_ids, scores):
        return scores.index_fill(0, input_ids.new_tensor([0]), torch.nan) if input_ids.shape[1] > 6 else scores

    def stop_row_0(input_ids, scores, **kwargs):
        return torch.arange(len(input_ids), device=input_ids.device) == 0

    settings = {"eos_token_id": None, "pad_token_id": None}
    with pytest.raises(RuntimeError, match="row 0 of the batch failed"):
        run(model, logits_processor=[spoil_row_0], stopping_criteria=[stop_row_0], **settings)
    with pytest.raises(RuntimeError, match="too few hypotheses"):
        run(model, num_beams=2, num_return_sequences=2, allowed_token_ids=[9], **settings)


def test_a_time_limit_returns_the_best_running_beams(model):
    assert run(model, num_beams=2, max_time=1e-9).tolist() == run(model, max_new_tokens=1).tolist()


@pytest.mark.parametrize(
    ("settings", "name"),
    [
        ({"do_sample": True, "top_h": 0.5}, "top_h=0.5"),
        ({"do_sample": True, "num_beams": 2}, "do_sample=True with num_beams"),
        ({"penalty_alpha": 0.6}, "penalty_alpha"),
        ({"watermarking_config": hf.WatermarkingConfig()}, "watermarking_config"),
        ({"num_beams": 2, "stopping_criteria": [StopAtMultiple()]}, "StopAtMultiple"),
        ({"num_beams": 2, "streamer": Recorder()}, "streamer"),
        ({"synced_gpus": True}, "synced_gpus"),
        ({"seed": "one"}, "seed"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_not_supported_is_named_before_the_model_runs(model, mocker, settings, name):
    assert_refused_before_the_model_runs(model, mocker, name, settings)


@pytest.mark.parametrize("beams", [1, 2])
def test_a_bad_row_is_named_and_the_sampler_serves_the_next_call(model, mocker, beams):
    expected = run(model, num_beams=beams).tolist()
    build = mocker.spy(pool, "SamplerWithoutWarmUp")
    with pytest.raises(RuntimeError, match="0 of the batch failed: nothing is left"):
        run(model, num_beams=beams, suppress_tokens=list(range(VOCAB)))
    assert run(model, num_beams=beams).tolist() == expected
    assert build.call_count == 0


def test_a_sampler_is_rebuilt_only_to_grow(device, mocker):
    model = small_model(device, vocab_size=VOCAB + 1)  # no other test leaves a sampler of this size
    build = mocker.spy(pool, "SamplerWithoutWarmUp")
    for copies in (1, 2, 3, 1, 5):
        run(model, PROMPTS * copies, max_new_tokens=copies)
    assert [call.args[0].max_num_sequences for call in build.call_args_list] == [8, 16]


def test_a_sampler_grows_no_further_than_its_limits(mocker):
    request = Request([0], SamplingParams(logit_bias=dict.fromkeys(range(3000), 1.0), max_tokens=1))
    with pool.admitted([request], 3000, torch.device("cpu")) as sampler:
        assert sampler.args.max_logit_bias == 4095
    build = mocker.spy(pool, "SamplerWithoutWarmUp")
    request = Request([0], SamplingParams(logit_bias=dict.fromkeys(range(4096), 1.0), max_tokens=1))
    with pytest.raises(ValueError, match="max_logit_bias=4095"), pool.admitted([request], 3000, torch.device("cpu")):
        pass
    assert build.call_count == 0


@pytest.mark.parametrize("beams", [1, 3])
def test_a_recurrent_model_gives_transformers_tokens(beams):
    torch.manual_seed(0)
    config = hf.MambaConfig(vocab_size=VOCAB, hidden_size=16, num_hidden_layers=1, initializer_range=0.5, **TOKENS)
    model = hf.AutoModelForCausalLM.from_config(config).eval()
    padded_on_right = [sorted(prompt, key=PAD.__eq__) for prompt in PROMPTS]
    assert run(model, padded_on_right, num_beams=beams).tolist() == run(model, ours=False, num_beams=beams).tolist()


def test_threads_can_generate_at_once(model):
    def sample(seed):
        return run(model, do_sample=True, seed=seed).tolist()

    expected = list(map(sample, range(4)))
    with ThreadPoolExecutor(2) as threads:
        assert list(threads.map(sample, range(4))) == expected


@pytest.mark.parametrize("in_config", [False, True])
def test_stop_strings_end_rows_where_transformers_ends_them(model, in_config):
    tokenizer, unstopped = small_tokenizer(), run(model)
    settings = {"stop_strings": [tokenizer.decode(unstopped[0, 7:9])]}
    if in_config:
        model.generation_config.stop_strings = settings.pop("stop_strings")
    ours, theirs = (run(model, ours=ours, tokenizer=tokenizer, **settings).tolist() for ours in (True, False))
    assert ours == theirs != unstopped.tolist()
    assert run(model, stop_strings=None).equal(unstopped)


def test_stop_strings_without_a_tokenizer_are_not_dropped_silently(model):
    with pytest.raises(ValueError, match="stop strings"):
        run(model, stop_strings=["."])


@pytest.mark.parametrize("name", ["_prefill", "_update_model_kwargs_for_generation", "_valid_auto_compile_criteria"])
def test_a_missing_private_method_is_named(model, monkeypatch, name):
    monkeypatch.delattr(hf.GenerationMixin, name)
    with pytest.raises(RuntimeError, match=f"{name}, which transformers {hf.__version__} lacks.* tested with"):
        run(model)


def test_a_direct_call_is_refused():
    with pytest.raises(RuntimeError, match="custom_generate=generate"):
        generate(None, torch.zeros(1, 1), [], [], None)


@pytest.mark.model
def test_a_pretrained_model_gives_transformers_text(device):
    tokenizer = hf.AutoTokenizer.from_pretrained(MODEL, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    model = hf.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).to(device)
    inputs = tokenizer(["The capital of France is", "Once"], padding=True, return_tensors="pt").to(device)
    settings = {"max_new_tokens": 16, "repetition_penalty": 1.3, "stop_strings": ["."], "tokenizer": tokenizer}
    ours = model.generate(**inputs, **settings, custom_generate=generate)
    assert ours.tolist() == model.generate(**inputs, **settings).tolist()
