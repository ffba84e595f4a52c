"""The converters against vLLM's own settings, request models and beam search."""

import asyncio
import math
from types import SimpleNamespace

import pytest
import torch

from tests.support import decode, make_sampler, require_engine
from trt_sampler import Request, SamplingParams
from trt_sampler.integrations.params import from_openai, from_vllm
from trt_sampler.integrations.params.extra_args import EXTRA_NAMES
from trt_sampler.integrations.plug_in import VLLM

require_engine(VLLM)

import msgspec  # noqa: E402
import vllm  # noqa: E402
from vllm.config.reasoning import ReasoningConfig  # noqa: E402
from vllm.entrypoints.generate.beam_search.online import BeamSearchOnlineMixin  # noqa: E402
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest  # noqa: E402
from vllm.entrypoints.openai.completion.protocol import CompletionRequest  # noqa: E402
from vllm.logprobs import Logprob  # noqa: E402
from vllm.sampling_params import BeamSearchParams, RepetitionDetectionParams, StructuredOutputsParams  # noqa: E402
from vllm.v1.engine.input_processor import InputProcessor  # noqa: E402

pytestmark = pytest.mark.filterwarnings("error:unknown settings", "ignore:max_tokens is deprecated")

END = 2
NEUTRAL = {
    **{"temperature": 1, "top_k": 0, "top_p": 1, "min_p": 0, "min_tokens": 0, "max_tokens": 16, "stop_token_ids": []},
    **{"repetition_penalty": 1, "presence_penalty": 0, "frequency_penalty": 0},
}
SAME = {
    **{"n": 2, "temperature": 0.7, "top_k": 40, "top_p": 0.9, "min_p": 0.1, "seed": 3, "allowed_token_ids": [1, 4]},
    **{"repetition_penalty": 1.1, "presence_penalty": 0.2, "frequency_penalty": 0.3, "logit_bias": {4: -5.0}},
    **{"stop_token_ids": [4], "ignore_eos": True, "min_tokens": 2, "max_tokens": 9},
    **{"logprobs": 2, "prompt_logprobs": 0, "logprob_token_ids": [1, 3]},
}
REFUSED = {
    "stop": ["x"],
    "bad_words": ["x"],
    "structured_outputs": StructuredOutputsParams(regex="a+"),
    "extra_args": {"target_token": 1},
    "watermarking": True,
    "prompt_logprob_token_ids": [[1]],
    "prompt_logprob_start": 1,
}
TRANSLATED = ("thinking_token_budget", "repetition_detection", "trace_decode_token_ids")
PASSED = {
    **{"flat_logprobs": True, "detokenize": False, "skip_special_tokens": False, "skip_clone": True},
    **{"spaces_between_special_tokens": False, "include_stop_str_in_output": True, "stream_interval": 2},
    **{"output_kind": vllm.sampling_params.RequestOutputKind.DELTA, "output_text_buffer_length": 3},
    **{"skip_reading_prefix_cache": True, "routed_experts_prompt_start": 1},
}


def test_every_field_is_tried_here():
    public = {name for name in vllm.SamplingParams.__struct_fields__ if name[0] != "_"}
    assert {*SAME, *TRANSLATED, *REFUSED, *PASSED} == public
    assert public.isdisjoint(EXTRA_NAMES)


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({}, {}),
        (SAME, SAME),
        (PASSED, {}),
        ({"temperature": 0, "top_k": 5}, {"temperature": 0}),
        ({"temperature": 1e-6}, {"temperature": 0.01}),
        ({"top_k": -1, "max_tokens": None, "logprobs": True}, {"top_k": -1, "max_tokens": None, "logprobs": 1}),
        ({"seed": -1, "thinking_token_budget": -1, "watermarking": False, "prompt_logprob_start": 0}, {}),
        ({"repetition_detection": RepetitionDetectionParams()}, {}),
        (
            {"repetition_detection": RepetitionDetectionParams(max_pattern_size=4, min_count=3)},
            {"repetition_detection": {"max_pattern_size": 4, "min_pattern_size": 1, "min_count": 3}},
        ),
        ({"extra_args": {"dry_multiplier": 0.8}}, {"dry_multiplier": 0.8}),
        ({"extra_args": {"kv_transfer_params": {"do_remote_decode": True}}}, {}),
    ],
)
def test_an_object_and_its_json_convert_alike(fields, expected):
    theirs = vllm.SamplingParams(**fields)
    assert from_vllm(theirs).greedy == (theirs.sampling_type.name == "GREEDY")
    sent = msgspec.json.decode(msgspec.json.encode(msgspec.structs.asdict(theirs)))
    assert from_vllm(theirs) == from_vllm(sent) == SamplingParams(**{**NEUTRAL, **expected})


