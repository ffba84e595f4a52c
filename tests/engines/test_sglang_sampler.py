"""Gives the same requests, drafts and logits to SGLang's own sampling pipeline and to ours. It needs no model."""

import dataclasses
import math
import random
from contextlib import nullcontext
from typing import NamedTuple

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests.cases import make_logits
from tests.engines.sglang_in_process import VOCAB, installed, make_request, scheduler_process
from tests.support import add, make_sampler, no_sync, step
from trt_sampler.backends.reference import engine as reference_engine
from trt_sampler.integrations.sglang.self_check import admit, sample, verify

# isort: split
from sglang.srt.layers import sampler as sglang_sampler
from sglang.srt.managers.scheduler_components.batch_result_processor import SchedulerBatchResultProcessor
from sglang.srt.runtime_context import get_exec
from sglang.srt.sampling.penalties import PenaltyRows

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
def engine(start, device):
    start(device, random_seed=0, speculative_algorithm="NGRAM")
    return installed()


def run(engine, settings, logits, *, as_stock=False):
    """One step of new requests, read as the scheduler reads it. SGLang's own code gets no seed."""
    requests = [make_request(**each) for each in settings]
    batch = admit(requests, engine.pool)
    info, nums_top, named = batch.sampling_info, batch.top_logprobs_nums, batch.token_ids_logprobs
    if as_stock:
        top_ps = info.top_ps.where(info.top_ps < 1, 2)  # or top_p=1 cuts the tail wherever a sum rounds to above 1
        batch.sampling_info = dataclasses.replace(info, sampling_seeds=None, top_ps=top_ps)
    with get_exec().kernel.override(sampling_backend="pytorch"):
        tokens, output = sample(engine.theirs if as_stock else engine.ours, batch, logits.to(batch.device, copy=True))
    SchedulerBatchResultProcessor.materialize_sampling_mask_output(requests, output)
    for request in requests:
        engine.pool.release(request)
        request.finish_outside_step(True)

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
        for index, token in enumerate(tokens.tolist())
    ]


def run_stock(engine, settings, logits, named):
    """With every row's kept set."""
    settings = [{**each, "mask": "support", "named": ids} for each, ids in zip(settings, named, strict=True)]
    return run(engine, settings, logits, as_stock=True)


def between_tokens(top_p, row, temperature):
    """Moves top-p away from the mass of any set of best tokens, where rounding would decide."""
    mass = (row.double() / (temperature or 1)).softmax(0).sort(descending=True).values.cumsum(0)
    last = int((mass < top_p).sum())
    return float(mass[last] + (mass[last - 1] if last else 0)) / 2


def random_edits(rng, row):
    """They fall on the row's best tokens, and often on the same ones."""
    best = row.topk(6).indices.tolist()
    edits = {
        "repetition_penalty": rng.choice([0.7, 1.4]),
        "frequency_penalty": rng.uniform(-1, 2),
        "presence_penalty": rng.uniform(-1, 2),
        "logit_bias": {str(id_): rng.uniform(-3, 3) for id_ in rng.sample(best, 3)},
        "min_new_tokens": rng.randint(3, 7),
    }
    chosen = {name: value for name, value in edits.items() if rng.random() < 0.6}
    return chosen | {"output": rng.choices(best, k=4), "stop_token_ids": best[:1]}


def random_settings(
    rng,
    row,
    *,
    temperatures=(0.5, 0.8, 1.0, 1.7),
    top_ks=(-1, 2, 50, 700),
    tops=(0, 5),
    named=0.0,
    masks=True,
    edits=0.0,
):
    settings = {"temperature": rng.choice(temperatures), "top_k": rng.choice(top_ks), "top": rng.choice(tops)}
    if rng.random() < edits:
        settings |= random_edits(rng, row)
    elif rng.random() < 0.6:
        settings["top_p"] = between_tokens(rng.uniform(0.2, 0.97), row, settings["temperature"])
    if rng.random() < 0.3:
        settings["min_p"] = rng.uniform(0.001, 0.3)
    if rng.random() < 0.2:
        settings["sampling_seed"] = rng.randrange(-(2**63), 2**63)
    if rng.random() < named:
        settings["named"] = rng.choices(range(VOCAB), k=rng.randint(1, 6))
    if masks and settings["top_k"] != -1:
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


def assert_agrees_with_stock(engine, settings, logits):
    rows = run(engine, settings, logits)
    named = [[row.token, *each.get("named", [])] for row, each in zip(rows, settings, strict=True)]
    for each, row, stock in zip(settings, rows, run_stock(engine, settings, logits, named), strict=True):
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
    "edits": {"edits": 0.7, "masks": False, "temperatures": (0, 0.6, 1.5)},
    "edits and kept sets": {"edits": 0.7},
    "edits and named ids": {"edits": 0.7, "masks": False, "named": 0.5},
}


