import json
from dataclasses import make_dataclass, replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from tests.support import decode, make_sampler
from trt_sampler import FinishReason, Request, SamplingParams
from trt_sampler.integrations.params import from_generation_config, from_llama_cpp, from_openai, from_sglang, from_vllm
from trt_sampler.integrations.params.extra_args import extra_settings

CHAT = {"model": "m", "messages": [{"role": "user", "content": "Hi"}], "stream": True}
SHARED = {
    "n": 2,
    "temperature": 0.7,
    "top_k": 40,
    "top_p": 0.9,
    "min_p": 0.1,
    "seed": 3,
    "repetition_penalty": 1.1,
    "presence_penalty": 0.2,
    "frequency_penalty": 0.3,
    "allowed_token_ids": [1, 2, 4],
    "stop_token_ids": [4],
    "ignore_eos": True,
    "min_tokens": 2,
    "max_tokens": 9,
}
CONFIG_ENTRIES = {"presence_penalty": 1.5, "frequency_penalty": 0.5, "seed": 3}
TAGS = {"thinking_start_ids": [7], "thinking_end_ids": [9], "thinking_forced_ids": [5, 9]}
LATE_FILTERS = {"typical_p": 0.5, "epsilon_cutoff": 0.01, "eta_cutoff": 0.02}
LLAMA_CPP = {"top_n_sigma": 1.5, "typical_p": 0.9, "xtc_probability": 0.5, "xtc_threshold": 0.2, "dry_multiplier": 0.8}
LOOPS = {"max_pattern_size": 3, "min_count": 2}
STRICT_TOOL = {"type": "function", "function": {"name": "f", "strict": True}}
VLLM_BEAMS = {"use_beam_search": True, "n": 4, "length_penalty": 1, "early_stopping": "never"}


pytestmark = pytest.mark.filterwarnings("error:unknown settings")


@pytest.fixture(params=["mapping", "object"])
def as_source(request):
    return dict if request.param == "mapping" else SimpleNamespace


