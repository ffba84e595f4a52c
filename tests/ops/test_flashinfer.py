"""What reaches FlashInfer's kernels. Its Python runs on the CPU, and a mock stands in for what it compiles."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tests.ops.helpers import INF, randomness
from trt_sampler import sampling_utils as ops
from trt_sampler.ops import cuda_impl, flashinfer, guard, scratch
from trt_sampler.ops.arguments import FilterArgs

K, P = torch.tensor([2, 0], dtype=torch.int32), torch.tensor([0.5, 0.9])


@pytest.fixture(autouse=True)
def gpu(mocker):
    properties = mocker.patch.object(flashinfer, "_gpu").return_value
    properties.configure_mock(major=9, multi_processor_count=132)
    return properties


@pytest.fixture
def kernels(mocker):
    sampling = ops.require_flashinfer().sampling
    compiled = mocker.patch.object(sampling, "gen_sampling_module").return_value.build_and_load()
    mocker.patch.object(sampling, "get_sampling_module", return_value=sampling.get_sampling_module.__wrapped__())
    return compiled


def pretend(mocker, version):
    mocker.patch.object(ops.require_flashinfer(), "__version__", version)


@pytest.mark.parametrize(
    ("name", "top_k", "top_p"),
    [("sampling", None, None), ("top_k_sampling", K, None), ("top_p_sampling", None, P), ("top_p_sampling", None, 0.5)],
)
def test_a_draw_launches_what_the_public_function_does(kernels, name, top_k, top_p):
    probs, source, name = torch.ones(2, 4), randomness("cpu"), f"{name}_from_probs"
    tokens = flashinfer.draw(probs, *source.values(), top_k, top_p)
    limits = [each for each in (top_k, top_p) if each is not None]
    public_tokens = getattr(ops.require_flashinfer().sampling, name)(probs, *limits, deterministic=True, **source)
    ours, public = (call.args for call in getattr(kernels, name).call_args_list)
    assert ours[1] is tokens
    for mine, theirs in zip(ours, public, strict=True):
        is_result = theirs is public_tokens or getattr(theirs, "dtype", None) is torch.bool
        assert is_result or mine is theirs


@pytest.mark.parametrize("offsets", [[7], [7, 8, 9, 10, 11]], ids=["shared", "per row"])
def test_each_chunk_of_a_tall_batch_gets_its_own_rows_and_noise(kernels, mocker, offsets):
    mocker.patch.object(flashinfer, "_MAX_ROWS", 2)
    probs, top_p = torch.rand(5, 3), torch.rand(5)
    assert flashinfer.draw(probs, torch.tensor([1]), torch.tensor(offsets), None, top_p).shape == (5,)
    calls = [call.args for call in kernels.top_p_sampling_from_probs.call_args_list]
    assert all(call[0].data_ptr() % 16 == 0 for call in calls)
    assert torch.equal(torch.cat([call[0] for call in calls]), probs)
    assert torch.equal(torch.cat([call[-7] for call in calls]), top_p)
    assert [call[-2][0].item() for call in calls] == [offsets[2 * n % len(offsets)] + (n << 48) for n in range(3)]


@pytest.mark.parametrize(("num_sms", "kernel"), [(132, "top_p_sampling_from_probs"), (16, "sampling_from_probs")])
def test_a_gpu_of_few_sms_never_meets_flashinfers_clusters(kernels, mocker, gpu, num_sms, kernel):
    pretend(mocker, "0.7.4")
    gpu.multi_processor_count = num_sms
    flashinfer.draw_soonest(torch.ones(1, 128_256), *randomness("cpu").values())
    assert [name for name, *_ in kernels.method_calls] == [kernel]


@pytest.mark.parametrize(("version", "num_sms"), [("0.6.4", 132), ("0.6.13", 132), ("0.7.8", 16)])
def test_a_top_k_mask_that_can_hang_is_never_launched(kernels, mocker, gpu, version, num_sms):
    pretend(mocker, version)
    gpu.multi_processor_count = num_sms
    assert cuda_impl.mask_top_k(torch.tensor([[1.0, 3, 2]]), FilterArgs(top_k=2)).tolist() == [[-INF, 3, 2]]
    assert not kernels.method_calls


@pytest.mark.parametrize(
    ("version", "top_k", "guarded_with"),
    [
        ("0.6.14", K, [1]),
        ("0.6.14", 2, []),
        ("0.7.8", K, []),
        ("0.7.8", K.long(), [0]),
        ("0.7.8", K.repeat(2)[::2], [0]),
        ("0.7.8", 2, []),
    ],
)
def test_top_k_is_guarded_unless_the_mask_survives_it(kernels, mocker, version, top_k, guarded_with):
    pretend(mocker, version)
    mocker.patch("flashinfer.sampling._get_row_states_buffer", create=True)
    limit, mend = mocker.patch.object(guard, "limit"), mocker.patch.object(guard, "mask_bad_rows")
    limit.return_value.top_k = K.clone()
    masked = cuda_impl.mask_top_k(logits := torch.ones(2, 4), FilterArgs(top_k=top_k))
    assert [call.args[-1] for call in limit.call_args_list] == guarded_with
    _, out, tensor, number, _ = kernels.top_k_mask_logits.call_args.args
    assert (tensor if tensor is not None else number) is (limit.return_value.top_k if guarded_with else top_k)
    assert list(map(id, mend.call_args.args)) == [id(logits), id(out), id(top_k)]
    assert masked is out


def test_softmax_brings_its_own_scratch(kernels):
    for _ in range(2):
        flashinfer.softmax(torch.zeros(1, 8))
    first, second = (call.args[0] for call in kernels.softmax.call_args_list)
    assert first.data_ptr() != second.data_ptr()


def test_scratch_is_shared_only_by_one_threads_ops_on_the_default_stream(mocker):
    stream = mocker.patch("torch._C._cuda_getCurrentRawStream", return_value=0, create=True)
    get = scratch.reused(lambda device, size: [device, size])
    rows, elsewhere = (mocker.Mock(is_cuda=True, device=torch.device("cuda", index)) for index in (0, 1))
    kept = get(rows, 3)
    assert get(rows, 3) is kept
    assert (kept, get(rows, 4), get(elsewhere, 3)) == ([rows.device, 3], [rows.device, 4], [elsewhere.device, 3])
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(get, rows, 3).result() is not kept
    stream.return_value = 77
    assert kept is not get(rows, 3) is not get(rows, 3)
