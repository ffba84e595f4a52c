import pytest
import torch

from tests.ops.helpers import randomness
from trt_sampler import Request, SamplingParams, TorchSampler, backends
from trt_sampler import sampling_utils as ops
from trt_sampler.ops import cuda_impl, guard
from trt_sampler.ops.arguments import FilterArgs
from trt_sampler.speculative import SpecWorkerBase

NINJA = """Ninja build failed. Ninja output:
[1/4] /usr/local/cuda/bin/nvcc --generate-dependencies-with-compile -c sampling.cu -o sampling.cuda.o
FAILED: sampling.cuda.o
{}
ninja: build stopped: subcommand failed.
"""
NO_CURAND = NINJA.format("flashinfer/sampling.cuh:20:10: fatal error: curand.h: No such file or directory")


def make_args(**settings):
    return TorchSampler.Args(vocab_size=70_000, max_num_sequences=2, max_seq_len=16, **settings)


@pytest.fixture
def build(mocker):
    """The function that compiles FlashInfer's `sampling` module, made to fail."""
    ops.require_flashinfer()
    return mocker.patch("flashinfer.sampling.get_sampling_module", side_effect=RuntimeError(NO_CURAND))


@pytest.mark.parametrize(
    ("cause", "fix"),
    [
        (RuntimeError(NO_CURAND), "libcurand-dev"),
        (RuntimeError(NINJA.format("/usr/bin/ld: cannot find -lcuda: No such file")), "LIBRARY_PATH"),
        (RuntimeError(NINJA.format("/bin/sh: 1: /opt/cuda/bin/nvcc: not found")), "CUDA_HOME at it"),
        (
            RuntimeError("Could not find nvcc and default cuda_home='/usr/local/cuda' doesn't exist"),
            "no nvcc",
        ),
        (FileNotFoundError(2, "No such file or directory", "/opt/cuda/bin/nvcc"), "no nvcc"),
        (FileNotFoundError(2, "No such file or directory", "ninja"), "pip install ninja"),
        (RuntimeError(NINJA.format("nvcc fatal   : Unsupported gpu architecture 'compute_120a'")), "sm_80"),
        (RuntimeError("FlashInfer requires GPUs with sm75 or higher"), "sm_80"),
        (RuntimeError("JIT compilation is disabled via FLASHINFER_DISABLE_JIT"), "unset FLASHINFER"),
        (RuntimeError(NINJA.format("cc1plus: out of memory")), "takes nvcc, ninja"),
        (AssertionError(), "AssertionError"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_failed_build_names_its_fix(build, cause, fix):
    build.side_effect = cause
    with pytest.raises(RuntimeError, match=fix) as caught:
        ops.warm_up_flashinfer("cuda", 8, on_build_failure="raise")
    assert "flashinfer-jit-cache and flashinfer-cubin" in str(caught.value)
    assert caught.value.__cause__ is cause


def test_warn_warns_once_with_the_fix(build):
    with pytest.warns(RuntimeWarning, match="libcurand-dev") as caught:
        assert ops.warm_up_flashinfer("cuda", 8, on_build_failure="warn") is False
    assert len(caught) == 1


def test_the_backend_that_needs_the_kernels_is_named(build):
    with pytest.raises(RuntimeError, match=r'libcurand-dev.* backend="flashinfer"') as caught:
        ops.FlashInferDrawer("cuda", 8, 2, seed=0)
    assert caught.value.__cause__ is build.side_effect


def test_running_out_of_memory_is_no_build_failure(build):
    build.side_effect = torch.OutOfMemoryError()
    with pytest.raises(torch.OutOfMemoryError):
        ops.warm_up_flashinfer("cuda", 8, on_build_failure="warn")


def test_an_op_called_directly_raises_the_same_error(build, mocker):
    mocker.patch.object(guard, "_launch")
    with pytest.raises(RuntimeError, match="libcurand-dev"):
        cuda_impl.draw_from_probs(torch.ones(1, 4), FilterArgs(), *randomness("cpu").values(), True)


@pytest.mark.parametrize("backend", ["auto", "flashinfer"])
def test_the_cpu_builds_nothing(build, backend):
    TorchSampler(make_args(device="cpu", backend=backend))
    build.assert_not_called()


@pytest.mark.parametrize("constructor", [TorchSampler, SpecWorkerBase])
def test_cuda_without_a_gpu_is_refused_not_replaced(build, mocker, constructor):
    mocker.patch("torch.cuda.is_available", return_value=False)
    with pytest.raises(RuntimeError, match="device"):
        constructor(make_args(device="cuda", on_build_failure="warn"))


def test_cuda_without_the_extension_is_refused_not_replaced(build, mocker, tmp_path):
    mocker.patch("torch.cuda.is_available", return_value=True)
    mocker.patch("trt_sampler.backends.library.LIBRARY", tmp_path / "absent.so")
    backends.load_extension.cache_clear()
    with pytest.raises(RuntimeError, match=r"absent\.so.*pip install"):
        TorchSampler(make_args(device="cuda", on_build_failure="warn"))


@pytest.mark.gpu
@pytest.mark.parametrize("constructor", [TorchSampler, SpecWorkerBase])
def test_construction_raises(build, constructor):
    with pytest.raises(RuntimeError, match="libcurand-dev"):
        constructor(make_args())


@pytest.mark.gpu
def test_the_flashinfer_backend_raises_despite_warn(build):
    with pytest.raises(RuntimeError, match='backend="flashinfer"'):
        TorchSampler(make_args(backend="flashinfer", on_build_failure="warn"))


@pytest.mark.gpu
def test_after_the_warning_the_sampler_does_without_flashinfer(build):
    with pytest.warns(RuntimeWarning, match="libcurand-dev") as caught:
        sampler = TorchSampler(make_args(on_build_failure="warn"))
    assert len(caught) == 1
    build.reset_mock()
    request = Request([1], SamplingParams(temperature=0.8, top_k=5, max_tokens=1))
    sampler.add_request(request)
    logits = torch.zeros(1, 70_000, device="cuda")
    logits[0, 9] = 100
    sampler.update_requests(sampler.sample_async([request], logits))
    assert list(request.outputs[0].token_ids) == [9]
    build.assert_not_called()
    with pytest.raises(RuntimeError, match="libcurand-dev"):
        ops.softmax_op(logits)


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["auto", "flashinfer"])
def test_construction_launches_only_what_its_backend_can_reach(mocker, backend):
    module = ops.require_flashinfer().sampling.get_sampling_module()
    spies = {name: mocker.spy(module, name) for name in vars(module)}
    top_k_module, cake = mocker.patch("flashinfer.topk.get_topk_module"), mocker.patch("trt_sampler.ops.cake._cake")
    TorchSampler(make_args(backend=backend))
    draws = {"top_p_sampling_from_probs"} if backend == "flashinfer" else set()
    assert {name for name, spy in spies.items() if spy.called} - draws == {"sampling_from_probs"}
    assert spies["sampling_from_probs"].call_args.args[0].shape[1] == 70_000
    assert not top_k_module.called
    assert backend == "flashinfer" or not cake.called


@pytest.mark.gpu
def test_a_failed_build_of_cake_names_the_backend(mocker):
    cake = pytest.importorskip("flashinfer.cake_sampling")
    if torch.cuda.get_device_capability()[0] < 9:
        pytest.skip("Cake needs sm_90")
    mocker.patch.object(cake, "load_cake_sampling_module", side_effect=RuntimeError(NO_CURAND))
    with pytest.raises(RuntimeError, match=r'libcurand-dev.* backend="flashinfer"'):
        TorchSampler(make_args(backend="flashinfer"))
