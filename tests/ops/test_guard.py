"""The guard kernels against their torch twins, and the fused filter's route against the stages'."""

import pytest
import torch

from tests.ops.helpers import INF, NAN, randomness, seeded_logits
from trt_sampler import sampling_utils as ops
from trt_sampler.ops import distribution, guard, twins
from trt_sampler.ops.arguments import Settings

ROWS = 12
# One lane, one block, a block with a tail, clusters of 2, 4 and 8, and blocks that take several tiles.
widths = pytest.mark.parametrize("width", [1, 6, 16_384, 16_388, 50_257, 128_256, 151_936, 262_147])
dtypes = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)


@pytest.fixture(params=[pytest.param("cuda", marks=pytest.mark.gpu)])
def gpu(request):
    return request.param


def hostile_settings(device):
    """Every kind of value, in strided tensors."""
    columns = (
        [1, 1, 1, 1, 0.7, 0, NAN, 1e-4, INF, 1, 1, 2],
        [2, 0, 2, 0, 2, 2, -7, 1 << 40, 3, 1, 0, 3],
        [0.5, 1, 0.5, 1, NAN, 0.9, 0.7, 0.9, 2, 0.9, -1, 1e-30],
    )
    return Settings(*(torch.tensor(column, device=device).repeat_interleave(2)[::2] for column in columns))


def hostile_logits(width, device, dtype):
    logits = seeded_logits(ROWS, width, "cpu").round()
    logits[0, -1], logits[1, width // 2], logits[2, 0], logits[3] = NAN, NAN, INF, -INF
    logits[4, 1:] = -INF
    logits[5:, [width // 3, -1]] = 20
    return logits.to(device, dtype)


@pytest.mark.parametrize("options", [{}, {"top_k_if_off": 1}, {"top_p_if_zero": 0.0}], ids=str)
@pytest.mark.parametrize("settings", [None, Settings(1.0, 3, 0.0), Settings(1.0, None, 0.25)], ids=str)
def test_limits(gpu, settings, options):
    rows, settings = torch.empty(ROWS, 9, device=gpu), settings or hostile_settings(gpu)
    for offset in (torch.tensor([-3], device=gpu), torch.arange(2 * ROWS, device=gpu)[::2] << 33):
        found, expected = guard.limit(rows, settings, offset, **options), twins.limit(rows, settings, **options)
        torch.testing.assert_close(found, expected._replace(offset=offset * 256), rtol=0, atol=0)


@widths
@dtypes
def test_normalize(gpu, width, dtype):
    weights = seeded_logits(ROWS, width, "cpu").softmax(1) * 100
    weights[0, -1], weights[1, width // 2], weights[2, -1], weights[3] = NAN, INF, -1e-3, 0
    weights[4, :-1], weights[4, -1] = -0.0, torch.finfo(dtype).smallest_normal / 4
    weights[5, 0], weights[6] = torch.finfo(dtype).max, torch.finfo(dtype).max
    weights, settings, offset = weights.to(gpu, dtype), hostile_settings(gpu), torch.arange(ROWS, device=gpu)
    (probs, limits), (expected, _) = guard.normalize(weights, settings, offset), twins.normalize(weights, settings)
    torch.testing.assert_close(probs, expected, rtol=2e-5, atol=1e-37)
    torch.testing.assert_close(limits, guard.limit(weights, settings, offset), rtol=0, atol=0)
    assert not probs.signbit().any()
    assert torch.equal(guard.normalize(weights[9:10], Settings())[0], probs[9:10])


@widths
@dtypes
def test_scale_and_mend(gpu, width, dtype):
    logits, settings = hostile_logits(width, gpu, dtype), hostile_settings(gpu)
    masked = twins.mask_top_k(logits, twins.limit(logits, settings, top_k_if_off=1).top_k)
    for arguments in (
        (masked, settings, True),
        (masked, settings, False),
        (None, Settings(0.5)),
        (None, Settings(0.0)),
    ):
        torch.testing.assert_close(guard.scale(logits, *arguments), twins.scale(logits, *arguments), rtol=1e-6, atol=0)
    for each in (settings, Settings(), Settings(top_k=2)):
        assert torch.equal(guard.mend(logits, masked.clone(), each), twins.mend(logits, masked, each))


@dtypes
@pytest.mark.parametrize("width", [20_000, 20_001])
def test_a_view_gives_the_bits_of_its_copy(gpu, width, dtype):
    storage = seeded_logits(4, 2 * width + 4, gpu, dtype).abs()
    views = storage[:, :width], storage[:, 1 : width + 1], storage[:, : 2 * width : 2], storage[0, :width].expand(3, -1)
    for view in (*views, storage.flatten()[: 3 * (width + 1)].view(3, -1)[:, :width]):
        assert torch.equal(guard.normalize(view, Settings())[0], guard.normalize(view.contiguous(), Settings())[0])
        assert torch.equal(guard.scale(view, None, Settings()), guard.scale(view.contiguous(), None, Settings()))


@pytest.fixture
def fused(device, mocker):
    """Sends the ops through `filter_rows` on the CPU too, where the reference then stands in for the kernel."""
    if device == "cpu":
        mocker.patch.object(distribution, "guard", twins)
        mocker.patch.object(distribution, "KERNELS", distribution.TWINS)
    return mocker.spy(distribution, "backend_for")


@dtypes
@pytest.mark.parametrize("width", [1, 6, 3001])
def test_the_fused_filter_keeps_the_stages_rules(device, fused, width, dtype):
    logits, settings = hostile_logits(width, device, dtype), hostile_settings(device)
    logits[5:, [width // 3, -1]] = 11  # close enough to the others to leave top-p a choice
    _, probs = ops.sampling_batch_spec_dec_one_model_for_rejection(logits, *settings, **randomness(device))
    filtered = ops.filter_logits(logits, *settings[1:])
    assert fused.call_count == 2
    torch.testing.assert_close(probs, ops.compute_probs_in_torch(logits, *settings), rtol=1e-4, atol=1e-30)
    staged = distribution.Bodies(twins, twins)
    assert torch.equal(filtered, distribution.filtered_logits(staged, logits, settings._replace(temperature=1.0)))
