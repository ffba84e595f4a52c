"""Top-n-sigma, typical, epsilon, eta and XTC, and the two settings that change how the filters combine."""

import math
import random

import numpy as np
import pytest
import torch

from tests.sampler.helpers import INF, NAN, assert_probs, count_draws, final_probs, random_logits
from tests.statistics import assert_follows
from tests.support import add, make_sampler, step
from trt_sampler import SamplingParams, sample_logits
from trt_sampler.explain import explain

PROBS = np.array([0.4, 0.3, 0.2, 0.07, 0.03])
ROW = torch.tensor(PROBS).log().float()
EXAMPLES = [
    ({"top_n_sigma": 1}, [0, 1, 2]),
    ({"top_n_sigma": 0}, [0]),
    ({"typical_p": 0.45}, [1, 2]),
    ({"typical_p": 0}, [1]),
    ({"epsilon_cutoff": 0.1}, [0, 1, 2]),
    ({"epsilon_cutoff": 1}, [0]),
    ({"eta_cutoff": 0.1}, [0, 1, 2]),
    ({"eta_cutoff": 0.5}, [0, 1, 2]),  # the entropy lowers the cutoff to .185
    ({"xtc_probability": 1}, [2, 3, 4]),
    ({"xtc_probability": 1, "xtc_threshold": 0.35}, [0, 1, 2, 3, 4]),
    ({"xtc_probability": 1, "xtc_threshold": 0}, [4]),
    ({"top_k": 3, "top_p": 0.75, "top_p_base": "row"}, [0, 1, 2]),
    ({"top_k": 3, "top_p": 0.75, "top_p_base": "top_k"}, [0, 1]),
    ({"top_k": 3, "top_p": 0.75}, [0, 1]),
    ({"min_p": 0.4, "top_p": 0.75, "top_p_base": "top_k"}, [0, 1, 2]),
    ({"top_n_sigma": 1, "top_p": 0.75, "top_p_base": "top_k"}, [0, 1]),
    ({"top_n_sigma": 1, "top_p": 0.75, "top_p_base": "row"}, [0, 1, 2]),
    ({"top_k": 2, "epsilon_cutoff": 0.35}, [0, 1]),  # the second has .43 of what top-k left
    ({"typical_p": 0.45, "epsilon_cutoff": 0.5}, [1]),  # the best is that of what typical left
    ({"typical_p": 0.45, "xtc_probability": 1}, [2]),
    ({"temperature": 0.25, "min_p": 0.4}, [0]),
    ({"temperature": 0.25, "min_p": 0.4, "temperature_last": True}, [0, 1, 2]),
    ({"temperature": 4, "typical_p": 0.45, "temperature_last": True}, [1, 2]),
]
FILTERS = {"top_n_sigma": 1.0, "typical_p": 0.5, "epsilon_cutoff": 0.3, "eta_cutoff": 0.3, "xtc_probability": 1.0}


def within(ids, weights):
    kept = np.zeros(len(weights))
    kept[ids] = np.asarray(weights)[ids]
    return kept / kept.sum()


def kept_ids(device, row, **params):
    return final_probs(device, row, **params).nonzero()[0].tolist()


def one_step(device, row, **params):
    sampler = make_sampler(len(row), device)
    request = add(sampler, seed=0, **params)
    step(sampler, [request], torch.as_tensor(row)[None].float())
    return request.outputs[0]


@pytest.mark.parametrize(("params", "ids"), EXAMPLES, ids=str)
def test_an_example_keeps_its_tokens(device, params, ids):
    assert_probs(final_probs(device, ROW, **params), within(ids, PROBS ** (1 / params.get("temperature", 1))))


