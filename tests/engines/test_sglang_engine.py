"""Whole generations in `sglang.Engine`, with the toy model and each kind of drafter."""

import asyncio
import contextlib
import math
import os
import pickle
import re
from pathlib import Path

import pytest
import torch

from tests.engines import sglang_toy as toy
from tests.engines.sglang_processes import DEVICE_OPTIONS, ON_CPU, started
from tests.support import require_engine
from trt_sampler.integrations.plug_in import SGLANG

require_engine(SGLANG)

STEPS = 3
CHAIN = {"speculative_num_steps": STEPS, "speculative_eagle_topk": 1, "speculative_num_draft_tokens": STEPS + 1}
EAGLE = CHAIN | {"speculative_algorithm": "EAGLE", "speculative_draft_model_path": "head"}
EVERYWHERE = {
    "plain": {},
    "eagle": EAGLE | {"speculative_token_map": "some_ids.pt", "speculative_use_rejection_sampling": True},
    "tree": EAGLE | {"speculative_eagle_topk": 2, "speculative_num_draft_tokens": 7},
    "standalone": CHAIN | {"speculative_algorithm": "STANDALONE", "speculative_draft_model_path": "target"},
}
ON_A_CPU = {"ranks": EAGLE | {"tp_size": 2}, "stages": EAGLE | {"pp_size": 2, "disable_overlap_schedule": True}}
ON_A_GPU = {
    "eager": EAGLE | {"disable_cuda_graph": True, "disable_overlap_schedule": True},
    "verify_graphs": EAGLE,
    "adaptive": EAGLE | {"speculative_adaptive": True},
    "ngram": {"speculative_algorithm": "NGRAM", "speculative_num_draft_tokens": 6},
}
KINDS = EVERYWHERE | (ON_A_CPU if ON_CPU else ON_A_GPU)
ENGINE = DEVICE_OPTIONS | {"sampling_backend": "trt_sampler", "max_total_tokens": 8192, "max_running_requests": 16}
ENGINE["enable_custom_logit_processor"] = True
ENGINE |= {"context_length": 512, "chunked_prefill_size": 16, "cuda_graph_bs_decode": [1, 4, 16]}

LENGTH = 1 + 3 * (STEPS + 1)
DRAWN = {"temperature": 1.5, "top_k": 12, "top_p": 0.9, "max_new_tokens": LENGTH, "ignore_eos": True}
EDITS = {"repetition_penalty": 1.3, "frequency_penalty": 0.4, "presence_penalty": 0.3}
EDITS["logit_bias"] = {"7": 9.0, "8": 8.5, "9": -1.0}
REPEATABLE = {
    "greedy": DRAWN | EDITS | {"temperature": 0},
    "seeded": DRAWN | {"sampling_seed": 1},
    "edited": DRAWN | EDITS | {"sampling_seed": -2},
    "held back": DRAWN | {"sampling_seed": 3, "min_new_tokens": 6, "logit_bias": {"0": 30}, "ignore_eos": False},
    "extras": DRAWN | {"sampling_seed": 4, "custom_params": {"typical_p": 0.6, "forced_token_ids": [5, 4, 3]}},
}
PATTERN = r"(yes|no), [0-9]{6}"
PROMPT = list(range(20, 40))  # two chunks
TOGETHER = {name: (PROMPT, settings) for name, settings in REPEATABLE.items()} | {
    "unseeded": (PROMPT, DRAWN | EDITS),
    "grammar": (PROMPT, DRAWN | {"regex": PATTERN, "ignore_eos": False, "max_new_tokens": 20}),
    "bad prompt": ([toy.POISON], DRAWN),
    "bad later": ([toy.DOOMED], DRAWN),
    "refused": (PROMPT, DRAWN | {"custom_params": {"dry_multiplier": 0.8}}),
}
# SGLang verifies in a graph only a batch without edits, and after a few rounds.
LONG = DRAWN | {"sampling_seed": 5, "max_new_tokens": LENGTH if ON_CPU else 100}
PROCESSED = REPEATABLE["edited"] | {"custom_params": {"token_ids": [7]}}
ALONE = {"processed": (PROMPT, PROCESSED), "long": (PROMPT, LONG), "bad alone": ([toy.DOOMED], DRAWN)}
CROWD = {f"crowd {index}": ([index], DRAWN | {"top_k": 3, "top_p": 1, "max_new_tokens": 200}) for index in range(48)}

