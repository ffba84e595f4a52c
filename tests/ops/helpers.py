import numpy as np
import torch
from scipy import stats

from trt_sampler.ops import torch_impl
from trt_sampler.ops.arguments import FilterArgs

INF = float("inf")
NAN = float("nan")


def randomness(device, seed=1, offset=0):
    return {"seed": torch.tensor([seed], device=device), "offset": torch.tensor([offset], device=device)}


def probs_in_torch(logits, *filters):
    """`compute_probs_from_logits` without a kernel of ours or FlashInfer's, on any device."""
    return torch_impl.compute_probs(logits, FilterArgs(*filters))


def assert_rows(actual, expected):
    """Equal to four places, and zero or infinite in exactly the same columns."""
    expected = torch.tensor(expected, dtype=torch.float32)
    torch.testing.assert_close(actual.float().cpu(), expected, rtol=0, atol=1e-4)
    assert (actual == 0).tolist() == (expected == 0).tolist()


def assert_drawn_from(tokens, probs):
    probs = np.asarray(probs, dtype=np.float64)
    counts = np.bincount(tokens.cpu().numpy(), minlength=len(probs))
    kept = probs > 0
    assert counts[~kept].sum() == 0, f"tokens outside the kept set: {counts}"
    assert stats.chisquare(counts[kept], probs[kept] / probs.sum() * len(tokens)).pvalue > 1e-4, counts


def seeded_logits(rows, vocab, device, dtype=torch.float32):
    logits = 3 * torch.randn(rows, vocab, generator=torch.Generator().manual_seed(0))
    return logits.to(device, dtype)


def captured(call):
    """A graph of `call`, and the tensor that each replay fills."""
    call()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = call()
    return graph, out