@pytest.fixture(params=["mapping", "GenerationConfig"])
def as_config(request):
    return dict if request.param == "mapping" else pytest.importorskip("transformers").GenerationConfig


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        (CHAT, {}),
        ({"prompt": "Hi"}, {"max_tokens": 16}),
        ({**CHAT, "temperature": None, "stop": None, "max_tokens": None, "novel": None}, {}),
        ({**CHAT, "stop": [], "response_format": {"type": "text"}, "tool_choice": "auto"}, {}),
        ({**CHAT, "temperature": 0}, {"temperature": 0}),
        ({**CHAT, "max_tokens": 5, "max_completion_tokens": 7}, {"max_tokens": 7}),
        ({**CHAT, "logit_bias": {"50256": -100}}, {"logit_bias": {50256: -100}}),
        ({**CHAT, "logprobs": False}, {}),
        ({**CHAT, "logprobs": True}, {"logprobs": 0}),
        ({**CHAT, "logprobs": True, "top_logprobs": 3}, {"logprobs": 3}),
        (
            {"prompt": "", "logprobs": 1, "echo": True, "best_of": 3},
            {"logprobs": 1, "prompt_logprobs": 1, "best_of": 3, "max_tokens": 16},
        ),
        ({**CHAT, "modalities": ["text"], "chat_template_kwargs": {"a": 1}, "skip_special_tokens": False}, {}),
        ({**CHAT, "separate_reasoning": True, "no_stop_trim": False, "return_sampling_mask": False, "rid": "a"}, {}),
        ({**CHAT, "bad_words": [], "thinking_token_budget": -1, "repetition_detection": {"max_pattern_size": 0}}, {}),
        ({**CHAT, "response_format": {"type": "text", "json_schema": None}}, {}),
        ({**CHAT, "logprobs": False, "top_logprobs": 0}, {}),
        ({**CHAT, "seed": -1}, {}),
        ({**CHAT, "max_tokens": 5.0, "top_k": -1.0}, {"max_tokens": 5, "top_k": -1}),
        ({**CHAT, "use_beam_search": False, "length_penalty": 1.0}, {}),
        ({**CHAT, "use_beam_search": True, "n": 4, "temperature": 0.7}, {**VLLM_BEAMS, "temperature": None}),
        ({**CHAT, **LLAMA_CPP}, LLAMA_CPP),
        ({**CHAT, "top_n_sigma": 0, "dry_base": 0, "dry_penalty_last_n": -1, "dry_sequence_breakers": ["a"]}, {}),
        ({**CHAT, "repeat_penalty": 1.1, "repeat_last_n": 8.0}, {"repetition_penalty": 1.1, "penalty_last_n": 8}),
        ({**CHAT, "repetition_detection": {**LOOPS, "min_pattern_size": 0}}, {"repetition_detection": LOOPS}),
        ({**CHAT, "vllm_xargs": {"eta_cutoff": 0.1}, "watermark": {}}, {"eta_cutoff": 0.1}),
        ({**CHAT, "vllm_xargs": {"return_kept_ids": 1}}, {"return_kept_ids": True}),
        ({**CHAT, "cache_prompt": True, "timings_per_token": True, "routed_dp_rank": 0}, {}),
        ({**CHAT, "tools": [STRICT_TOOL], "tool_choice": "none"}, {}),
        ({"prompt_embeds": "AAAA"}, {"max_tokens": 16}),
        (SHARED, {**SHARED, "min_tokens_banned_ids": [2]}),
    ],
)
def test_openai(as_source, body, expected):
    params = from_openai(as_source(**json.loads(json.dumps(body))), end_id=2)
    assert params == SamplingParams(**{"temperature": 1, "end_id": 2, **expected})


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"n": 1}, {}),
        ({"max_tokens": None}, {"max_tokens": None}),
        ({"temperature": 0}, {"temperature": 0}),
        ({"temperature": 1e-6}, {"temperature": 0.01}),
        ({"seed": -1, "stop": [], "bad_words": [], "detokenize": False, "_all_stop_token_ids": set()}, {}),
        ({"logprobs": True, "prompt_logprobs": 0}, {"logprobs": 1, "prompt_logprobs": 0}),
        ({"n": 1, "_eos_token_id": 2}, {"end_id": 2}),
        ({"bad_words": ["no"], "_bad_words_token_ids": [[5], [6, 7]]}, {"bad_token_ids": [[5], [6, 7]]}),
        ({"beam_width": 4, "max_tokens": 8, "temperature": 0.0}, {**VLLM_BEAMS, "max_tokens": 8, "temperature": 0}),
        ({"beam_width": 4, "temperature": 0.7}, {**VLLM_BEAMS, "temperature": None}),
        ({"logprobs": False}, {"logprobs": 0}),
        ({"thinking_token_budget": -1, "extra_args": {"kv_transfer_params": {"do_remote_decode": True}}}, {}),
        ({"best_of": 3}, {"best_of": 3}),
        ({"repetition_detection": SimpleNamespace(**LOOPS, min_pattern_size=0)}, {"repetition_detection": LOOPS}),
        ({"extra_args": {"kv_transfer_params": {}, **LLAMA_CPP}}, LLAMA_CPP),
        ({"_bad_words_token_ids": [[5]], "extra_args": {"bad_token_ids": [6]}}, {"bad_token_ids": [[5], 6]}),
        (
            {"ignore_eos": True, "min_tokens": 1, "_eos_token_id": 2, "extra_args": {"min_tokens_banned_ids": 3}},
            {"ignore_eos": True, "min_tokens": 1, "end_id": 2, "min_tokens_banned_ids": [2, 3]},
        ),
        (SHARED, SHARED),
    ],
)
def test_vllm(as_source, fields, expected):
    assert from_vllm(as_source(**fields)) == SamplingParams(**{"temperature": 1, "max_tokens": 16, **expected})


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({}, {}),
        ({"temperature": 0.5, "typical_p": 0.5, "length_penalty": 2.0}, {}),
        ({"do_sample": True}, {"temperature": 1, "top_k": 50}),
        (
            {"do_sample": True, "top_k": 0, "top_p": 0.9, "min_p": 0.1, "num_return_sequences": 2},
            {"temperature": 1, "top_k": 0, "top_p": 0.9, "min_p": 0.1, "n": 2, "top_p_base": "top_k"},
        ),
        ({"do_sample": True, "top_p": 1.0, "min_p": 0.1}, {"temperature": 1, "top_k": 50, "top_p": 1, "min_p": 0.1}),
        ({"do_sample": True, **LATE_FILTERS}, {"temperature": 1, "top_k": 50, **LATE_FILTERS}),
        ({"num_beams": 4}, {"use_beam_search": True, "best_of": 4, "length_penalty": 1}),
        ({"max_length": 30, "min_length": 12}, {"max_tokens": 20, "min_tokens": 2}),
        ({"max_length": 30, "max_new_tokens": 5, "min_new_tokens": 9}, {"max_tokens": 5, "min_tokens": 5}),
        (
            {"eos_token_id": 2, "bad_words_ids": [[2], [2, 3]], "suppress_tokens": [4]},
            {"end_id": [2], "bad_token_ids": [[2, 3], 4]},
        ),
        ({"sequence_bias": [[[5], 1.5]]}, {"logit_bias": {5: 1.5}}),
        ({"eos_token_id": -1, "a_models_own_entry": 1}, {}),
        (CONFIG_ENTRIES, CONFIG_ENTRIES),
        ({"eos_token_id": torch.tensor([2, 3])}, {"end_id": [2, 3]}),
        ({"eos_token_id": torch.tensor(2)}, {"end_id": [2]}),
        ({"suppress_tokens": torch.tensor([4, 5])}, {"bad_token_ids": [4, 5]}),
        ({"suppress_tokens": [-1, 4]}, {"bad_token_ids": [4]}),
        ({"min_new_tokens": -1, "min_length": 12}, {}),
        ({"no_repeat_ngram_size": -1, "encoder_no_repeat_ngram_size": -1}, {"no_repeat_ngram_size": 0}),
        (
            {"do_sample": True, "top_p": 1.5, "typical_p": 1.5, "epsilon_cutoff": -1, "eta_cutoff": 1},
            {"temperature": 1, "top_k": 50, "top_p": 1},
        ),
        ({"penalty_alpha": 0.6, "top_k": 1}, {}),
        ({"penalty_alpha": 0.6, "do_sample": True}, {"temperature": 1, "top_k": 50}),
        ({"num_beam_groups": 2}, {}),
        (
            {"num_beams": 4, "early_stopping": 1, "penalty_alpha": 0.6, "prompt_lookup_num_tokens": 3},
            {"use_beam_search": True, "best_of": 4, "length_penalty": 1},
        ),
    ],
)
def test_generation_config(as_config, fields, expected):
    params = from_generation_config(as_config(**fields), prompt_length=10)
    assert params == SamplingParams(**{"max_tokens": 20, **expected})


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({}, {}),
        ({"max_new_tokens": None, "stop": [], "regex": "", "beam_width": 1, "n": 2}, {"max_tokens": None, "n": 2}),
        ({"top_k": 5, "top_p": 0.9, "sampling_seed": -1}, {"top_k": 5, "top_p": 0.9, "top_p_base": "row", "seed": -1}),
        ({"repetition_penalty": 1.2}, {"repetition_penalty": 1.2, "prompt_ignore_length": 2**31 - 1}),
        ({"logit_bias": {"4": 1}, "presence_penalty": 1}, {"logit_bias": {4: 1}, "presence_penalty": 1}),
        ({"stop_token_ids": {9, 4}, "min_new_tokens": 3}, {"stop_token_ids": [4, 9], "min_tokens": 3}),
        (
            {"stop_token_ids": [4], "min_new_tokens": 3, "ignore_eos": True},
            {"min_tokens_banned_ids": [2, 4], "min_tokens": 3, "ignore_eos": True},
        ),
    ],
)
def test_sglang(as_source, fields, expected):
    params = from_sglang(as_source(**fields), end_id=2)
    assert params == SamplingParams(**{"temperature": 1, "max_tokens": 128, "end_id": 2, **expected})


