import math

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from trt_sampler import sample_logits
from trt_sampler.rl import replay, replay_logprobs

VOCAB = 1003
FILTERS = [{}, {"top_k": 20}, {"top_p": 0.9}, {"min_p": 0.02}, {"top_k": 300, "top_p": 0.95, "min_p": 0.001}]


def random_logits(device, *shape, dtype=torch.float32):
    return (2 * torch.randn(*shape, generator=torch.Generator().manual_seed(0))).to(device, dtype)


def draw(logits, width, **settings):
    pair = {name: torch.tensor([7], device=logits.device) for name in ("seed", "offset")}
    return sample_logits(logits, logprobs=0, logprobs_mode="processed", max_kept_ids=width, **pair, **settings)


def by_definition(logits, tokens, temperature, ids, counts):
    """One row at a time, with Python's sort."""
    logprobs = []
    for row, token, listed, count in zip(logits, tokens.tolist(), ids.tolist(), counts.tolist(), strict=True):
        best = [at for _, at in sorted((-value, at) for at, value in enumerate(row.tolist()))]
        members = list({token, *(best if count > len(listed) else listed)[:count]})
        logprobs.append((row[token] / temperature) - (row[members] / temperature).logsumexp(0))
    return torch.stack(logprobs)


@pytest.mark.parametrize("filters", FILTERS, ids=str)
@pytest.mark.parametrize(("dtype", "width"), [(torch.bfloat16, 0), (torch.float16, 64), (torch.float32, 1024)], ids=str)
def test_it_gives_the_samplers_processed_logprobs(device, dtype, filters, width):
    logits = random_logits(device, 12, VOCAB, dtype=dtype)
    logits[::2] = logits[::2].round() + 40  # many ties, at the end of every set
    logits[3, 100:] = -math.inf
    temperature = torch.tensor([1.0, 0.7, 1.5, 1.0, 0.002, 0.0] * 2, device=device)
    drawn = draw(logits, width, temperature=temperature, **filters)
    replayed = replay_logprobs(
        logits, drawn.tokens, temperature=temperature, kept_ids=drawn.kept_ids, kept_counts=drawn.kept_counts
    )
    torch.testing.assert_close(replayed, drawn.logprobs, rtol=0, atol=1e-4)


@pytest.mark.parametrize("chunk", [1, 3 * 50, 1 << 24])
def test_other_logits_give_the_definitions_values_and_gradient(device, monkeypatch, chunk):
    monkeypatch.setattr(replay, "_CHUNK_LOGITS", chunk)
    old = random_logits(device, 16, 50)
    drawn = draw(old, 8, top_p=0.85)
    assert 2 < (drawn.kept_counts > 8).sum() < 14
    logits = old.roll(1, 0).round().requires_grad_()  # so that many tokens are no longer among the best
    weights = random_logits(device, 16)

    ours = replay_logprobs(
        logits, drawn.tokens, temperature=0.8, kept_ids=drawn.kept_ids, kept_counts=drawn.kept_counts
    )
    expected = by_definition(logits, drawn.tokens, 0.8, drawn.kept_ids, drawn.kept_counts)

    torch.testing.assert_close(ours, expected)
    (gradient,), (expected_gradient,) = (torch.autograd.grad(each @ weights, logits) for each in (ours, expected))
    torch.testing.assert_close(gradient, expected_gradient)
    assert not gradient[expected_gradient == 0].any()


@pytest.mark.parametrize("given", [(), ("kept_ids",), ("kept_counts",), ("kept_ids", "kept_counts")], ids=str)
def test_it_passes_gradcheck(device, given):
    logits = random_logits(device, 2, 3, 12, dtype=torch.float64)
    drawn = draw(logits.flatten(0, 1).float(), 4, top_k=torch.tensor([1, 3, 4, 5, 9, 0], device=device))
    sets = {name: getattr(drawn, name).unflatten(0, (2, 3)) for name in given}
    temperature = torch.tensor([0.7, 1.3], device=device)
    assert torch.autograd.gradcheck(
        lambda logits: replay_logprobs(logits, drawn.tokens.view(2, 3), temperature=temperature, **sets),
        logits.requires_grad_(),
        nondet_tol=1e-12,
    )