def by_definition(row, temperature, temperature_last=False, **params):
    """The kept ids, from the manual's rules alone. None if rounding could decide one."""
    row, ids, margins = row.double().numpy(), np.argsort(-row.numpy(), kind="stable"), []
    ids = ids[np.isfinite(row[ids])]
    weights = np.exp((row - row.max()) / (1 if temperature_last else temperature))

    def reaches(values, limit):
        margins.append(np.abs(values / limit - 1).min())
        return values >= limit

    def shares():
        p = weights[ids] / weights[ids].sum()
        return p, -(p * np.log(p)).sum()

    bases = {"row": weights.sum()}
    if "top_n_sigma" in params:
        ids = ids[~reaches(row.max() - row[ids], params["top_n_sigma"] * row[ids].std())]
    ids = ids[: params.get("top_k")]
    bases["top_k"] = weights[ids].sum()
    if "min_p" in params:
        ids = ids[reaches(weights[ids], params["min_p"])]
    if "top_p" in params:
        total = bases.get(params.get("top_p_base"), weights[ids].sum())
        ids = ids[: 1 + (~reaches(weights[ids].cumsum() / total, params["top_p"])).sum()]
    if "typical_p" in params:
        p, entropy = shares()
        distances = np.abs(-np.log(p) - entropy)
        order = distances.argsort()
        edge = distances[order[(~reaches(p[order].cumsum(), params["typical_p"])).sum()]]
        margins.append(np.abs(distances - edge)[distances != edge].min(initial=1))
        ids = ids[distances <= edge]
    for name in ("epsilon_cutoff", "eta_cutoff"):
        if cutoff := params.get(name):
            p, entropy = shares()
            cutoff = min(cutoff, math.sqrt(cutoff) * math.exp(-entropy)) if name == "eta_cutoff" else cutoff
            ids = ids[reaches(p, cutoff) | (p == p[0])]
    if "xtc_probability" in params:
        ids = ids[max(reaches(shares()[0], params.get("xtc_threshold", 0.1)).sum() - 1, 0) :]
    return ids.tolist() if min(margins, default=1) > 2e-5 else None


CHOICES = {
    **{"top_n_sigma": [0.8, 2.0, 4.0], "top_k": [7, 90], "min_p": [0.001, 0.05], "top_p": [0.62, 0.93]},
    **{"top_p_base": ["top_k", "row"], "typical_p": [0.31, 0.87], "epsilon_cutoff": [0.0007, 0.03]},
    **{"eta_cutoff": [0.002, 0.3], "xtc_probability": [1.0], "xtc_threshold": [0.011, 0.07]},
    "temperature_last": [True],
}


@pytest.mark.parametrize(
    ("vocab_size", "dtype"), [(33, torch.float32), (700, torch.bfloat16), (9001, torch.float16)], ids=str
)
def test_random_mixes_follow_the_rules(device, vocab_size, dtype):
    """The narrow types are full of ties. Every third row has banned tokens."""
    rng, rows = random.Random(vocab_size), random_logits(64, vocab_size).to(dtype)
    rows[::3, ::5] = -INF
    settings = [
        {"temperature": rng.choice([0.6, 1.0, 1.7])}
        | {name: rng.choice(values) for name, values in CHOICES.items() if rng.random() < 0.35}
        for _ in rows
    ]
    sampler = make_sampler(vocab_size, device)
    requests = [add(sampler, return_kept_ids=True, logprobs=0, logprobs_mode="processed", **each) for each in settings]
    step(sampler, requests, rows)
    expected = [by_definition(row.float(), **each) for row, each in zip(rows, settings, strict=True)]
    assert expected.count(None) < 16
    for request, row, params, ids in zip(requests, rows, settings, expected, strict=True):
        if ids is not None:
            output = request.outputs[0]
            assert (output.kept_sets[0].count, output.kept_sets[0].ids) == (len(ids), ids[:256]), params
            place, logprobs = ids.index(output.token_ids[0]), (row[ids].double() / params["temperature"]).log_softmax(0)
            assert (output.ranks[0], output.logprobs[0]) == (place + 1, pytest.approx(logprobs[place].item(), abs=1e-4))


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(
    "params",
    [{"typical_p": 0.6}, {"epsilon_cutoff": 0.004}, {"eta_cutoff": 0.02}, {"typical_p": 0.9, "eta_cutoff": 0.2}],
    ids=str,
)
def test_transformers_warpers_agree(device, params, seed):
    hf = pytest.importorskip("transformers.generation.logits_process")
    kinds = {
        "typical_p": hf.TypicalLogitsWarper,
        "epsilon_cutoff": hf.EpsilonLogitsWarper,
        "eta_cutoff": hf.EtaLogitsWarper,
    }
    row = random_logits(500, scale=1 + seed, seed=seed)
    row[:20] = -INF
    warpers = [hf.TemperatureLogitsWarper(1.3), *(kinds[name](value) for name, value in params.items())]
    expected = hf.LogitsProcessorList(warpers)(None, row[None].double())[0].softmax(0)
    assert_probs(final_probs(device, row, temperature=1.3, **params), expected, 1e-5)


@pytest.mark.parametrize("name", FILTERS)
@pytest.mark.parametrize("row", [[-INF, 3.0, -INF], [-3e38, 3e38, 0.0], [-3e38, 1e30, -1e30], [-200.0, 0.0, -300.0]])
def test_a_certain_token_stays(device, name, row):
    value = 0.001 if name == "top_n_sigma" else FILTERS[name]
    assert final_probs(device, row, **{name: value}) == pytest.approx([0, 1, 0], abs=1e-6)


