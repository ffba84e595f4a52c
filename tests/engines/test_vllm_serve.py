"""`vllm serve` with the one flag and a real model, asked by the `openai` client on loopback."""

import json
import socket
import subprocess
import sys
import time

import pytest
import torch
import transformers

from tests.support import require_engine
from trt_sampler.integrations.plug_in import VLLM

require_engine(VLLM)
openai = pytest.importorskip("openai")

from tests.engines.vllm_engines import SMALL, WITHOUT_KERNELS, WORKER  # noqa: E402
from tests.support import DEFAULT_MODEL as MODEL  # noqa: E402

pytestmark = pytest.mark.model
PROMPT = "The sky is"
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
    options = SMALL | WITHOUT_KERNELS | {"host": host, "port": port, "worker_cls": WORKER}
    command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", MODEL, *flags(options)]
    with log.open("w") as output, subprocess.Popen(command, stdout=output, stderr=output) as server:
        try:
            deadline = time.monotonic() + 400
            while "Application startup complete" not in log.read_text():
                assert server.poll() is None, log.read_text()
                assert time.monotonic() < deadline, log.read_text()
                time.sleep(0.5)
            yield openai.OpenAI(base_url=f"http://{host}:{port}/v1", api_key="none", timeout=120, max_retries=0)
        finally:
            server.terminate()


def streamed(client, **settings):
    chunks = client.completions.create(model=MODEL, prompt=PROMPT, max_tokens=6, stream=True, **settings)
    return [chunk.choices[0] for chunk in chunks]


def test_one_line_says_that_the_sampler_is_active(client, log):
    assert log.read_text().count("trt_sampler is active in vLLM 0.35") == 1


def test_a_greedy_stream_has_the_tokens_and_logprobs_of_transformers(client):
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    options = {"do_sample": False, "repetition_penalty": 1.5, "return_dict_in_generate": True, "output_logits": True}
    expected = model.generate(**tokenizer(PROMPT, return_tensors="pt"), max_new_tokens=6, **options)
    tokens = expected.sequences[0, -6:]
    logprobs = torch.cat(expected.logits).log_softmax(-1)[range(6), tokens]

    chunks = streamed(client, temperature=0, logprobs=2, extra_body={"repetition_penalty": 1.5})

    assert len(chunks) > 1
    assert "".join(chunk.text for chunk in chunks) == tokenizer.decode(tokens)
    got = [logprob for chunk in chunks for logprob in chunk.logprobs.token_logprobs]
    assert got == pytest.approx(logprobs.tolist(), abs=2e-2)


def test_extra_settings_come_through_vllm_xargs(client):
    forced = transformers.AutoTokenizer.from_pretrained(MODEL).encode(" green green")
    xargs = {
        "forced_token_ids": forced,
        "no_repeat_ngram_size": 1,
        "temperature_last": True,
    }
    xargs |= {"dry_multiplier": 0.8, "dry_breaker_ids": "[5, [6, 7]]"}
    chunks = streamed(client, temperature=0, logprobs=0, extra_body={"vllm_xargs": xargs})
    words = [token for chunk in chunks for token in chunk.logprobs.tokens]
    assert words[:2] == [" green"] * 2
    assert len(set(words)) == 5


def test_a_bad_extra_setting_is_refused_and_the_server_goes_on(client):
    for stream, error in ((False, openai.BadRequestError), (True, openai.APIError)):  # a stream has begun by then
        with pytest.raises(error, match=r"typical_p must be in \[0, 1\]"):
            list(client.completions.create(model=MODEL, prompt=PROMPT, stream=stream, extra_body=BAD))
    assert streamed(client, temperature=0)


def test_a_seed_repeats_its_text(client):
    texts = ["".join(chunk.text for chunk in streamed(client, seed=seed, top_p=0.95)) for seed in (1, 1, 2)]
    assert texts[0] == texts[1] != texts[2]