@pytest.mark.parametrize("convert", [from_openai, from_vllm])
def test_the_thinking_tags_count_only_with_a_budget(convert):
    assert convert({}, **TAGS) == convert({"thinking_token_budget": -1}, **TAGS) == convert({})
    assert convert({"thinking_token_budget": 0}, **TAGS) == replace(convert({}), thinking_token_budget=0, **TAGS)


@pytest.mark.parametrize(("convert", "place"), [(from_openai, "vllm_xargs"), (from_vllm, "extra_args")])
def test_a_requests_own_tags_replace_all_of_the_callers(convert, place):
    own = {"thinking_start_ids": [3], "thinking_end_ids": [4]}
    expected = replace(convert({}), thinking_token_budget=5, **own)
    assert convert({"thinking_token_budget": 5, place: own}, **TAGS) == expected
    assert convert({place: own}, **TAGS) == convert({})


@pytest.mark.parametrize("dry", [{"dry_multiplier": 0.8}, {"vllm_xargs": {"dry_multiplier": 0.8}}], ids="".join)
def test_a_bodys_breakers_come_as_ids(dry):
    body = {**dry, "dry_sequence_breakers": ["\n"]}
    assert from_openai(body, dry_breaker_ids=[5, [6, 7]]).dry_breaker_ids == (5, (6, 7))
    assert from_openai(body, ignore="dry_sequence_breakers").dry_breaker_ids is None
    with pytest.raises(ValueError, match=r"dry_sequence_breakers=.* dry_breaker_ids"):
        from_openai(body)
    body["vllm_xargs"] = {**body.get("vllm_xargs", {}), "dry_breaker_ids": [9]}
    assert from_openai(body).dry_breaker_ids == (9,)