pytestmark = [] if ON_CPU else pytest.mark.gpu


def processes(kind):
    return KINDS[kind].get("tp_size", 1) * KINDS[kind].get("pp_size", 1)


def generate(kind):
    """Keeps the last piece of each request's stream."""
    from sglang.srt.entrypoints.engine import Engine
    from sglang.srt.sampling.custom_logit_processor import DisallowedTokensLogitsProcessor

    os.environ["SGLANG_ENABLE_EAGLE_POST_VERIFY_CUDA_GRAPH"] = str(int(kind == "verify_graphs"))
    os.environ["SGLANG_ENABLE_PP_SPEC"] = str(int(kind == "stages"))
    toy.save(Path.cwd())

    async def stream(prompt, settings):
        options = {"return_logprob": True, "top_logprobs_num": 3, "stream": True}
        if settings is PROCESSED:
            options["custom_logit_processor"] = DisallowedTokensLogitsProcessor.to_str()
        pieces = await engine.async_generate(input_ids=prompt, sampling_params=dict(settings), **options)
        return [piece async for piece in pieces][-1]

    async def together(requests):
        return dict(zip(requests, await asyncio.gather(*(stream(*each) for each in requests.values())), strict=True))

    with Engine(model_path="target", **ENGINE | KINDS[kind]) as engine:
        replies = {}
        for requests in (TOGETHER, *({name: each} for name, each in ALONE.items()), {} if ON_CPU else CROWD):
            replies |= engine.loop.run_until_complete(together(requests))
        Path("replies").write_bytes(pickle.dumps(replies))


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """From a kind of engine to its replies and its log. On a GPU the engines run side by side."""
    running = {}

    def start(kind):
        folder = tmp_path_factory.mktemp(kind)
        running[kind] = folder, stack.enter_context(started(generate, folder, kind, ranks=processes(kind)))

    def finish(kind):
        if kind not in running:
            start(kind)
        folder, process = running[kind]
        process.join(400)
        log = (folder / "log").read_text()
        if not (folder / "replies").exists():
            pytest.fail(log[-3000:], pytrace=False)
        return pickle.loads((folder / "replies").read_bytes()), log

    with contextlib.ExitStack() as stack:
        for kind in () if ON_CPU else KINDS:
            start(kind)
        yield finish


@pytest.mark.parametrize("kind", KINDS)
def test_greedy_and_seeded_requests_get_the_tokens_and_logprobs_of_plain_decoding(run, kind):
    replies, log = run(kind)
    for name, settings in (REPEATABLE | {"long": LONG}).items():
        (tokens, logprobs), info = toy.decode(PROMPT, settings), replies[name]["meta_info"]
        assert replies[name]["output_ids"] == tokens, name
        steps = zip(tokens, logprobs, info["output_token_logprobs"], info["output_top_logprobs"], strict=True)
        for token, row, own, top in list(steps)[3 * (name == "extras") :]:  # a forced token is certain
            expected = [float(row[token]), *row.topk(3).values.tolist()]
            assert [each[0] for each in (own, *top)] == pytest.approx(expected, abs=1e-4), name
            assert row[[id_ for _, id_, _ in top]].tolist() == pytest.approx(expected[1:], abs=1e-4), name
    assert "sampling_seed is ignored" not in log
    assert ("Captured the EAGLE post-verify graphs" in log) == (kind == "verify_graphs")


