import pytest
import torch
from packaging.version import Version

from tests.ops.helpers import INF, NAN, assert_drawn_from, captured, seeded_logits
from tests.support import no_sync
from trt_sampler.sampling_utils import FlashInferDrawer, flashinfer_version


def parameters(rows, device, temperature=0.8, top_k=50, top_p=0.95):
    return (
        torch.full((rows,), temperature, device=device),
        torch.full((rows,), top_k, dtype=torch.int32, device=device),
        torch.full((rows,), top_p, device=device),
    )


@pytest.mark.parametrize(
    ("top_k", "top_p", "top_k_max", "expected"),
    [
        (0, 1.0, None, [1, 16, 0, 9, 4]),
        (0, 0.8, None, [0, 16, 0, 9, 0]),
        (3, 1.0, 3, [0, 16, 0, 9, 4]),
        (3, 0.85, 3, [0, 16, 0, 9, 0]),
        (3, 0.85, None, [0, 16, 0, 9, 0]),
        (2000, 1.0, 2000, [1, 16, 0, 9, 4]),
    ],
)
def test_successive_draws_are_independent_and_exact(device, top_k, top_p, top_k_max, expected):
    rows = 4000
    drawer = FlashInferDrawer(device, 5, rows, seed=0)
    logits = torch.tensor([1.0, 4, 0, 3, 2], device=device).log().expand(rows, 5)
    first, second = (
        drawer.draw(logits, *parameters(rows, device, 0.5, top_k, top_p), top_k_max=top_k_max) for _ in range(2)
    )
    weights = torch.tensor(expected)
    assert first.dtype == torch.int32
    assert_drawn_from(first * 5 + second, weights.outer(weights).flatten())


@pytest.mark.parametrize("top_k_max", [None, 50])
def test_the_seed_decides_and_bad_rows_harm_no_other(device, top_k_max):
    def draw(seed):
        drawer = FlashInferDrawer(device, 5000, 32, seed)
        return drawer.draw(logits, *parameters(24, device), top_k_max=top_k_max)

    logits = seeded_logits(24, 5003, device, torch.bfloat16)[:, :5000]
    expected = draw((1 << 64) - 1)
    assert not torch.equal(draw(1), expected)
    logits[1, 7], logits[2, 7], logits[3] = NAN, INF, -INF
    expected[1:4] = -1
    assert torch.equal(draw((1 << 64) - 1), expected)


@pytest.mark.parametrize("shape", [(3, 8), (2, 9)])
def test_logits_of_another_shape_are_refused(shape):
    drawer = FlashInferDrawer("cpu", 8, 2, seed=0)
    with pytest.raises(ValueError, match=rf"logits .* got \[{shape[0]}, {shape[1]}\]"):
        drawer.draw(torch.zeros(shape), *parameters(shape[0], "cpu"), top_k_max=None)


@pytest.mark.gpu
@pytest.mark.parametrize("top_k_max", [None, 2])
def test_cake_is_taken_where_it_can_be_and_shows_by_keeping_exactly_k(top_k_max):
    has_cake = Version(flashinfer_version()) >= Version("0.7.1") and torch.cuda.get_device_capability()[0] >= 9
    logits = torch.full((100, 128_256), -5.0, device="cuda")
    logits[:, [3, 70_000, 128_255]] = 1
    drawer = FlashInferDrawer("cuda", 128_256, 100, seed=0)
    tokens = drawer.draw(logits, *parameters(100, "cuda", top_k=2), top_k_max=top_k_max)
    assert tokens.unique().tolist() == ([3, 70_000] if has_cake and top_k_max else [3, 70_000, 128_255])


@pytest.mark.gpu
@pytest.mark.parametrize("top_k_max", [None, 50, 1000])
def test_a_draw_never_syncs_and_keeps_only_the_guards_scratch(top_k_max):
    drawer = FlashInferDrawer("cuda", 128_256, 8, seed=0)
    logits, settings = seeded_logits(8, 128_256, "cuda", torch.bfloat16), parameters(8, "cuda")
    allocated = torch.cuda.memory_allocated()
    with no_sync():
        for rows in range(1, 9):
            drawer.draw(logits[:rows], *(setting[:rows] for setting in settings), top_k_max=top_k_max)
    assert torch.cuda.memory_allocated() <= allocated + 8 * 2048  # Cake's own workspace would take 8 KB a row


@pytest.mark.gpu
@pytest.mark.parametrize("top_k_max", [None, 4])
def test_each_replay_draws_anew(top_k_max):
    drawer = FlashInferDrawer("cuda", 5, 1, seed=0)
    logits, settings = torch.tensor([[0.0, 0, 0, 0, -1]], device="cuda"), parameters(1, "cuda", top_k=4)
    graph, token = captured(lambda: drawer.draw(logits, *settings, top_k_max=top_k_max))
    tokens = []
    for _ in range(400):
        graph.replay()
        tokens.append(token.clone())
    assert_drawn_from(torch.cat(tokens), [1, 1, 1, 1, 0])