def test_extra_settings_take_the_forms_that_http_allows():
    given = {"temperature_last": 1, "dry_breaker_ids": "[5, [6, 7]]", "watermark_key": str(2**64 - 1)}
    expected = {"temperature_last": True, "dry_breaker_ids": (5, (6, 7)), "watermark_key": 2**64 - 1}
    assert extra_settings({**given, "top_p_base": "row"}) == {**expected, "top_p_base": "row"}
    assert extra_settings({"top_k": 5, "another_plug_ins": object(), "typical_p": None}) == extra_settings(None) == {}


@pytest.mark.parametrize(
    ("name", "value"),
    [("temperature_last", 2), ("typical_p", "high"), ("typical_p", "NaN"), ("dry_breaker_ids", "[" * 10**4)],
    ids=["switch", "word", "nan", "nested"],
)
def test_a_wrong_extra_setting_is_named(name, value):
    with pytest.raises(ValueError, match=f"^{name} must be"):
        extra_settings({name: value})


KEY, LONG = 123456789, "x" * 10_000


@pytest.mark.parametrize(
    ("convert", "source", "name"),
    [
        (from_sglang, {"watermark": {"key": KEY}}, "watermark"),
        (from_openai, {"watermark": KEY}, "watermark"),
        (from_openai, json.dumps({"watermark_key": KEY}), "settings"),
        (from_openai, {"vllm_xargs": json.dumps({"watermark_key": KEY})}, "vllm_xargs"),
        (from_openai, {"temperature": 0, "vllm_xargs": {"watermark_key": KEY}}, "watermark_key"),
        (from_vllm, {"extra_args": {"watermark_key": KEY, LONG: 5}}, "extra_args"),
        (from_generation_config, {"watermarking_config": {"hashing_key": KEY}}, "watermarking_config"),
        (from_generation_config, {"sequence_bias": [[[1] * 10_000, 1]]}, "sequence_bias"),
        (from_openai, {LONG: 1}, "unknown"),
        (from_openai, {"logprobs": LONG, "top_logprobs": 1}, "logprobs"),
        (from_openai, {"stop": [[[[LONG] * 6] * 6] * 6]}, "stop"),
        (from_llama_cpp, {"dry_multiplier": 1, "dry_sequence_breakers": [LONG]}, "dry_sequence_breakers"),
        (from_llama_cpp, {"samplers": "k" * 10_000}, "samplers"),
    ],
    ids=lambda value: value if isinstance(value, str) and value.isidentifier() else "",
)
def test_an_error_shows_no_key_and_at_most_a_line_of_input(convert, source, name):
    with pytest.raises(ValueError, match=name) as caught:
        convert(source)
    assert "6789" not in str(caught.value)
    assert len(str(caught.value)) < 300


