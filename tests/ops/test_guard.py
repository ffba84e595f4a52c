"""The guards and the fused filter against the ops in torch."""

import pytest
import torch

from tests.ops.helpers import INF, NAN, randomness, seeded_logits
from trt_sampler.layout import Ties
from trt_sampler.ops import cuda_impl, flashinfer, guard, torch_impl
from trt_sampler.ops.arguments import FilterArgs

ROWS = 12
# One lane, one block, a block with a tail, clusters of 2, 4 and 8, and blocks that take several tiles.
widths = pytest.mark.parametrize("width", [1, 6, 16_384, 16_388, 50_257, 128_256, 151_936, 262_147])
dtypes = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)


@pytest.fixture(params=[pytest.param("cuda", marks=pytest.mark.gpu)])
def gpu(request):
    return request.param


def hostile_filters(device):
    """Every kind of value, in strided tensors."""
    columns = (
        [1, 1, 1, 1, 0.7, 0, NAN, 1e-4, INF, 1, 1, 2],
        [2, 0, 2, 0, 2, 2, -7, 1 << 40, (1 << 32) + 1, 1, 0, 3],
        [0.5, 1, 0.5, 1, NAN, 0.9, 0.7, 0.9, 2, 0.9, -1, 1e-30],
    )
    return FilterArgs(*(torch.tensor(column, device=device).repeat_interleave(2)[::2] for column in columns))


