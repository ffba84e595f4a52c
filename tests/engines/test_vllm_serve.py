"""`vllm serve` with the one flag and a real model, asked by the `openai` client on loopback."""

import json
import os
import re
import socket
import subprocess
import sys
import time

import pytest
import torch
import transformers

from tests.support import MODEL, require_engine
from trt_sampler.integrations.plug_in import VLLM
from trt_sampler.integrations.watermark_key import VARIABLE

require_engine(VLLM)
openai = pytest.importorskip("openai")

from tests.engines.vllm_engines import SMALL, WITHOUT_KERNELS, WORKER  # noqa: E402

pytestmark = pytest.mark.model
PROMPT = "The sky is"
KEY = "123456789123"
BAD = {"vllm_xargs": {"typical_p": 1.5}}


def flags(options):
    for name, value in options.items():
        flag = name.replace("_", "-")
        if isinstance(value, bool):
            yield f"--{flag}" if value else f"--no-{flag}"
        else:
            yield f"--{flag}={json.dumps(value) if isinstance(value, dict) else value}"


@pytest.fixture(scope="module")
def log(tmp_path_factory):
    return tmp_path_factory.mktemp("serve") / "log"


@pytest.fixture(scope="module")
def client(log):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        host, port = probe.getsockname()
    options = SMALL | WITHOUT_KERNELS | {"host": host, "port": port, "worker_cls": WORKER, "enable_log_requests": True}
    command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", MODEL, *flags(options)]
    env = os.environ | {VARIABLE: KEY}
    with log.open("w") as output, subprocess.Popen(command, stdout=output, stderr=output, env=env) as server:
        try:
            deadline = time.monotonic() + 400
            while "Application startup complete" not in log.read_text():
                assert server.poll() is None, log.read_text()[-8000:]
                assert time.monotonic() < deadline, log.read_text()[-8000:]
                time.sleep(0.5)
            yield openai.OpenAI(base_url=f"http://{host}:{port}/v1", api_key="none", timeout=120, max_retries=0)
        finally:
            server.terminate()


@pytest.fixture(scope="module")
def tokenizer():
    return transformers.AutoTokenizer.from_pretrained(MODEL)


def streamed(client, **settings):
    chunks = client.completions.create(model=MODEL, prompt=PROMPT, stream=True, **{"max_tokens": 6} | settings)
    return [chunk.choices[0] for chunk in chunks]


def test_one_line_says_that_the_sampler_is_active(client, log):
    body = "its CUDA kernel" if torch.cuda.is_available() else "its CPU reference"
    assert log.read_text().count(f"trt_sampler is active in vLLM {VLLM.installed_version()}, with {body}") == 1


def test_a_greedy_stream_has_the_tokens_and_logprobs_of_transformers(client, tokenizer):
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    options = {"do_sample": False, "repetition_penalty": 1.5, "return_dict_in_generate": True, "output_logits": True}
    expected = model.generate(**tokenizer(PROMPT, return_tensors="pt"), max_new_tokens=6, **options)
    tokens = expected.sequences[0, -6:]
    logprobs = torch.cat(expected.logits).log_softmax(-1)[range(6), tokens]

    chunks = streamed(client, temperature=0, logprobs=2, extra_body={"repetition_penalty": 1.5})

    assert "".join(chunk.text for chunk in chunks) == tokenizer.decode(tokens)
    got = [logprob for chunk in chunks for logprob in chunk.logprobs.token_logprobs]
    assert got == pytest.approx(logprobs.tolist(), abs=2e-2)


def test_a_prompts_logprobs_are_those_of_transformers(client, tokenizer):
    prompt = tokenizer(PROMPT, return_tensors="pt").input_ids
    logits = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)(prompt).logits
    expected = logits[0, :-1].log_softmax(-1).gather(1, prompt[0, 1:, None]).flatten()
    reply = client.completions.create(model=MODEL, prompt=PROMPT, max_tokens=0, echo=True, logprobs=2)
    assert reply.choices[0].logprobs.token_logprobs[1:] == pytest.approx(expected.tolist(), abs=2e-2)


def test_extra_settings_come_through_vllm_xargs(client, tokenizer):
    forced = tokenizer.encode("g") * 2
    xargs = {"forced_token_ids": forced, "no_repeat_ngram_size": 1, "temperature_last": True}
    xargs |= {"dry_multiplier": 0.8, "dry_breaker_ids": "[5, [6, 7]]"}
    chunks = streamed(client, temperature=0, extra_body={"vllm_xargs": xargs, "return_token_ids": True})
    tokens = [token for chunk in chunks for token in chunk.token_ids]
    assert tokens[:2] == forced
    assert len(set(tokens)) == 5


def test_a_bad_extra_setting_is_refused_and_the_server_goes_on(client):
    for stream, error in ((False, openai.BadRequestError), (True, openai.APIError)):  # a stream has begun by then
        with pytest.raises(error, match=r"typical_p must be in \[0, 1\]"):
            list(client.completions.create(model=MODEL, prompt=PROMPT, stream=stream, extra_body=BAD))
    assert streamed(client, temperature=0)


def test_a_poisoned_request_fails_beside_a_good_one(client, log):
    """The poisoned one may not repeat a token, and is allowed only two."""
    good = {"seed": 1, "top_p": 0.95, "max_tokens": 48 if torch.cuda.is_available() else 8}
    alone = "".join(chunk.text for chunk in streamed(client, **good))
    poison = {"allowed_token_ids": [70, 71], "vllm_xargs": {"no_repeat_ngram_size": 1}, "return_token_ids": True}
    failing = {"model": MODEL, "prompt": [5, 6], "extra_body": poison | {"request_id": "poisoned"}}

    beside = client.completions.create(model=MODEL, prompt=PROMPT, stream=True, **good)
    stream, tokens = client.completions.create(**failing, stream=True), set()
    with pytest.raises(openai.APIError, match="nothing is left to draw"):
        tokens.update(token for chunk in stream for token in chunk.choices[0].token_ids)
    assert "".join(chunk.choices[0].text for chunk in beside) == alone
    assert tokens <= {70, 71}
    assert re.search("trt_sampler failed request .*poisoned.*: nothing is left to draw", log.read_text())
    with pytest.raises(openai.InternalServerError, match="nothing is left to draw"):
        client.completions.create(**failing)


def test_the_servers_key_is_in_no_log_and_no_request_replaces_it(client, log):
    with pytest.raises(openai.BadRequestError, match="marks all text with a key of its own"):
        client.completions.create(model=MODEL, prompt=PROMPT, extra_body={"vllm_xargs": {"watermark_key": 5}})
    assert "Received request" in log.read_text()
    assert KEY not in log.read_text()
