"""Gives the same requests and logits to SGLang's own `Sampler` and to ours. It needs no model."""

import dataclasses
import logging
import math
import random
from contextlib import nullcontext
from typing import NamedTuple

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests.cases import make_logits
from tests.engines.sglang_in_process import VOCAB, admit, make_request, scheduler_process
from tests.support import add, make_sampler, no_sync, step
from trt_sampler.backends.reference import engine as reference_engine
from trt_sampler.engine import EngineSampler

# isort: split
from sglang.srt.layers import sampler as sglang_sampler
from sglang.srt.layers.logits_processor import LogitsProcessorOutput, SamplingMaskStatus
from sglang.srt.managers.scheduler_components.batch_result_processor import SchedulerBatchResultProcessor
from sglang.srt.runtime_context import get_exec

UNDERFLOW = -80  # SGLang takes the logarithm of fp32 probabilities, which soon end below this


class Row(NamedTuple):
    """What one request gets from a step. `top` maps ids to logprobs, the best first."""

    token: int
    logprob: float | None
    top: dict
    named: list
    kept_ids: list | None
    kept_logprobs: list | None
    kept_status: int | None


@pytest.fixture(scope="module")
def start(tmp_path_factory):
    with scheduler_process(tmp_path_factory.mktemp("sglang")) as start:
        yield start


@pytest.fixture
def ours(start, device):
    start(device, random_seed=0)
    return sglang_sampler.create_sampler()


def run(sampler, requests, logits, device, *, info=None, logprobs=True, position=0):
    """One step, read as the scheduler reads it."""
    info = info or admit(requests, device)
    output = LogitsProcessorOutput(next_token_logits=logits.to(device, copy=True))
    nums_top = [request.logprob.top_logprobs_num for request in requests]
    named = [request.logprob.token_ids_logprob for request in requests]
    positions = torch.full((len(requests),), position, device=device)
    tokens = sampler(output, info, logprobs, nums_top, named, positions).tolist()
    SchedulerBatchResultProcessor.materialize_sampling_mask_output(requests, output)

    def item(rows, index, wanted=True):
        value = rows[index] if wanted and rows is not None else None
        return value.tolist() if hasattr(value, "tolist") else value

    return [
        Row(
            token,
            item(output.next_token_logprobs, index),
            dict(
                zip(
                    item(output.next_token_top_logprobs_idx, index, nums_top[index]) or [],
                    item(output.next_token_top_logprobs_val, index, nums_top[index]) or [],
                    strict=True,
                )
            ),
            item(output.next_token_token_ids_logprobs_val, index, named[index]) or [],
            item(output.next_token_sampling_mask_idx, index),
            item(output.next_token_sampling_logprobs, index),
            item(output.next_token_sampling_mask_status, index),
        )
        for index, token in enumerate(tokens)
    ]


def run_stock(settings, logits, device, named):
    """With every row's kept set, and without seeds, since no token of SGLang's is compared with ours."""
    requests = [
        make_request(**{**each, "mask": "support", "named": ids}) for each, ids in zip(settings, named, strict=True)
    ]
    info = admit(requests, device)
    top_ps = info.top_ps.where(info.top_ps < 1, 2)  # or top_p=1 cuts the tail wherever an fp32 sum rounds to above 1
    info = dataclasses.replace(info, sampling_seeds=None, top_ps=top_ps)
    with get_exec().kernel.override(sampling_backend="pytorch"):
        return run(sglang_sampler.Sampler(), requests, logits, device, info=info)


def between_tokens(top_p, row, temperature):
    """Moves top-p away from the mass of any set of best tokens, where rounding would decide."""
    mass = (row.double() / (temperature or 1)).softmax(0).sort(descending=True).values.cumsum(0)
    last = int((mass < top_p).sum())
    return float(mass[last] + (mass[last - 1] if last else 0)) / 2


def random_settings(rng, row, *, temperatures=(0.5, 0.8, 1.0, 1.7), top_ks=(-1, 2, 50, 700), tops=(0, 5), named=0.0):
    settings = {"temperature": rng.choice(temperatures), "top_k": rng.choice(top_ks), "top": rng.choice(tops)}
    if rng.random() < 0.6:
        settings["top_p"] = between_tokens(rng.uniform(0.2, 0.97), row, settings["temperature"])
    if rng.random() < 0.3:
        settings["min_p"] = rng.uniform(0.001, 0.3)
    if rng.random() < 0.2:
        settings["sampling_seed"] = rng.randrange(-(2**63), 2**63)
    if rng.random() < named:
        settings["named"] = rng.choices(range(VOCAB), k=rng.randint(1, 6))
    if settings["top_k"] != -1:
        settings["mask"] = rng.choice([None, "selected", "support"])
    return settings