@pytest.mark.parametrize("original", [False, True], ids=["tempered", "original"])
@pytest.mark.parametrize("kind", BATCHES)
def test_random_requests_get_sglangs_kept_sets_and_logprobs(start, device, monkeypatch, kind, original):
    monkeypatch.setattr(sglang_sampler, "SGLANG_RETURN_ORIGINAL_LOGPROB", original)
    start(device, random_seed=0)
    engine, rng = installed(), random.Random(kind)
    for pattern, size in (("real", 1), ("real", 16), ("real" if "edits" in kind else "mostly_banned", 7)):
        logits = make_logits(pattern, size, VOCAB, seed=size)
        assert_agrees_with_stock(engine, [random_settings(rng, row, **BATCHES[kind]) for row in logits], logits)


def test_penalties_and_biases_take_none_of_sglangs_passes_and_follow_its_table_as_it_grows(engine, monkeypatch):
    monkeypatch.setattr(PenaltyRows, "apply", None)
    settings = {"temperature": 0, "presence_penalty": 2, "logit_bias": {"5": 1.5}, "output": [2]}
    logits = torch.zeros(1, VOCAB).index_copy_(1, torch.arange(4), torch.tensor([[1.0, 1.2, 1.9, 1.7]]))
    batch, tokens = admit([make_request(**settings)], engine.pool), []
    for _ in range(4):
        tokens += sample(engine.ours, batch, logits.to(batch.device))[0].tolist()
        engine.pool.penalty_state_pool.alloc([make_request(**settings) for _ in range(3)])
    assert tokens == [3, 5, 1, 0]


def test_a_bias_too_long_for_the_launch_still_holds(start, device, monkeypatch):
    monkeypatch.setattr("trt_sampler.integrations.sglang.slots._MAX_LIST_IDS", 8)
    start(device)
    settings = [{"temperature": 0, "logit_bias": {str(id_): id_ for id_ in range(size)}} for size in (9, 8)]
    assert [row.token for row in run(installed(), settings, torch.zeros(2, VOCAB))] == [8, 7]


def random_tree(rng, settings, width, is_chain):
    """Its logits have four good tokens, so that many drafts stand. Siblings differ, as SGLang's do."""
    tokens, parents = [settings["output"][-1]], [-1]
    while (row := len(tokens)) < width:
        token, parent = rng.randrange(4), row - 1 if is_chain else rng.randrange(row)
        if (token, parent) not in zip(tokens, parents, strict=True):
            tokens.append(token), parents.append(parent)
    return tokens, parents


