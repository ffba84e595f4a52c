import math
import pickle

import pytest
import torch
from scipy.stats import chisquare

from tests.support import add, make_sampler, no_sync, step
from trt_sampler import sample_logits
from trt_sampler.backends import slotless
from trt_sampler.layout import RowError, Score

VOCAB = 1003
MIXED = {
    "temperature": [0.0, 0.7, 1.0, 1.3, 1.0, 0.9],
    "top_k": [0, 20, 0, -1, 5000, 8],
    "top_p": [1.0, 0.75, 1.0, 0.5, 1.0, 1.0],
    "min_p": [0.0, 0.0, 0.0, 0.0, 0.125, 0.25],
}


def random_logits(device, rows=6, dtype=torch.float32, vocab=VOCAB):
    return (2 * torch.randn(rows, vocab, generator=torch.Generator().manual_seed(0))).to(device, dtype)


def noise(device, seed=7, offset=0):
    return {"seed": torch.tensor([seed], device=device), "offset": torch.tensor([offset], device=device)}


def mixed(device):
    return {name: torch.tensor(values, device=device) for name, values in MIXED.items()}


def assert_same(first, second):
    first, second = ((*each, each.entropies, each.kept_ids, each.kept_counts) for each in (first, second))
    torch.testing.assert_close(first, second, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("mode", ["raw", "tempered", "processed"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_a_row_with_its_own_seed_gets_the_samplers_token_and_scores(device, dtype, mode):
    logits, sampler = random_logits(device, dtype=dtype), make_sampler(VOCAB, device)
    seeds, offsets = [3, 3, -5, 2**62, 0, 9], [1, 2, 3, 40, 5, 1]
    requests = [
        add(
            sampler,
            [0] * offsets[row],
            seed=seeds[row],
            logprobs=3,
            logprobs_mode=mode,
            return_entropy=True,
            return_kept_ids=True,
            **{name: values[row] for name, values in MIXED.items()},
        )
        for row in range(6)
    ]
    step(sampler, requests, logits)
    outputs = [request.outputs[0] for request in requests]

    result = sample_logits(
        logits,
        **mixed(device),
        logprobs=3,
        logprobs_mode=mode,
        return_entropy=True,
        max_kept_ids=256,
        seed=torch.tensor(seeds, device=device),
        offset=torch.tensor(offsets, device=device),
    )

    assert result.tokens.tolist() == [output.token_ids[0] for output in outputs]
    assert result.ranks.tolist() == [output.ranks[0] for output in outputs]
    assert result.logprobs.tolist() == pytest.approx([output.logprobs[0] for output in outputs], abs=1e-5)
    assert result.top_ids.tolist() == [list(output.top_logprobs[0])[:3] for output in outputs]
    assert result.entropies.tolist() == pytest.approx([output.entropies[0] for output in outputs], abs=1e-5)
    sets = [output.kept_sets[0] for output in outputs]
    assert result.kept_ids.tolist() == [kept.ids + [-1] * (256 - len(kept.ids)) for kept in sets]
    assert result.kept_counts.tolist() == [kept.count for kept in sets]
    assert not result.errors.any()


@pytest.mark.parametrize(("mode", "entropy"), [("raw", 0.9475), ("tempered", 0.4554), ("processed", 0.3653)])
def test_the_entropy_needs_no_logprobs(device, mode, entropy):
    logits = torch.tensor([[2.0, 1, 0, -1]], device=device)
    result = sample_logits(logits, temperature=0.5, top_k=2, return_entropy=True, logprobs_mode=mode)
    assert result.entropies.tolist() == pytest.approx([entropy], abs=1e-4)
    assert (*result[2:], result.kept_ids, result.kept_counts) == (None,) * 6


@pytest.mark.parametrize("width", [0, 2, 5])
def test_kept_sets_are_padded_or_overflow(device, width):
    logits = torch.tensor([[1, 3, 2, 2], [0, math.nan, 0, 0], [0, 5, 0, 0]], device=device)
    result = sample_logits(logits, top_k=torch.tensor([3, 3, 1], device=device), max_kept_ids=width)
    assert result.kept_ids.tolist() == [ids[:width] for ids in ([1, 2, 3, -1, -1], [-1] * 5, [1, -1, -1, -1, -1])]
    assert result.kept_counts.tolist() == [3, -1, 1]
    assert (len(result), result.logprobs, result.entropies) == (6, None, None)


def test_a_pickle_keeps_what_does_not_unpack():
    result = sample_logits(random_logits("cpu"), top_k=3, return_entropy=True, max_kept_ids=4)
    assert_same(pickle.loads(pickle.dumps(result)), result)


@pytest.mark.parametrize(
    ("mode", "expected"),
    [
        ("raw", [-0.4402, -1.4402, -2.4402, -3.4402]),
        ("tempered", [-0.1451, -2.1451, -4.1451, -6.1451]),
        ("processed", [-0.1269, -2.1269, -math.inf, -math.inf]),
    ],
)
def test_each_mode_gives_its_own_logprobs(device, mode, expected):
    logits = torch.tensor([[2.0, 1, 0, -1]], device=device)
    result = sample_logits(logits, temperature=0.5, top_k=2, logprobs=4, logprobs_mode=mode)
    assert result.top_logprobs[0].tolist() == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    ("row", "settings", "probs"),
    [
        ([2, 1, 0, -1], {}, [0.6439, 0.2369, 0.0871, 0.0321]),
        ([1, 3, 2, 2], {"top_k": 2}, [0, 0.7311, 0.2689, 0]),
        ([2, 1, 0, -1], {"min_p": 0.3}, [0.7311, 0.2689, 0, 0]),
        ([0] * 10, {"top_p": 0.3}, [1 / 3] * 3 + [0] * 7),
    ],
)
def test_rows_that_share_a_seed_follow_the_distribution(device, row, settings, probs):
    logits = torch.tensor([row], dtype=torch.float32, device=device).expand(600, -1)
    tokens = sample_logits(logits, **settings, **noise(device)).tokens
    counts, probs = tokens.cpu().bincount(minlength=len(row)).double(), torch.tensor(probs).double()
    kept = probs > 0
    assert not counts[~kept].any()
    assert chisquare(counts[kept], 600 * probs[kept] / probs.sum()).pvalue > 1e-3


def test_the_pair_decides_the_tokens_and_wins_over_a_generator(device):
    logits, pair = torch.zeros(8, VOCAB, device=device), noise(device)
    tokens = sample_logits(logits, **pair).tokens
    assert tokens.equal(sample_logits(logits, generator=torch.Generator(device), **pair).tokens)
    assert not tokens.equal(sample_logits(logits, **noise(device, offset=1)).tokens)
    assert not tokens.equal(sample_logits(logits, **noise(device, seed=8)).tokens)
    assert (pair["seed"].item(), pair["offset"].item()) == (7, 0)


def test_a_generator_advances_and_can_be_replayed(device):
    logits, generator = torch.zeros(8, VOCAB, device=device), torch.Generator(device).manual_seed(1)
    first = sample_logits(logits, generator=generator).tokens
    assert not first.equal(sample_logits(logits, generator=generator).tokens)
    assert first.equal(sample_logits(logits, generator=generator.manual_seed(1)).tokens)


def test_a_bad_row_fails_alone(device):
    logits = torch.tensor([[0, math.nan, 1], [-math.inf] * 3, [0, 2, 1], [math.inf, 0, 0]], device=device)
    result = sample_logits(logits, temperature=0, logprobs=1)
    assert result.tokens.tolist() == [0, 0, 1, 0]
    assert result.errors.tolist() == [RowError.RAW_NOT_FINITE, RowError.NOTHING_LEFT, 0, RowError.RAW_NOT_FINITE]
    assert result.logprobs.isnan().tolist() == [True, True, False, True]
    assert result.ranks.tolist() == [-1, -1, 1, -1]


@pytest.mark.parametrize("view", ["padded", "transposed"])
def test_strided_arguments_are_read_in_place(device, view):
    logits, settings = random_logits(device), mixed(device)
    expected = sample_logits(logits, **settings, logprobs=2, **noise(device))
    strided = torch.cat([logits, logits + 50], 1)[:, :VOCAB] if view == "padded" else logits.T.contiguous().T
    spread = {name: values.repeat_interleave(2)[::2] for name, values in settings.items()}
    assert_same(sample_logits(strided, **spread, logprobs=2, **noise(device)), expected)
    assert strided.equal(logits)


def test_an_int64_top_k_past_int32_is_off(device):
    logits, top_k = torch.zeros(6, VOCAB, device=device), torch.full((6,), 2**32 + 1, device=device)
    assert_same(sample_logits(logits, top_k=top_k, **noise(device)), sample_logits(logits, **noise(device)))


def test_an_empty_batch_gives_empty_results(device):
    result = sample_logits(torch.zeros(0, 5, device=device), logprobs=2)
    assert (result.tokens.shape, result.top_ids.shape) == ((0,), (0, 2))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"temperature": -1}, "temperature"),
        ({"temperature": math.nan}, "temperature"),
        ({"top_k": 1.5}, "top_k"),
        ({"top_k": torch.ones(6)}, "top_k"),
        ({"top_p": 1.5}, "top_p"),
        ({"min_p": torch.zeros(5)}, r"min_p must have shape \[6\]"),
        ({"logprobs": True}, "logprobs"),
        ({"logprobs": 5000}, "logprobs"),
        ({"max_kept_ids": 5000}, "max_kept_ids"),
        ({"return_entropy": 1}, "return_entropy"),
        ({"logprobs_mode": "cooked"}, "logprobs_mode"),
        ({"seed": torch.tensor([1])}, "offset=None"),
        ({"seed": 1, "offset": 0}, "seed=1"),
        ({"seed": torch.arange(5), "offset": torch.arange(5)}, r"seed must have shape \[6\]"),
        ({"seed": torch.arange(6), "offset": torch.arange(1)}, r"offset must have shape \[6\]"),
    ],
)
def test_bad_arguments_are_named(settings, message):
    with pytest.raises(ValueError, match=message):
        sample_logits(random_logits("cpu"), **settings)