@pytest.mark.parametrize("name", REFUSED)
def test_what_cannot_be_honoured_is_named(name):
    with pytest.raises(ValueError, match=f"support {name}="):
        from_vllm(vllm.SamplingParams(**{name: REFUSED[name]}))


def test_what_the_engine_filled_in_is_taken_over():
    theirs = vllm.SamplingParams(bad_words=["ab"], stop_token_ids=[9])
    theirs.update_from_generation_config({"eos_token_id": [END, 5]}, END)
    theirs.update_from_tokenizer(SimpleNamespace(max_token_id=200, encode=lambda text, **_: list(text.encode())))
    params = from_vllm(theirs)
    assert (params.end_ids, sorted(params.stop_token_ids), params.bad_token_ids) == ((END,), [5, 9], ((97, 98),))


def test_the_tags_of_a_reasoning_config_serve_a_budget(mocker):
    tokenizer = SimpleNamespace(encode=lambda text, **_: list(text.encode()))
    mocker.patch("vllm.config.reasoning.cached_tokenizer_from_config", return_value=tokenizer)
    config = ReasoningConfig(reasoning_start_str="<", reasoning_end_str="/>")
    config.initialize_token_ids(None)
    params = from_vllm(
        vllm.SamplingParams(temperature=0, thinking_token_budget=2, max_tokens=5),
        thinking_start_ids=config.reasoning_start_token_ids,
        thinking_end_ids=config.natural_reasoning_end_token_ids,
        thinking_forced_ids=config.reasoning_end_token_ids,
    )
    sampler, request = make_sampler(128), Request([ord("<")], params)
    sampler.add_request(request)
    decode(sampler, [request], lambda prefixes: torch.eye(128)[[ord("a")]])
    assert bytes(request.outputs[0].token_ids) == b"aa/>a"


@pytest.mark.parametrize("max_tokens", [2, 9])
def test_a_trace_is_replayed_as_vllms_engine_sets_it_up(max_tokens):
    theirs = vllm.SamplingParams(trace_decode_token_ids=[END, 4, 1], stop_token_ids=[4], max_tokens=max_tokens)
    sampler, request = make_sampler(5), Request([0], from_vllm(theirs, end_id=END))
    sampler.add_request(request)
    decode(sampler, [request], lambda prefixes: torch.zeros(1, 5))
    engine = SimpleNamespace(model_config=SimpleNamespace(max_model_len=99))
    InputProcessor._normalize_trace_replay_params(engine, theirs, 1)
    assert request.outputs[0].token_ids == theirs.trace_decode_token_ids[: theirs.max_tokens]


def test_own_settings_survive_vllms_request_model():
    own = {"temperature_last": True, "dry_breaker_ids": "[5, [6, 7]]", "forced_token_ids": [1, 2], "typical_p": 0.5}
    request = CompletionRequest(prompt="Hi", vllm_xargs={**own, "watermark_key": 2**64 - 1})
    expected = SamplingParams(**{**NEUTRAL, **own, "dry_breaker_ids": [5, [6, 7]], "watermark_key": 2**64 - 1})
    assert effective(from_vllm(request.to_sampling_params(16, {}))) == effective(expected)
    assert effective(from_openai(request)) == effective(expected)


def test_min_tokens_bans_what_vllm_bans_under_ignore_eos():
    theirs = vllm.SamplingParams(ignore_eos=True, min_tokens=3, stop_token_ids=[9])
    theirs.update_from_generation_config({"eos_token_id": [END, 5]}, END)
    params = from_vllm(theirs)
    assert (params.end_ids, params.stop_token_ids) == ((), (9,))
    assert {*params.min_tokens_banned_ids, 9} == theirs.all_stop_token_ids == {END, 5, 9}