def near(logprobs):
    return pytest.approx([max(value, UNDERFLOW) for value in logprobs], abs=1e-4)


def assert_same_ranking(ids, logprobs, expected_ids, expected_logprobs):
    """Tokens whose logprobs all but tie may change places."""
    assert [max(value, UNDERFLOW) for value in logprobs] == near(expected_logprobs)
    found = {id_: value for id_, value in zip(ids, logprobs, strict=True) if value > UNDERFLOW}
    expected = {id_: value for id_, value in zip(expected_ids, expected_logprobs, strict=True) if value > UNDERFLOW}
    assert found == pytest.approx(expected, abs=1e-4)


def assert_agrees_with_stock(sampler, settings, logits, device):
    rows = run(sampler, [make_request(**each) for each in settings], logits, device)
    named = [[row.token, *each.get("named", [])] for row, each in zip(rows, settings, strict=True)]
    for each, row, stock in zip(settings, rows, run_stock(settings, logits, device, named), strict=True):
        assert row.token in stock.kept_ids, each
        assert all(map(math.isfinite, [row.logprob, *row.named, *row.top.values()]))
        assert [max(value, UNDERFLOW) for value in (row.logprob, *row.named)] == near(stock.named), each
        assert_same_ranking(row.top, row.top.values(), stock.top, stock.top.values())
        if each.get("mask") == "support":
            assert_same_ranking(row.kept_ids, row.kept_logprobs, stock.kept_ids, stock.kept_logprobs)
        elif each.get("mask") == "selected":
            assert sorted(row.kept_ids) == sorted(stock.kept_ids), each
            assert row.kept_logprobs == near([stock.kept_logprobs[stock.kept_ids.index(row.token)]]), each


BATCHES = {
    "sampled": {},
    "all greedy": {"temperatures": (0, 0.5), "top_ks": (1,)},
    "some greedy": {"temperatures": (0, 0.5, 1.3), "top_ks": (1, 20, -1)},
    "no top logprobs": {"tops": (0,)},
    "uneven top logprobs": {"tops": (0, 1, 7, 60)},
    "very many top logprobs": {"tops": (3, 2500)},
    "named ids": {"named": 0.5},
    "very large kept sets": {"top_ks": (1, 5, 2900, 4096), "temperatures": (0.8, 3.0)},
}


@pytest.mark.parametrize("original", [False, True], ids=["tempered", "original"])
@pytest.mark.parametrize("pattern", ["real", "mostly_banned"])
@pytest.mark.parametrize("kind", BATCHES)
def test_random_requests_get_sglangs_kept_sets_and_logprobs(start, device, monkeypatch, kind, pattern, original):
    monkeypatch.setattr(sglang_sampler, "SGLANG_RETURN_ORIGINAL_LOGPROB", original)
    start(device, random_seed=0)
    sampler, rng = sglang_sampler.create_sampler(), random.Random(kind + pattern)
    for seed, size in enumerate((1, 7, 24)):
        logits = make_logits(pattern, size, VOCAB, seed=seed)
        settings = [random_settings(rng, row, **BATCHES[kind]) for row in logits]
        assert_agrees_with_stock(sampler, settings, logits, device)


def test_deterministic_mode_gives_the_bits_of_sglangs_logprobs(start, device):
    start(device, enable_deterministic_inference=True, attention_backend="triton")
    logits, settings = make_logits("real", 3, VOCAB), [{"temperature": 0.7, "top_k": 40, "top": 5}] * 3
    rows = run(sglang_sampler.create_sampler(), [make_request(**each) for each in settings], logits, device)
    expected = run_stock(settings, logits, device, [[row.token] for row in rows])
    assert [([row.logprob], row.top) for row in rows] == [(row.named, row.top) for row in expected]


def test_unseeded_rows_follow_sglangs_distribution_with_fresh_noise(ours, device):
    logits, settings = make_logits("real", 1, VOCAB), {"temperature": 1.5, "top_k": 6, "top_p": 0.9}
    (stock,) = run_stock([settings], logits, device, [None])
    requests = [make_request(**settings) for _ in range(100)]
    info = admit(requests, device)
    rows = [run(ours, requests, logits.expand(100, -1), device, info=info, logprobs=False) for _ in range(10)]
    steps = [[row.token for row in each] for each in rows]
    assert len(set(map(tuple, steps))) == len(steps)
    shares = [sum(tokens.count(id_) for tokens in steps) / 1000 for id_ in stock.kept_ids]
    assert shares == pytest.approx([math.exp(value) for value in stock.kept_logprobs], abs=0.05)