@pytest.mark.parametrize("name", FILTERS)
def test_a_vocabulary_of_one_token_has_it(device, name):
    assert kept_ids(device, [2.0], **{name: FILTERS[name]}) == [0]


@pytest.mark.parametrize("value", [0.0, 0.1, -3e38, 3e38])
@pytest.mark.parametrize("name", FILTERS)
def test_equal_logits_stay_together_except_under_xtc(device, name, value):
    expected = [7] if name == "xtc_probability" else list(range(1, 8))
    assert kept_ids(device, [-INF] + [value] * 7, **{name: FILTERS[name]}) == expected


def test_no_deviation_keeps_the_best_tokens_ties(device):
    assert kept_ids(device, [1.0, 2.0, 0.0, 2.0], top_n_sigma=0) == [1, 3]


def test_the_deviation_is_of_the_tokens_that_are_not_banned(device):
    row = [*ROW.tolist(), -50.0]
    assert kept_ids(device, row, top_n_sigma=1) == [0, 1, 2, 3, 4]
    assert kept_ids(device, row, top_n_sigma=1, bad_token_ids=[5]) == [0, 1, 2]


@pytest.mark.parametrize(("scale", "shift"), [(1, 1e4), (1e-3, 30), (1e30, 0), (1e-30, 0)])
def test_the_deviation_survives_a_shift_and_a_scale(device, scale, shift):
    assert one_step(device, ROW * scale + shift, top_n_sigma=1, return_kept_ids=True).kept_sets[0].ids == [0, 1, 2]


@pytest.mark.parametrize(
    ("probs", "params", "ids"),
    [
        (PROBS, {"typical_p": 0.45}, [1, 2]),
        (PROBS, {"xtc_probability": 1}, [2, 3, 4]),
        ([0.05, 0.3, 0.3, 0.05, 0.3], {"xtc_probability": 1}, [4, 0, 3]),  # the ceiling divides equal logits
    ],
)
def test_processed_scores_leave_out_the_tokens_above_the_kept_set(device, probs, params, ids):
    row, final = torch.tensor(probs).log(), within(ids, probs)
    scores = {"logprobs": len(ids), "return_kept_ids": True, "return_entropy": True}
    output = one_step(device, row, logprobs_mode="processed", **scores, **params)
    assert output.kept_sets[0].ids == list(output.top_logprobs[0]) == ids
    assert list(output.top_logprobs[0].values()) == pytest.approx(np.log(final[ids]), abs=1e-5)
    assert output.ranks == [1 + ids.index(output.token_ids[0])]
    assert output.entropies == pytest.approx([-(final[ids] * np.log(final[ids])).sum()], abs=1e-5)

    raw, order = one_step(device, row, **scores, **params), np.argsort(-np.array(probs), kind="stable").tolist()
    assert (raw.token_ids, raw.kept_sets[0].ids) == (output.token_ids, ids)
    assert list(raw.top_logprobs[0])[: len(ids)] == order[: len(ids)]
    assert raw.ranks == [1 + order.index(raw.token_ids[0])]


@pytest.mark.parametrize(
    ("params", "expected"),
    [
        ({"xtc_probability": 0.3}, 0.7 * PROBS + 0.3 * within([2, 3, 4], PROBS)),
        ({"typical_p": 0.45, "temperature": 0.5, "temperature_last": True}, within([1, 2], PROBS**2)),
    ],
    ids=["xtc", "typical"],
)
def test_draws_follow_the_kept_set(device, backend, params, expected):
    samples, steps = (50, 16) if device == "cpu" else (1000, 100)
    assert_follows(count_draws(device, backend, ROW, samples, steps, **params), expected)


@pytest.mark.parametrize("name", FILTERS)
def test_a_filter_makes_a_request_sampled_unless_it_is_told_otherwise(device, name):
    assert not SamplingParams(**{name: FILTERS[name]}).greedy
    assert kept_ids(device, ROW, temperature=0, temperature_last=True, **{name: FILTERS[name]}) == [0]


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *((name, value) for name in (*FILTERS, "xtc_threshold") for value in (-0.1, NAN, INF, "0.5", True)),
        *((name, 1.1) for name in (*FILTERS, "xtc_threshold") if name != "top_n_sigma"),
        ("top_p_base", "all"),
        ("temperature_last", 1),
    ],
)
def test_a_wrong_value_is_named(name, value):
    with pytest.raises(ValueError, match=f"^{name} must be"):
        SamplingParams(**{name: value})
    with pytest.raises(ValueError, match=f"^{name} must be"):
        sample_logits(ROW[None], **{"xtc_probability": 0.5, name: value})