@pytest.mark.parametrize("wanted", [{"tops": (0, 3)}, {"tops": (1, 4)}, {"named": 0.5}], ids=str)
@pytest.mark.parametrize(("width", "is_chain"), [(1, True), (4, True), (9, False)])
def test_the_same_trees_give_sglangs_paths_logprobs_and_counts(engine, width, is_chain, wanted):
    rng, size = random.Random(width), 16
    logits = torch.randn(size * width, VOCAB, generator=torch.Generator().manual_seed(width))
    logits[:, :4] += 9
    greedy = {"temperatures": (0,), "top_ks": (-1,), "masks": False, "edits": 1, **wanted}
    settings = [random_settings(rng, row, **greedy) | {"presence_penalty": 0.1} for row in logits[::width]]
    trees = [random_tree(rng, each, width, is_chain) for each in settings]

    def answer(pipeline):
        requests = [make_request(**each) for each in settings]
        batch = admit(requests, engine.pool)
        accept, output = verify(pipeline, batch, logits.to(batch.device, copy=True), trees)
        assert accept.tokens.dtype == accept.accept_index.dtype == accept.accept_lens.dtype == torch.int32
        assert pipeline is engine.theirs or accept.tokens.min() >= 0  # the drafter reads them all
        stands = accept.accept_index >= 0
        found = [accept.accept_lens, accept.accept_index, accept.accept_tokens()[stands]]
        found += [output.next_token_logprobs[stands]]
        for place in stands.flatten().nonzero().flatten().tolist():
            if settings[place // width]["top"]:
                found += [output.next_token_top_logprobs_val[place], output.next_token_top_logprobs_idx[place]]
            if "named" in settings[place // width]:
                found += [output.next_token_token_ids_logprobs_val[place]]
        counts = engine.pool.penalty_state_pool.tables.counts
        return [*found, counts[[request.penalty_index for request in requests]]]

    ours = answer(engine.ours)
    torch.testing.assert_close(ours, answer(engine.theirs), atol=1e-4, rtol=0)
    assert width == 1 or ours[0].max() > 1


def test_deterministic_mode_gives_the_bits_of_sglangs_logprobs_and_seeds_every_request(start, device):
    start(device, enable_deterministic_inference=True, attention_backend="triton")
    engine, logits = installed(), make_logits("real", 3, VOCAB)
    settings = [{"temperature": 2.7, "top_k": 40, "top": 5, "presence_penalty": 1, "output": [3]}] * 3
    rows = run(engine, settings, logits)
    expected = run_stock(engine, settings, logits, [[row.token] for row in rows])
    assert [([row.logprob], row.top) for row in rows] == [(row.named, row.top) for row in expected]
    assert rows == run(engine, [each | {"sampling_seed": 42} for each in settings], logits)


def test_unseeded_requests_follow_sglangs_distribution_with_fresh_noise(engine):
    logits, settings = make_logits("real", 1, VOCAB), {"temperature": 1.5, "top_k": 6, "top_p": 0.9}
    (stock,) = run_stock(engine, [settings], logits, [None])
    batches = [run(engine, [settings | {"logprobs": False}] * 100, logits.expand(100, -1)) for _ in range(6)]
    steps = [[row.token for row in each] for each in batches]
    assert len(set(map(tuple, steps))) == len(steps)
    shares = [sum(tokens.count(id_) for tokens in steps) / 600 for id_ in stock.kept_ids]
    assert shares == pytest.approx([math.exp(value) for value in stock.kept_logprobs], abs=0.06)


def test_the_servers_seed_repeats_unseeded_draws(start, device):
    def tokens(seed):
        start(device, random_seed=seed)
        return [row.token for row in run(installed(), [{}] * 8, torch.zeros(8, VOCAB))]

    assert tokens(1) == tokens(1) != tokens(2)


@pytest.mark.parametrize(
    "neighbour", [None, {"temperature": 0}, {"top": 2500}, {"top_k": 3000, "mask": "support"}], ids=str
)
def test_a_seeded_request_draws_the_tokens_of_a_torch_sampler_in_any_batch(engine, device, neighbour):
    settings = {"temperature": 2.0, "top_k": 200, "top_p": 0.9, "presence_penalty": 1.0}
    own, tokens = make_sampler(VOCAB, device), []
    expected = add(own, [1], seed=11, top_p_base="row", max_tokens=6, **settings)
    for index in range(6):
        batch = [*([] if neighbour is None else [neighbour]), settings | {"sampling_seed": 11, "output": tokens}]
        logits = make_logits("real", len(batch), VOCAB, seed=index // 3)
        step(own, [expected], logits[-1:])
        tokens.append(run(engine, batch, logits)[-1].token)
    assert tokens == list(expected.outputs[0].token_ids)


@pytest.mark.parametrize("top_k", [50, 3000])
def test_a_row_too_cold_to_sample_keeps_only_its_token(engine, top_k):
    logits = make_logits("real", 1, VOCAB)
    (row,) = run(engine, [{"temperature": 1e-5, "top_k": top_k, "mask": "support"}], logits)
    assert (row.token, row.kept_ids, row.kept_logprobs) == (logits.argmax(), [row.token], [0])


def test_a_tie_at_the_cutoff_keeps_the_lowest_ids(engine):
    (row,) = run(engine, [{"top_k": 4, "mask": "selected"}], torch.zeros(1, VOCAB))
    assert (row.kept_ids, row.kept_logprobs) == ([0, 1, 2, 3], near([math.log(1 / 4)]))


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
def test_a_bad_row_has_an_error_and_harms_no_other(engine, value):
    settings = [{"top_k": 9, "sampling_seed": seed, "top": 3, "mask": "support"} for seed in range(3)]
    logits = make_logits("real", 3, VOCAB)
    before = run(engine, settings, logits)
    logits[1] = value
    assert run(engine, settings, logits)[::2] == before[::2]
    assert [error > 0 for error in engine.ours.errors.tolist()] == [False, True, False]


def test_a_slot_forgets_the_extra_settings_of_its_last_request(engine):
    logits, forced = torch.arange(float(VOCAB))[None], {"custom_params": {"forced_token_ids": [7], "other": 1}}
    tokens = [run(engine, [{"temperature": 0, **extras}], logits)[0].token for extras in (forced, {})]
    assert tokens == [7, VOCAB - 1]


@pytest.mark.parametrize("width", [VOCAB - 100, VOCAB + 100])
def test_every_column_of_a_head_with_another_width_can_be_drawn(engine, width):
    (row,) = run(engine, [{"temperature": 0}], torch.arange(float(width))[None])
    assert row.token == width - 1


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = set()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if not function.is_view:
            self.names.add(function.overloadpacket.__name__)
        return function(*args, **(kwargs or {}))


def test_a_running_batch_with_a_bias_and_logprobs_costs_only_the_launch(engine, device, monkeypatch):
    batch = admit([make_request(top=5, top_p=0.9, logit_bias={"1": 2}) for _ in range(2)], engine.pool)
    logits = torch.zeros(2, VOCAB, device=device)
    monkeypatch.setattr(reference_engine, "serve", lambda *args: None)  # the CPU's launch is made of torch ops
    sample(engine.ours, batch, logits)
    with no_sync() if device == "cuda" else nullcontext(), Operations() as operations:
        _, output = sample(engine.ours, batch, logits)
    assert operations.names <= {"empty", "empty_strided"}
    assert output.next_token_logprobs.is_contiguous()
    assert output.next_token_top_logprobs_val.is_contiguous()