def test_the_servers_seed_repeats_unseeded_draws(start, device):
    def tokens(seed):
        start(device, random_seed=seed)
        requests = [make_request() for _ in range(8)]
        return [row.token for row in run(sglang_sampler.create_sampler(), requests, torch.zeros(8, VOCAB), device)]

    assert tokens(1) == tokens(1) != tokens(2)


@pytest.mark.parametrize(
    "neighbour",
    [None, {}, {"temperature": 0}, {"top": 2500}, {"named": [3]}, {"top_k": 3000, "mask": "support"}, {"min_p": 0.1}],
    ids=str,
)
def test_a_seeded_request_draws_the_tokens_of_a_torch_sampler_in_any_batch(ours, device, neighbour):
    settings = {"temperature": 2.0, "top_k": 200, "top_p": 0.9}
    own = make_sampler(VOCAB, device)
    expected = add(own, [1, 2, 3], seed=11, top_p_base="row", max_tokens=6, **settings)
    requests = [*([] if neighbour is None else [make_request(**neighbour)]), make_request(sampling_seed=11, **settings)]
    tokens = []
    for index in range(6):
        logits = make_logits("real", len(requests), VOCAB, seed=index)
        step(own, [expected], logits[-1:])
        tokens.append(run(ours, requests, logits, device, position=2 + index)[-1].token)
    assert tokens == list(expected.outputs[0].token_ids)


@pytest.mark.parametrize("top_k", [50, 3000])
def test_a_row_too_cold_to_sample_keeps_only_its_token(ours, device, top_k):
    logits = make_logits("real", 1, VOCAB)
    (row,) = run(ours, [make_request(temperature=1e-5, top_k=top_k, mask="support")], logits, device)
    assert (row.token, row.kept_ids, row.kept_logprobs) == (logits.argmax(), [row.token], [0])


def test_a_tie_at_the_cutoff_keeps_the_lowest_ids(ours, device):
    (row,) = run(ours, [make_request(top_k=4, mask="selected")], torch.zeros(1, VOCAB), device)
    assert (row.kept_ids, row.kept_logprobs) == ([0, 1, 2, 3], near([math.log(1 / 4)]))


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
def test_a_bad_row_gets_token_0_and_a_warning_and_harms_no_other(ours, device, caplog, value):
    requests = [make_request(top_k=9, sampling_seed=seed, top=3, mask="support") for seed in range(3)]
    logits = make_logits("real", 3, VOCAB)
    before = run(ours, requests, logits, device)
    logits[1] = value
    with caplog.at_level(logging.WARNING):
        for _ in range(4):
            first, bad, last = run(ours, requests, logits, device)
    assert [first, last] == before[::2]
    assert (bad.token, bad.kept_status) == (0, SamplingMaskStatus.INVALID)
    assert all(map(math.isfinite, [bad.logprob, *bad.top.values()]))
    assert caplog.text.count("trt_sampler gave token 0 to 1 row(s)") == caplog.text.count("gave token 0") == 1


def test_an_idle_rank_gets_no_tokens(ours, device):
    assert run(ours, [], torch.zeros(0, VOCAB), device, logprobs=False) == []


@pytest.mark.parametrize("width", [VOCAB - 100, VOCAB + 100])
def test_every_column_of_a_head_with_another_width_can_be_drawn(ours, device, width):
    (row,) = run(ours, [make_request(temperature=0)], torch.arange(float(width))[None], device)
    assert row.token == width - 1


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = set()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.names.add(function.overloadpacket.__name__)
        return function(*args, **(kwargs or {}))


@pytest.mark.parametrize("settings", [{"temperature": 0}, {"top_k": 50, "top_p": 0.9}, {"sampling_seed": 1}], ids=str)
def test_a_running_batch_is_bound_once_and_costs_only_the_launch(ours, device, monkeypatch, settings):
    bound, bind = [], EngineSampler.bind
    monkeypatch.setattr(EngineSampler, "bind", lambda *args: bound.append(args) or bind(*args))
    monkeypatch.setattr(reference_engine, "serve", lambda *args: None)  # the CPU's launch is made of torch ops
    info = admit([make_request(**settings), make_request(**settings)], device)
    output = LogitsProcessorOutput(next_token_logits=torch.zeros(2, VOCAB, device=device))
    positions = torch.tensor([4, 9], device=device)
    with no_sync() if device == "cuda" else nullcontext(), Operations() as operations:
        for _ in range(3):
            ours(output, info.copy_for_forward(), False, None, None, positions)
    assert len(bound) == 1
    assert operations.names == {"empty", "view"}