@pytest.mark.parametrize("convert", [from_openai, from_vllm, from_sglang, from_llama_cpp, from_generation_config])
def test_what_holds_no_settings_is_refused(convert):
    for source in (5, 0.5, True, None, "{}", [], {"top_k"}, Path("body.json"), iter([])):
        with pytest.raises(ValueError, match="must be a mapping"):
            convert(source)


def test_every_field_of_a_generation_config_is_read_or_changes_no_draw():
    class Recording(dict):
        def get(self, name, default=None):
            read.add(name)
            return super().get(name, default)

    read = set()
    for search in ({"penalty_alpha": 0}, {"do_sample": True}, {"num_beams": 2}):
        from_generation_config(Recording(search))
    assert set(vars(pytest.importorskip("transformers").GenerationConfig())) - read <= {
        *("use_cache", "cache_implementation", "cache_config", "max_cache_len", "prefill_chunk_size", "low_memory"),
        *("compile_config", "disable_compile", "continuous_batching_config", "transformers_version"),
        *("output_attentions", "output_hidden_states", "output_scores", "output_logits", "return_dict_in_generate"),
        *("pad_token_id", "bos_token_id", "decoder_start_token_id", "_from_model_config", "_commit_hash"),
        # They qualify groups of beams or drafts, which are refused.
        *("diversity_penalty", "max_matching_ngram_size", "speculation_type", "is_assistant", "target_lookbehind"),
        *("num_assistant_tokens", "num_assistant_tokens_schedule", "assistant_confidence_threshold"),
        *("assistant_lookbehind", "assistant_ensemble_weight"),
    }


def test_unset_fields_mean_transformers_defaults():
    defaults = pytest.importorskip("transformers").GenerationConfig._get_default_generation_params()
    searches = [{}, {"do_sample": True}, {"num_beams": 2}]

    def effective(fields):
        params = from_generation_config(fields)
        return params.temperature, params.top_k, params.top_p or 1, params.length_penalty, params.max_tokens

    assert [effective({**defaults, **search}) for search in searches] == list(map(effective, searches))


@pytest.mark.parametrize(
    ("convert", "source", "message"),
    [
        (from_openai, {"stop": ["\n"]}, "support stop="),
        (from_openai, {"response_format": {"type": "json_object"}}, "response_format"),
        (from_openai, {"tool_choice": "required"}, "tool_choice"),
        (from_openai, {"tools": [STRICT_TOOL]}, "tools with strict=true"),
        (from_llama_cpp, {"tools": [STRICT_TOOL]}, "tools with strict=true"),
        (from_openai, {"temprature": 1}, "unknown settings: temprature"),
        (from_openai, {"top_logprobs": 2}, "top_logprobs needs logprobs"),
        (from_openai, {"logit_bias": {"the": 1}}, "logit_bias id"),
        (from_openai, {"temperature": "hot"}, "temperature"),
        (from_vllm, {"bad_words": ["no"], "stop": "x"}, "stop='x', bad_words"),
        (from_vllm, {"logprobs": -1}, "logprobs"),
        (from_vllm, {"extra_args": {"kv_transfer_params": {}, "target_token": 5}}, "extra_args"),
        (from_vllm, {"prompt_logprob_token_ids": np.ones((2, 2))}, "prompt_logprob_token_ids"),
        (from_vllm, SimpleNamespace(n=1, thinking_token_budget=0), "thinking_token_budget needs thinking_start_ids"),
        (from_vllm, {"repetition_detection": {"max_pattern_size": 3, "min_count": 0}}, "needs min_count"),
        (from_vllm, {"repetition_detection": 3}, "repetition_detection must be a dict"),
        (from_vllm, {"extra_args": "typical_p"}, "extra_args must be a dict"),
        (from_openai, {"repetition_penalty": 1.1, "repeat_penalty": 1.2}, "repeat_penalty=1.2 beside"),
        (from_openai, {"watermark": True}, "watermark"),
        (from_sglang, {"repetition_penalty": 1.1, "frequency_penalty": 1}, "frequency_penalty=1 with repetition_p"),
        (from_sglang, {"repetition_penalty": 1.1, "logit_bias": {"1": 1}}, "logit_bias=.* with repetition_penalty"),
        (from_sglang, {"max_new_tokens": -1}, "max_new_tokens"),
        (from_sglang, {"max_tokens": 1}, "unknown settings: max_tokens"),
        (from_generation_config, {"do_sample": True, "top_h": 0.5}, "top_h"),
        (from_generation_config, {"num_beams": 2, "do_sample": True}, "do_sample=True with num_beams"),
        (from_generation_config, {"forced_eos_token_id": 0}, "forced_eos_token_id"),
        (from_generation_config, {"sequence_bias": {(1, 2): 1.0}}, "sequence_bias"),
        (from_generation_config, {"max_length": 0}, "max_length"),
        (from_generation_config, {"max_new_tokens": 0}, "max_new_tokens"),
        (from_generation_config, {"penalty_alpha": 0.6}, "penalty_alpha"),
        (from_generation_config, {"num_beams": 4, "num_beam_groups": 2}, "num_beam_groups"),
        (from_generation_config, {"num_beams": 4, "early_stopping": 2}, "early_stopping"),
        (from_generation_config, {"min_length": "3"}, "min_length must be an integer"),
        (from_generation_config, {"eos_token_id": "</s>"}, "eos_token_id must be a list"),
        (from_generation_config, {"bad_words_ids": [5]}, r"bad_words_ids\[0\] must be a list"),
        (from_generation_config, {"sequence_bias": {5: 1.0}}, "sequence_bias must be a list"),
        (from_generation_config, {"sequence_bias": [[[5]]]}, "sequence_bias must be a list of ids and a bias"),
    ],
)
def test_what_cannot_be_honoured_is_named(convert, source, message):
    with pytest.raises(ValueError, match=message):
        convert(source)