def test_without_sets_it_is_the_log_softmax_of_a_view(device):
    logits, tokens = random_logits(device, 2, 4, 9)[:, :-1], torch.tensor([[0, 3, 8], [1, 1, 2]], device=device)
    temperature = torch.tensor([0.5, 2.0], device=device)
    expected = (logits / temperature[:, None, None]).log_softmax(-1).gather(-1, tokens[..., None])[..., 0]
    torch.testing.assert_close(replay_logprobs(logits, tokens, temperature=temperature), expected)
    torch.testing.assert_close(replay_logprobs(logits[1, 2], tokens[1, 2], temperature=2), expected[1, 2])


def test_listed_sets_read_only_their_columns(device):
    class Largest(TorchDispatchMode):
        size = 0

        def __torch_dispatch__(self, function, types, args, kwargs=None):
            result = function(*args, **kwargs or {})
            self.size = max(self.size, result.numel() if isinstance(result, torch.Tensor) else 0)
            return result

    logits = random_logits(device, 4, VOCAB, dtype=torch.bfloat16)
    drawn = draw(logits, 8, top_k=8)
    ids = drawn.kept_ids.long()
    poisoned = torch.full_like(logits, math.nan).scatter(1, ids, logits.gather(1, ids))
    with Largest() as largest:
        replayed = replay_logprobs(poisoned, drawn.tokens, kept_ids=drawn.kept_ids, kept_counts=drawn.kept_counts)
    torch.testing.assert_close(replayed, drawn.logprobs, rtol=0, atol=1e-4)
    assert largest.size == 4 * (1 + 8)


def test_overflowed_sets_keep_no_copy_of_the_logits_for_the_gradient(device):
    logits, saved = random_logits(device, 4, VOCAB).requires_grad_(), []
    drawn = draw(logits, 8, top_p=0.9)
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor), lambda _: None):
        replay_logprobs(logits, drawn.tokens, kept_ids=drawn.kept_ids, kept_counts=drawn.kept_counts)
    assert {each.data_ptr() for each in saved if each.numel() >= VOCAB} == {logits.data_ptr()}


@pytest.mark.parametrize(("token", "count", "temperature"), [(-100, 3, 1.0), (0, 0, 1.0), (0, -1, 1.0), (0, 3, 0.0)])
def test_padding_gives_zero_whatever_its_logits(device, token, count, temperature):
    logits = torch.full((1, 5), math.nan, device=device, requires_grad=True)
    tokens, counts = torch.tensor([[token], [count]], device=device)
    replayed = replay_logprobs(logits, tokens, temperature=temperature, kept_counts=counts)
    assert replayed.tolist() == [0]
    assert torch.autograd.grad(replayed, logits)[0].tolist() == [[0] * 5]


def test_a_nan_in_an_overflowed_row_shows(device):
    logits = torch.tensor([[0, 1, math.nan, 2], [0, 1, 3, 2]], device=device)
    tokens, counts = torch.tensor([[3, 3], [2, 2]], device=device)
    assert replay_logprobs(logits, tokens, kept_counts=counts).isnan().tolist() == [True, False]


def test_no_tokens_give_no_logprobs(device):
    tokens = torch.zeros(2, 0, dtype=torch.int64, device=device)
    assert replay_logprobs(torch.zeros(2, 0, 5, device=device), tokens, kept_counts=tokens).shape == (2, 0)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"logits": torch.zeros(2, 3, 5).long()}, "logits must be a floating-point tensor"),
        ({"tokens": torch.zeros(2, 4).long()}, r"tokens must have shape \[2, 3\]"),
        ({"tokens": torch.zeros(2, 3)}, "tokens must have dtype"),
        ({"tokens": torch.full((2, 3), 5)}, "tokens holds id 5"),
        ({"kept_ids": torch.full((2, 3, 1), 9)}, "kept_ids holds id 9"),
        ({"kept_ids": torch.zeros(2, 3).long()}, r"kept_ids must have shape \[2, 3, any\]"),
        ({"kept_counts": [1, 2]}, "kept_counts must be a tensor"),
        ({"temperature": -1}, "temperature"),
        ({"temperature": torch.ones(3)}, r"temperature must have shape \[2\]"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        replay_logprobs(**{"logits": torch.zeros(2, 3, 5), "tokens": torch.zeros(2, 3).long(), **arguments})
