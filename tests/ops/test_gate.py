import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import trt_sampler
from trt_sampler import TorchSampler
from trt_sampler import sampling_utils as ops
from trt_sampler.speculative import SpecWorkerBase

PIP_COMMAND = 'pip install --upgrade "flashinfer-python>=0.6.4"'
ROOT = Path(trt_sampler.__file__).parents[1]


def make_args(**settings):
    return TorchSampler.Args(vocab_size=8, max_num_sequences=1, max_seq_len=16, **{"device": "cpu"} | settings)


@pytest.fixture
def install(monkeypatch, tmp_path):
    """Puts a package with the given source in FlashInfer's place."""

    def install(source):
        (tmp_path / "flashinfer.py").write_text(source)
        monkeypatch.syspath_prepend(tmp_path)
        monkeypatch.setitem(sys.modules, "flashinfer", None)  # so that the entry is restored afterwards
        del sys.modules["flashinfer"]

    return install


@pytest.mark.parametrize("version", ["0.6.4", "0.6.4.post1", "0.6.10", "0.6.5rc1", "0.7.0+cu130", "1.0"])
def test_a_recent_version_passes(mocker, version):
    mocker.patch.object(ops.require_flashinfer(), "__version__", version)
    assert ops.flashinfer_version() == version


@pytest.mark.parametrize("version", ["0.6.3", "0.6.4rc1", "0.6.4.dev1", "0.0.0+unknown", "nightly", None])
def test_an_old_or_unreadable_version_is_refused(mocker, version):
    mocker.patch.object(ops.require_flashinfer(), "__version__", version)
    with pytest.raises(ImportError) as caught:
        ops.require_flashinfer()
    assert f"version {version}" in str(caught.value)
    assert PIP_COMMAND in str(caught.value)


@pytest.mark.parametrize("build", [TorchSampler, SpecWorkerBase])
@pytest.mark.parametrize(
    "settings", [{}, {"device": "cuda"}, {"backend": "flashinfer"}, {"on_build_failure": "warn"}], ids=str
)
@pytest.mark.parametrize(
    ("source", "found"),
    [
        pytest.param("raise ModuleNotFoundError(name='flashinfer')", "not installed", id="missing"),
        pytest.param("import tvm_ffi_gone", "No module named 'tvm_ffi_gone'", id="lacks a requirement"),
        pytest.param("raise OSError('libcudart.so.13')", "OSError: libcudart.so.13", id="broken"),
        pytest.param("__version__ = '0.6.3'", "version 0.6.3", id="old"),
    ],
)
def test_construction_is_refused_whatever_the_settings(install, build, settings, source, found):
    install(source)
    with pytest.raises(ImportError, match=r"needs FlashInfer 0\.6\.4 or later") as caught:
        build(make_args(**settings))
    assert found in str(caught.value)
    assert PIP_COMMAND in str(caught.value)


def test_a_broken_import_is_chained(install):
    install("raise OSError('libcudart.so.13')")
    with pytest.raises(ImportError) as caught:
        ops.require_flashinfer()
    assert isinstance(caught.value.__cause__, OSError)


def test_only_deprecation_warnings_of_the_import_are_dropped(install):
    install(
        "import warnings; warnings.simplefilter('always'); __version__ = '0.7.0'\n"
        "warnings.warn('noise', DeprecationWarning); warnings.warn('old driver')"
    )
    with pytest.warns(UserWarning, match="old driver") as caught:
        ops.require_flashinfer()
    assert len(caught) == 1


@pytest.mark.parametrize(
    ("name", "parameters"),
    [
        ("sampling_from_probs_op", ()),
        ("top_k_sampling_from_probs_op", (2,)),
        ("top_p_sampling_from_probs_op", (0.5,)),
        ("top_k_top_p_sampling_from_logits_op", (2, 0.5)),
        ("sampling_batch_spec_dec_one_model", (1.0, 2, 0.5)),
        ("sampling_batch_spec_dec_one_model_for_rejection", (1.0, 2, 0.5)),
        ("top_k_mask_logits_op", (2,)),
        ("softmax_op", (1.0,)),
        ("top_p_renorm_probs_op", (0.5,)),
        ("compute_probs_from_logits", (1.0, 2, 0.5)),
        ("filter_logits", (2, 0.5)),
    ],
)
def test_an_op_without_flashinfer_raises_the_same_error(monkeypatch, device, name, parameters):
    monkeypatch.setitem(sys.modules, "flashinfer", None)
    with pytest.raises(ImportError, match="not installed"):
        getattr(ops, name)(torch.ones(2, 4, device=device), *parameters)


def run_python(script, path):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, [ROOT, *path]))}
    # -S leaves site-packages off the path, so that PYTHONPATH is all there is.
    done = subprocess.run([sys.executable, "-S", "-c", script], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_with_flashinfer_really_absent(tmp_path):
    path = []
    for number, directory in enumerate(map(Path, sys.path)):
        if (directory / "flashinfer").exists():
            mirror = tmp_path / str(number)
            mirror.mkdir()
            for entry in directory.iterdir():
                if "flashinfer" not in entry.name:
                    (mirror / entry.name).symlink_to(entry.absolute())
            directory = mirror
        path.append(directory)
    script = """
import importlib.util, torch
from trt_sampler import TorchSampler, sampling_utils
assert importlib.util.find_spec("flashinfer") is None
assert sampling_utils.greedy_search_sampling_batch(torch.eye(2))[0].tolist() == [0, 1]
try:
    TorchSampler(TorchSampler.Args(vocab_size=8, device="cpu"))
except ImportError as error:
    print(error)
"""
    output = run_python(script, path)
    assert "it is not installed" in output
    assert PIP_COMMAND in output