@pytest.mark.parametrize("kind", KINDS)
def test_an_unseeded_request_continues_from_its_own_tokens(run, kind):
    """Each rank embeds the tokens that it drew, so a difference between them would spoil the logprobs that follow."""
    reply = run(kind)[0]["unseeded"]
    tokens = reply["output_ids"]
    rows = [toy.edited_row(EDITS, tokens[:at], (PROMPT + tokens[:at])[-1]) for at in range(LENGTH)]
    expected = (torch.stack(rows) / DRAWN["temperature"]).log_softmax(1)[range(LENGTH), tokens].tolist()
    assert [each[0] for each in reply["meta_info"]["output_token_logprobs"]] == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("kind", KINDS)
def test_a_custom_logit_processor_acts_after_the_edits(run, kind):
    without_7 = REPEATABLE["edited"] | {"logit_bias": EDITS["logit_bias"] | {"7": -math.inf}}
    assert run(kind)[0]["processed"]["output_ids"] == toy.decode(PROMPT, without_7)[0]


@pytest.mark.parametrize("kind", KINDS)
def test_a_grammar_holds(run, kind):
    assert re.fullmatch(PATTERN, run(kind)[0]["grammar"]["text"])


@pytest.mark.parametrize("kind", KINDS)
def test_a_bad_row_or_setting_ends_its_request_with_an_error(run, kind):
    replies, log = run(kind)
    for name in ("bad prompt", "bad later", "bad alone"):
        tokens, info = replies[name]["output_ids"], replies[name]["meta_info"]
        assert (info["finish_reason"]["type"], info["finish_reason"]["status_code"]) == ("abort", 500)
        assert "NaN" in info["finish_reason"]["message"]
        assert tokens == list(range(toy.DOOMED + 1, toy.VOCAB))[: len(tokens)]
        assert f"trt_sampler aborts request {info['id']}" in log
    reason = replies["refused"]["meta_info"]["finish_reason"]
    assert (reason["status_code"], "dry_multiplier reads the request's tokens" in reason["message"]) == (400, True)


@pytest.mark.parametrize("kind", [kind for kind in KINDS if "speculative_algorithm" in KINDS[kind]])
def test_drafts_stand_and_the_log_says_who_draws_them(run, kind):
    replies, log = run(kind)
    infos = [reply["meta_info"] for reply in replies.values() if reply["meta_info"]["finish_reason"]["type"] != "abort"]
    assert sum(info["spec_verify_ct"] for info in infos) < 0.95 * sum(info["completion_tokens"] - 1 for info in infos)
    words = "It verifies the drafts. SGLang draws" if kind in ("tree", "ngram") else "It draws the drafts and verifies"
    assert len(re.findall(f"trt_sampler is active in SGLang .* {words}", log)) == processes(kind)


def test_every_draft_of_a_perfect_drafter_stands_under_any_settings(run):
    """A draft would often fall if it were drawn without a setting, for another position, or on other noise."""
    replies, _ = run("standalone")
    for name in ("greedy", "seeded", "edited", "extras", "unseeded"):
        assert replies[name]["meta_info"]["spec_verify_ct"] == (LENGTH - 1) / (STEPS + 1), name


@pytest.mark.skipif(ON_CPU, reason="the reference is too slow for so many tokens")
@pytest.mark.parametrize("kind", KINDS)
def test_unseeded_tokens_follow_the_targets_distribution(run, kind):
    replies, _ = run(kind)
    texts = torch.tensor([prompt + replies[name]["output_ids"] for name, (prompt, _) in CROWD.items()])
    best = toy.TABLE[texts[:, :-1].flatten()].sort(descending=True, stable=True)
    drawn = (best.indices[:, :3] == texts[:, 1:].reshape(-1, 1)).sum(0)
    expected = (best.values[:, :3] / DRAWN["temperature"]).softmax(1).sum(0)
    assert drawn.sum() == texts[:, 1:].numel()
    assert (drawn - expected).abs().max() < 2.5 * math.sqrt(drawn.sum())  # five standard deviations at least