@pytest.mark.parametrize("convert", [from_openai, from_vllm, from_sglang, from_generation_config])
def test_the_caller_can_take_over_a_field(convert):
    source = {"stop": ["x"], "stop_strings": ["x"], "repetition_penalty": 2.0}
    assert convert(source, ignore=list(source)) == convert({})


@pytest.mark.parametrize("convert", [from_openai, from_vllm])
@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("guided_json", {"type": "object"}),
        ("guided_decoding", SimpleNamespace(regex="a+")),
        ("structured_outputs", {"choice": ["yes", "no"]}),
        ("regex", "a+"),
        ("bad_words", ["no"]),
    ],
)
def test_a_constraint_is_refused_in_a_mapping_and_in_an_object(convert, as_source, name, value):
    with pytest.raises(ValueError, match=f"support {name}="):
        convert(as_source(**{name: value}))


@pytest.mark.parametrize("convert", [from_openai, from_vllm])
@pytest.mark.parametrize("slots", [False, True])
def test_an_objects_unknown_attribute_gets_a_warning(convert, slots):
    settings = make_dataclass("Settings", ["top_k", "mirostat", "unset", "_private"], slots=slots)(5, 2, None, 1)
    with pytest.warns(UserWarning, match="unknown settings: mirostat\\.") as caught:
        assert convert(settings).top_k == 5
    assert caught[0].filename == __file__


def test_one_name_to_ignore_is_not_read_as_its_letters():
    assert from_openai({"n": 2, "response_format": {"type": "json_object"}}, ignore="response_format").n == 2


@pytest.mark.parametrize("convert", [from_openai, from_vllm])
def test_min_tokens_bans_an_end_token_that_is_ignored(convert):
    params = convert({"temperature": 0, "ignore_eos": True, "min_tokens": 3, "max_tokens": 5}, end_id=2)
    sampler, request = make_sampler(3), Request([0], params)
    sampler.add_request(request)
    decode(sampler, [request], lambda prefixes: torch.tensor([[0.0, 1.0, 2.0]]))
    assert request.outputs[0].token_ids == [1, 1, 1, 2, 2]


def test_echo_without_new_tokens_scores_the_prompt():
    body = {"prompt": [0, 1, 2], "echo": True, "max_tokens": 0, "logprobs": 1}
    sampler, request = make_sampler(3), Request(body["prompt"], from_openai(body))
    sampler.add_request(request)
    sampler.score_prompt(request, torch.tensor([[0.5, 0.3, 0.2]] * 3).log())
    assert (request.outputs[0].finish_reason, request.outputs[0].token_ids) == (FinishReason.LENGTH, [])
    assert np.exp(request.prompt_logprobs[1:]) == pytest.approx([0.3, 0.2])