@pytest.mark.parametrize("logits", [torch.zeros(4), torch.zeros(2, 4).long(), torch.zeros(1, 2**20 + 1)])
def test_bad_logits_are_named(logits):
    with pytest.raises(ValueError, match="logits must"):
        sample_logits(logits)


@pytest.mark.parametrize("scores", [{}, {"logprobs": 2}, {"return_entropy": True, "max_kept_ids": 16}], ids=str)
def test_it_compiles_into_one_graph_for_any_batch(device, scores):
    def draw(logits, temperature, seed, offset):
        result = sample_logits(logits, temperature=temperature, top_k=20, top_p=0.9, seed=seed, offset=offset, **scores)
        tokens, _, _, _, _, _ = result
        return result, tokens if result.kept_counts is None else tokens + result.kept_counts

    torch.compiler.reset()
    compiled = torch.compile(draw, fullgraph=True, backend="aot_eager")
    for rows in (6, 3, 4):  # the second size makes the shapes dynamic
        counters = torch.arange(rows, device=device)
        arguments = (random_logits(device, rows), torch.full((rows,), 0.8, device=device), counters, counters + 1)
        (result, derived), expected = compiled(*arguments), draw(*arguments)
        assert_same(result, expected[0])
        assert derived.equal(expected[1])


@pytest.mark.parametrize("scores", [(0, 0, 0), (1, 2, 0), (Score.KEPT_IDS.value, 0, 8)], ids=str)
def test_the_operator_passes_opcheck(device, scores):
    temperatures = mixed(device)["temperature"]
    settings = (
        "temperature top_k top_p",
        [temperatures, None, None],
        [0.0, 20.0, 0.9],
        *noise(device).values(),
        *scores,
    )
    report = torch.library.opcheck(torch.ops.trt_sampler.sample_logits, (random_logits(device), *settings))
    assert set(report.values()) == {"SUCCESS"}


@pytest.mark.gpu
@pytest.mark.parametrize("warm", [True, False])
def test_a_graph_reads_the_current_offset(monkeypatch, warm):
    logits, settings, pair = random_logits("cuda"), mixed("cuda"), noise("cuda")
    expected = [sample_logits(logits, **settings, logprobs=2, **noise("cuda", offset=at)) for at in range(3)]
    if not warm:
        monkeypatch.setattr(slotless, "_backends", {})
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = sample_logits(logits, **settings, logprobs=2, **pair)
    assert bool(slotless._backends) == warm
    for due in expected:
        graph.replay()
        assert_same(result, due)
        pair["offset"] += 1


@pytest.mark.gpu
def test_a_capture_needs_the_pair():
    logits = random_logits("cuda")
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        logits.add_(1)
        with pytest.raises(ValueError, match="seed and offset are required"):
            sample_logits(logits)


@pytest.mark.gpu
def test_it_never_waits_for_the_device():
    logits, settings = random_logits("cuda", vocab=VOCAB + 1), mixed("cuda")
    with no_sync():
        result = sample_logits(logits, **settings, logprobs=2)
    assert not result.errors.any()
