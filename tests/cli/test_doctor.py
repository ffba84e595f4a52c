import sys
from types import SimpleNamespace

import pytest

from trt_sampler import backends, sampling_utils
from trt_sampler.cli import build_parser, doctor


@pytest.fixture
def run_doctor(capsys):
    """Returns the exit status, and each printed line under its subject."""

    def run(*arguments):
        status = doctor.run(build_parser().parse_args(["doctor", *arguments]))
        return status, {line.split()[1]: line for line in capsys.readouterr().out.splitlines()}

    return run


@pytest.fixture
def gpu_machine(mocker):
    sampling_utils.require_flashinfer()
    mocker.patch("torch.cuda.is_available", return_value=True)
    mocker.patch("torch.cuda.get_device_name", return_value="NVIDIA H100")
    mocker.patch("torch.cuda.get_device_capability", return_value=(9, 0))
    extension = SimpleNamespace(path="/lib/kernels.so", architectures="sm_80 sm_90")
    return SimpleNamespace(
        load_extension=mocker.patch.object(backends, "load_extension", return_value=extension),
        sampler=mocker.patch.object(doctor, "TorchSampler"),
    )


def test_no_gpu_is_no_failure(run_doctor, gpu_machine, mocker):
    mocker.patch("torch.cuda.is_available", return_value=False)
    gpu_machine.load_extension.side_effect = RuntimeError("build it")
    status, lines = run_doctor()
    assert status == 0
    assert sampling_utils.flashinfer_version() in lines["FlashInfer"]
    assert 'device="cpu"' in lines["GPU"]
    assert "build it" in lines["extension"]
    assert "not tried" in lines["kernels"]


def test_a_healthy_machine_launches_what_was_asked_for(run_doctor, gpu_machine):
    status, lines = run_doctor("--backend", "flashinfer", "--vocab-size", "99")
    assert status == 0
    assert "NVIDIA H100, sm_90" in lines["GPU"]
    assert "/lib/kernels.so, for sm_80 sm_90" in lines["extension"]
    settings = gpu_machine.sampler.Args.call_args.kwargs
    assert (settings["backend"], settings["vocab_size"], settings["device"]) == ("flashinfer", 99, "cuda")


@pytest.mark.parametrize(
    ("versions", "vllm", "sglang"),
    [
        ([None, None], "note  vLLM        not installed", "not installed. The plug-in supports 1.0.1"),
        (["0.35.0", "1.0.1"], "ok    vLLM        0.35.0. Start it with --worker-cls", "--sampling-backend trt_sampler"),
        (["9.0", "0.9"], "9.0, which the plug-in will check first. It supports 0.35.0 and", "will check"),
    ],
)
def test_both_engines_are_reported_and_neither_is_required(run_doctor, gpu_machine, mocker, versions, vllm, sglang):
    for engine, version in zip((doctor.VLLM, doctor.SGLANG), versions, strict=True):
        mocker.patch.object(engine, "installed_version", return_value=version)
    status, lines = run_doctor()
    assert status == 0
    assert vllm in lines["vLLM"]
    assert sglang in lines["SGLang"]


def test_missing_flashinfer_fails_with_the_pip_command(run_doctor, gpu_machine, monkeypatch):
    monkeypatch.setitem(sys.modules, "flashinfer", None)
    status, lines = run_doctor()
    assert status == 1
    assert "pip install" in lines["FlashInfer"]
    gpu_machine.sampler.assert_not_called()


@pytest.mark.parametrize(("part", "subject"), [("load_extension", "extension"), ("sampler", "kernels")])
def test_a_gpu_that_cannot_be_used_fails_with_the_fix(run_doctor, gpu_machine, part, subject):
    getattr(gpu_machine, part).side_effect = RuntimeError("the fix")
    status, lines = run_doctor()
    assert status == 1
    assert lines[subject].split() == ["FAIL", subject, "the", "fix"]


def test_nvcc_is_looked_for_where_flashinfer_looks(run_doctor, gpu_machine, monkeypatch, tmp_path):
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    assert "install the CUDA toolkit" in run_doctor()[1]["nvcc"]
    nvcc = tmp_path / "bin" / "nvcc"
    nvcc.parent.mkdir()
    nvcc.touch(mode=0o755)
    assert str(nvcc) in run_doctor()[1]["nvcc"]


@pytest.mark.gpu
def test_this_gpu_is_healthy(run_doctor):
    status, lines = run_doctor()
    assert status == 0
    assert "built and launched" in lines["kernels"]


@pytest.mark.parametrize(("backend", "is_told"), [("auto", True), ("flashinfer", False)])
def test_it_says_what_works_without_flashinfers_kernels(run_doctor, gpu_machine, backend, is_told):
    gpu_machine.sampler.side_effect = RuntimeError("FlashInfer's kernels did not build.")
    assert ("custom_generate work without" in run_doctor("--backend", backend)[1]["kernels"]) == is_told