def beam_probabilities(prefix):
    """Two short texts end first, and the one that goes on is then so sure that it has the best mean logprob."""
    script = {(): {END: 0.5, 3: 0.3, 4: 0.2}, (3,): {END: 0.9, 5: 0.1}, (4,): {5: 1.0}}
    return script.get(tuple(prefix[1:]), {5: 1.0})


async def vllm_beams(params, mocker):
    async def generate(prompt, *args, **kwargs):
        probabilities = beam_probabilities(prompt["prompt_token_ids"])
        logprobs = {token: Logprob(math.log(p)) for token, p in probabilities.items()}
        yield SimpleNamespace(outputs=[SimpleNamespace(finish_reason="length", logprobs=[logprobs])])

    server = mocker.Mock()
    server.engine_client.generate = generate
    server.engine_client.input_processor.generation_config_fields = {}
    server.renderer.get_tokenizer().eos_token_id = END
    prompt = {"type": "token", "prompt_token_ids": [0]}
    return [
        output.token_ids
        for output in (await anext(BeamSearchOnlineMixin.beam_search(server, prompt, "", params))).outputs
    ]


@pytest.mark.parametrize("temperature", [0.0, 0.7])
def test_beams_search_as_long_as_vllms(mocker, temperature):
    def model(prefixes):
        return torch.tensor([[beam_probabilities(p).get(token, 0) for token in range(6)] for p in prefixes]).log()

    theirs = BeamSearchParams(beam_width=2, max_tokens=8, temperature=temperature)
    sampler, request = make_sampler(6, max_beam_width=2), Request([0], from_vllm(theirs, end_id=END))
    sampler.add_request(request)
    decode(sampler, [request], model)
    assert [output.token_ids for output in request.outputs] == asyncio.run(vllm_beams(theirs, mocker))


def effective(params):
    """Spells out the settings that are off."""
    return {**vars(params), **{name: value for name, value in NEUTRAL.items() if getattr(params, name) in (None, ())}}


@pytest.mark.parametrize(
    ("kind", "body"),
    [
        (ChatCompletionRequest, {}),
        (ChatCompletionRequest, {"logprobs": True, "top_logprobs": 3, "response_format": {"type": "text"}}),
        (ChatCompletionRequest, {"seed": -1, "top_k": 5.0, "chat_template_kwargs": {"enable_thinking": False}}),
        (CompletionRequest, {}),
        (CompletionRequest, {"repetition_detection": {"max_pattern_size": 4, "min_count": 3}}),
        (CompletionRequest, {**SAME, "logit_bias": {"4": -5}, "logprob_token_ids": None}),
        (CompletionRequest, {"echo": True, "logprobs": 1, "length_penalty": 2, "thinking_token_budget": -1}),
    ],
)
def test_a_body_means_what_vllms_server_makes_of_it(kind, body):
    body = {"messages": [], **body} if kind is ChatCompletionRequest else {"prompt": "Hi", **body}
    request = kind(**body)
    expected = from_vllm(request.to_sampling_params(body.get("max_tokens", 16), {}), end_id=END)
    for form in (body, request, request.model_dump()):
        assert effective(from_openai(form, end_id=END)) == effective(expected)


def test_a_body_asks_for_vllms_beam_search():
    request = CompletionRequest(prompt="Hi", use_beam_search=True, n=3, length_penalty=0.5)
    assert effective(from_openai(request)) == effective(from_vllm(request.to_beam_search_params(16)))


@pytest.mark.parametrize("kind", [ChatCompletionRequest, CompletionRequest])
def test_every_field_of_a_request_is_known(kind):
    with pytest.raises(ValueError, match=r"^unknown settings: novel\."):
        from_openai(dict.fromkeys([*kind.model_fields, "novel"], 1))


@pytest.mark.parametrize(
    ("name", "value"),
    [("structured_outputs", {"regex": "a+"}), ("guided_json", {"type": "object"}), ("vllm_xargs", {"a": 1})],
)
def test_a_requests_constraint_is_refused(name, value):
    with pytest.raises(ValueError, match=f"support {name}="):
        from_openai(CompletionRequest(prompt="Hi", **{name: value}))


def test_a_key_that_a_request_does_not_declare_gets_a_warning():
    with pytest.warns(UserWarning, match="unknown settings: mirostat"):
        from_openai(CompletionRequest(prompt="Hi", mirostat=2))