def hostile_logits(width, device, dtype):
    """The first four rows are bad."""
    logits = seeded_logits(ROWS, width, "cpu").round()
    logits[0, -1], logits[1, width // 2], logits[2, 0], logits[3] = NAN, NAN, INF, -INF
    logits[4, 1:] = -INF
    logits[5:, [width // 3, -1]] = 20
    return logits.to(device, dtype)


def check_normalize(weights):
    probs, is_bad, _ = guard.normalize(weights, FilterArgs())
    assert torch.equal(is_bad.bool(), torch_impl.are_bad(weights))
    assert probs[is_bad.bool(), 0].eq(1).all()
    assert not probs.signbit().any()
    guard.mark_bad_rows(is_bad, None, probs)
    torch.testing.assert_close(probs, torch_impl.renorm_top_p(weights, FilterArgs()), rtol=2e-5, atol=1e-37)
    assert torch.equal(guard.normalize(weights[9:10], FilterArgs())[0], probs[9:10])


def check_scale_and_mask(logits):
    filters = hostile_filters(logits.device)
    for temperature in (filters.temperature, 0.5, 0.0):
        scaled, is_bad = guard.scale(logits, temperature)
        probs, tokens = scaled.softmax(1), torch.full_like(is_bad, 7)
        guard.mark_bad_rows(is_bad, tokens, probs)
        assert tokens.tolist() == [-1] * 4 + [7] * (ROWS - 4)
        torch.testing.assert_close(probs, torch_impl.softmax(logits, FilterArgs(temperature)), rtol=1e-4, atol=1e-37)
    for each in (filters, FilterArgs(top_k=2)):
        top_k = guard.limit(logits, each, None, top_k_if_off=1).top_k
        masked = torch_impl.mask_top_k(logits.nan_to_num(0, 0, -INF), FilterArgs(top_k=top_k))
        guard.mask_bad_rows(logits, masked, each.top_k)
        assert torch.equal(masked, torch_impl.mask_top_k(logits, each))


def test_limits(gpu):
    rows, filters = torch.ones(ROWS, 9, device=gpu), hostile_filters(gpu)
    for offset in (torch.tensor([-3], device=gpu), torch.arange(2 * ROWS, device=gpu)[::2] << 33):
        for guarded in (guard.limit, lambda *arguments: guard.normalize(*arguments)[2]):
            for leftover in guard.scratch(rows, filters, offset)[1]:
                leftover.zero_()
            first_numbers, top_k, top_p = guarded(rows, filters, offset)
            assert torch.equal(first_numbers, offset * 256)
            assert top_k.tolist() == [2, 9, 2, 9, 2, 2, 9, 9, 9, 1, 9, 3]
            expected = [0.5, 16, 0.5, 16, 1e-20, 0.9, 0.7, 0.9, 16, 0.9, 1e-20, 1e-20]
            assert torch.equal(top_p.cpu(), torch.tensor(expected))
    _, top_k, top_p = guard.limit(rows, FilterArgs(1.0, 3, 0.25))
    assert (top_k.tolist(), top_p.tolist()) == ([3] * ROWS, [0.25] * ROWS)


@widths
@dtypes
def test_normalize(gpu, width, dtype):
    weights = seeded_logits(ROWS, width, "cpu").softmax(1) * 100
    weights[0, -1], weights[1, width // 2], weights[2, -1], weights[3] = NAN, INF, -1e-3, 0
    weights[4, :-1], weights[4, -1] = -0.0, torch.finfo(dtype).smallest_normal / 4
    weights[5, 0], weights[6] = torch.finfo(dtype).max, torch.finfo(dtype).max
    check_normalize(weights.to(gpu, dtype))


@widths
@dtypes
def test_scale_and_mask(gpu, width, dtype):
    check_scale_and_mask(hostile_logits(width, gpu, dtype))


@dtypes
@pytest.mark.parametrize("width", [20_000, 20_001])
def test_a_view_gives_the_bits_of_its_copy(gpu, width, dtype):
    storage = seeded_logits(4, 2 * width + 4, gpu, dtype).abs()
    views = storage[:, :width], storage[:, 1 : width + 1], storage[:, : 2 * width : 2], storage[0, :width].expand(3, -1)
    for view in (*views, storage.flatten()[: 3 * (width + 1)].view(3, -1)[:, :width]):
        assert torch.equal(guard.normalize(view, FilterArgs())[0], guard.normalize(view.contiguous(), FilterArgs())[0])
        assert torch.equal(guard.scale(view, 1.0)[0], guard.scale(view.contiguous(), 1.0)[0])


@dtypes
@pytest.mark.parametrize("width", [1, 6, 3001])
def test_the_fused_filter_takes_any_values_as_they_are(device, width, dtype):
    """On the CPU the reference stands in for the kernel."""
    logits, filters = hostile_logits(width, device, dtype), hostile_filters(device)
    logits[5:, [width // 3, -1]] = 11  # close enough to the others to leave top-p a choice
    found, expected = (each.compute_probs(logits, filters) for each in (cuda_impl, torch_impl))
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-30)
    found = cuda_impl._fused_filter(logits, filters, Ties.ALL_KEPT, as_probs=True)
    torch.testing.assert_close(found, torch_impl.compute_probs(logits, filters, False), rtol=1e-4, atol=1e-30)
    filters = filters._replace(temperature=1.0)
    assert torch.equal(cuda_impl.filter_logits(logits, filters), torch_impl.filter_logits(logits, filters))


@pytest.mark.parametrize("offsets", [[-3], [(1 << 33) + row for row in range(ROWS)]], ids=["shared", "per row"])
def test_the_fused_filter_gives_flashinfer_safe_rows_and_offsets(device, mocker, offsets):
    draw, mark = mocker.patch.object(flashinfer, "draw_soonest"), mocker.patch.object(guard, "mark_bad_rows")
    logits, offset = hostile_logits(6, device, torch.float32), torch.tensor(offsets, device=device)
    cuda_impl.draw_from_logits(logits, hostile_filters(device), randomness(device)["seed"], offset, True)
    probs, _, first_numbers = draw.call_args.args
    assert probs[:4].tolist() == [[1, 0, 0, 0, 0, 0]] * 4
    assert torch.equal(first_numbers, offset * 256)
    assert mark.call_args.args[0].tolist() == [1] * 4 + [0] * (ROWS - 4)
