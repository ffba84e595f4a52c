"""`sglang serve --sampling-backend trt_sampler` on the CPU, with two tensor-parallel ranks and overlap scheduling."""

import math
import re
import socket
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import NamedTuple

import pytest

from tests.engines.sglang_processes import started
from tests.engines.sglang_replay import REQUEST, replayed
from tests.support import require_engine
from trt_sampler.integrations.plug_in import SGLANG

require_engine(SGLANG)

import huggingface_hub  # noqa: E402
import openai  # noqa: E402
import requests  # noqa: E402
from sglang.cli.main import main  # noqa: E402
from sglang.srt.sampling.custom_logit_processor import CustomLogitProcessor  # noqa: E402

pytestmark = pytest.mark.model

MODEL = "distilbert/distilgpt2"  # its heads divide between two ranks, which SmolLM2's do not
PROMPT = "The capital of France is"
FLAGS = """
--sampling-backend trt_sampler --tp-size 2 --device cpu --dtype float32 --attention-backend torch_native
--max-total-tokens 2048 --enable-custom-logit-processor --skip-server-warmup --model-type llm
--host 127.0.0.1 --sleep-on-idle
"""
SECONDS_TO_START = 400


class Server(NamedTuple):
    url: str
    log: Path

    def generate(self, **body):
        reply = requests.post(f"{self.url}/generate", json=body, timeout=120)
        assert reply.ok, reply.text
        return reply.json()


def serve(arguments):
    sys.argv = ["sglang", "serve", *arguments]
    main()


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("server")
    model = huggingface_hub.snapshot_download(MODEL, allow_patterns=["*.json", "*.txt", "model.safetensors"])
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    server = Server(f"http://127.0.0.1:{port}", folder / "log")
    with started(serve, folder, [model, *FLAGS.split(), f"--port={port}"], ranks=2) as process:
        deadline = time.monotonic() + SECONDS_TO_START
        while "ready to roll" not in (text := server.log.read_text()):
            assert process.is_alive(), text
            assert time.monotonic() < deadline, text
            time.sleep(0.2)
        yield server


def sampled(length=8, **settings):
    return {"temperature": 1.0, "max_new_tokens": length, "ignore_eos": True, **settings}


def in_one_batch(server, *bodies):
    names = {name for body in bodies for name in body}
    defaults = {"return_logprob": False, "top_logprobs_num": 0, "return_sampling_mask": False}
    columns = {name: [body.get(name, defaults.get(name)) for body in bodies] for name in names}
    return server.generate(text=[PROMPT] * len(bodies), **columns)


def test_each_rank_says_once_that_it_is_active_and_the_scheduler_overlaps(server):
    ranks = re.findall(r"(TP\d).*trt_sampler is active", server.log.read_text())
    assert sorted(ranks) == ["TP0", "TP1"]
    assert requests.get(f"{server.url}/server_info", timeout=60).json()["disable_overlap_schedule"] is False


def test_a_seeded_request_gets_our_tokens_alone_and_in_any_batch(server):
    alone = server.generate(text=PROMPT, **REQUEST)
    assert alone["output_ids"] == replayed(alone)
    *_, beside_others = in_one_batch(
        server,
        {"sampling_params": sampled(3, temperature=0)},
        {"sampling_params": sampled(6, top_p=0.9, repetition_penalty=1.3), "return_logprob": True},
        {"sampling_params": sampled(9, min_p=0.1), "return_logprob": True, "top_logprobs_num": 2},
        REQUEST,
    )
    assert beside_others["output_ids"] == alone["output_ids"]


def test_each_request_gets_its_own_number_of_top_logprobs(server):
    for nums in ([4, 0, 4], [1, 0, 3]):
        bodies = [{"sampling_params": sampled(3), "return_logprob": True, "top_logprobs_num": num} for num in nums]
        tops = [reply["meta_info"].get("output_top_logprobs") or [] for reply in in_one_batch(server, *bodies)]
        assert [[len(top) for top in steps] for steps in tops] == [[num] * 3 if num else [] for num in nums]


def test_top_logprobs_named_ids_and_kept_sets_agree(server):
    body = {"text": PROMPT, **REQUEST, "return_sampling_mask": True}
    first = server.generate(**body)["meta_info"]
    tops = first["output_top_logprobs"]
    assert first["output_token_sampling_mask"] == [[id_ for _, id_, _ in top] for top in tops]
    kept_masses = [math.log(sum(math.exp(logprob) for logprob, _, _ in top)) for top in tops]
    expected = [drawn[0] - mass for drawn, mass in zip(first["output_token_logprobs"], kept_masses, strict=True)]
    assert first["output_token_sampling_logprobs"] == pytest.approx(expected, abs=1e-4)

    logprob, id_, _ = tops[-1][2]
    named = server.generate(**body, token_ids_logprob=[id_])["meta_info"]["output_token_ids_logprobs"]
    assert named[-1] == [[pytest.approx(logprob, abs=1e-3), id_, None]]


def test_a_grammar_holds_and_its_banned_tokens_have_logprobs_that_json_can_carry(server):
    pattern = r"(yes|no), [0-9]{3}"
    settings = {"temperature": 1.5, "top_k": 20, "regex": pattern}
    reply = server.generate(text=PROMPT, sampling_params=settings, return_logprob=True, top_logprobs_num=5)
    assert re.fullmatch(pattern, reply["text"])
    logprobs = [logprob for top in reply["meta_info"]["output_top_logprobs"] for logprob, _, _ in top]
    assert -math.inf < min(logprobs) < -1e38


def test_a_row_of_nans_fails_its_request_and_no_other(server):
    class Spoil(CustomLogitProcessor):  # local, so that it is pickled whole
        def __call__(self, logits, custom_param_list=None):
            return logits.fill_(float("nan"))

    good = {"text": PROMPT, **REQUEST}
    bad = {"text": PROMPT, "sampling_params": sampled(), "custom_logit_processor": Spoil.to_str()}
    with ThreadPoolExecutor() as pool:
        bad, good = pool.map(lambda body: requests.post(f"{server.url}/generate", json=body, timeout=120), (bad, good))
    assert (bad.status_code, "Sampling failed" in bad.text) == (500, True)
    assert good.json()["output_ids"] == replayed(good.json())


def test_the_openai_client_has_custom_params_served_or_refused(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused") as client:
        complete = partial(client.completions.create, model=MODEL, prompt=PROMPT, max_tokens=2)
        assert (
            complete(extra_body={"custom_params": {"forced_token_ids": [464, 3139]}}).choices[0].text == "The capital"
        )
        with pytest.raises(openai.BadRequestError, match="no_repeat_ngram_size reads the request's tokens"):
            complete(extra_body={"custom_params": {"no_repeat_ngram_size": 2}})


def test_the_openai_client_streams_a_seeded_completion(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused") as client:
        chunks = client.completions.create(model=MODEL, prompt=PROMPT, seed=5, max_tokens=6, logprobs=2, stream=True)
        text = "".join(chunk.choices[0].text for chunk in chunks)
    assert text == server.generate(text=PROMPT, sampling_params={"sampling_seed": 5, "max_new_tokens": 6})["text"]