@pytest.mark.parametrize("name", FILTERS)
def test_beams_refuse_a_filter(name):
    with pytest.raises(ValueError, match=f"cannot take {name}="):
        SamplingParams(use_beam_search=True, n=2, **{name: FILTERS[name]})


@pytest.mark.parametrize("as_tensors", [False, True], ids=["numbers", "tensors"])
@pytest.mark.parametrize(("params", "ids"), EXAMPLES, ids=str)
def test_the_stateless_call_keeps_an_examples_tokens(device, params, ids, as_tensors):
    def per_row(name, value):
        dtype = torch.int32 if name == "top_k" else torch.float32
        return value if isinstance(value, str | bool) else torch.full((2,), value, dtype=dtype, device=device)

    params = {name: per_row(name, value) for name, value in params.items()} if as_tensors else params
    result = sample_logits(ROW.to(device).expand(2, -1), max_kept_ids=5, **params)
    assert result.kept_ids.tolist() == [ids + [-1] * (5 - len(ids))] * 2
    assert set(result.tokens.tolist()) <= set(ids)


@pytest.mark.parametrize(
    ("name", "values", "counts"),
    [
        ("top_n_sigma", [NAN, -1, 1, INF], [5, 5, 3, 5]),
        ("typical_p", [NAN, -1, 0.45, 2], [5, 1, 2, 5]),
        ("epsilon_cutoff", [NAN, -1, 0.1, 2], [5, 5, 3, 1]),
        ("eta_cutoff", [NAN, -1, 0.1, 100], [5, 5, 3, 2]),
        ("xtc_probability", [NAN, -1, 1, 2], [5, 5, 3, 3]),
    ],
)
def test_a_rows_unchecked_value_is_off_or_the_nearest_in_range(device, name, values, counts):
    result = sample_logits(ROW.to(device).expand(4, -1), max_kept_ids=0, **{name: torch.tensor(values, device=device)})
    assert result.kept_counts.tolist() == counts


def test_the_stateless_call_gives_a_requests_token_compiled_or_not(device):
    params = {"temperature": 1.4, "top_n_sigma": 3.0, "top_k": 30, "top_p": 0.95, "top_p_base": "row"}
    params |= {"epsilon_cutoff": 0.001, "eta_cutoff": 0.01, "xtc_probability": 0.5, "temperature_last": True}
    rows, seeds = random_logits(16, 100).to(device), torch.arange(16, device=device)
    sampler = make_sampler(100, device)
    requests = [add(sampler, seed=seed, typical_p=0.75, **params) for seed in range(16)]
    step(sampler, requests, rows)

    def draw(rows, typical_p, seed, offset):
        return sample_logits(rows, typical_p=typical_p, seed=seed, offset=offset, **params).tokens

    torch.compiler.reset()
    for call in (draw, torch.compile(draw, fullgraph=True, backend="aot_eager")):
        tokens = call(rows, torch.full((16,), 0.75, device=device), seeds, torch.ones_like(seeds))
        assert tokens.tolist() == [request.outputs[0].token_ids[0] for request in requests]


def test_explain_names_the_filter_that_removes_each_token():
    params = SamplingParams(
        seed=0, top_n_sigma=2.5, typical_p=0.8, epsilon_cutoff=0.3, eta_cutoff=0.1, xtc_probability=1
    )
    explanation = explain(ROW, [0], params)
    removers = [explanation.removed_by(token) for token in range(5)]
    assert removers == ["xtc_probability", None, "epsilon_cutoff", "typical_p", "top_n_sigma"]
    assert explanation.drawn == 1


@pytest.mark.parametrize(("params", "ids"), EXAMPLES, ids=str)
def test_explain_ends_at_the_samplers_distribution(params, ids):
    explanation = explain(ROW, [0], SamplingParams(seed=0, **params))
    final = np.exp([explanation.stages[-1].logprobs[token] for token in range(5)])
    assert_probs(final, within(ids, PROBS ** (1 / params.get("temperature", 1))))
    assert [explanation.drawn] == one_step("cpu", ROW, **params).token_ids


@pytest.mark.parametrize(("temperature", "kept"), [(1e5, 245), (1e9, 245), (1e20, 257), (1e30, 257)])
def test_typical_p_on_a_row_that_heat_has_flattened(device, temperature, kept):
    """It drops the tokens furthest from the mean logit, until all surprises are the same double."""
    row = random_logits(257)
    nearest = (row.double() - row.double().mean()).abs().argsort()[:kept]
    probs = final_probs(device, row, temperature=temperature, typical_p=0.95)
    assert probs.nonzero()[0].tolist() == sorted(nearest.tolist())
