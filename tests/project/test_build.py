"""The build: which compiler and targets it takes, and what the compiler made of the kernel."""

import re
import runpy
import subprocess
from importlib import metadata
from pathlib import Path

import pytest

from tests.project.convergence import barriers_left_open

ROOT = Path(__file__).parents[2]
BUILT = ROOT / "build/cuda/launch"
# The build's time follows the count of PTX instructions, which is for one architecture.
INSTRUCTIONS = 110_000
# Bytes of stack, and of spill stores and loads in the kernel's own body. A reload there costs every step.
STACK, SPILLS, RELOADS = 400, 48, 0
CALLED_SPILLS = 256  # in any function that it calls

needs_a_build = pytest.mark.skipif(not BUILT.exists(), reason="needs the compiler's files, from a build in this folder")


@needs_a_build
def test_the_kernel_keeps_to_its_budget_of_instructions():
    counts = [len(re.findall(r"^\s+[a-z@].*;", path.read_text(), re.MULTILINE)) for path in BUILT.glob("*.ptx")]
    assert 0 < max(counts) <= INSTRUCTIONS


@needs_a_build
def test_the_kernel_keeps_to_its_budget_of_stack_and_spills():
    report = (BUILT / "report.txt").read_text()
    found = re.findall(r"properties for (\S+)\s+(\d+) bytes stack frame, (\d+) bytes spill stores, (\d+)", report)
    assert any("fused_kernel" in name for name, *_ in found)
    for name, stack, spills, reloads in found:
        if "fused_kernel" in name:
            assert int(stack) <= STACK
            assert int(spills) <= SPILLS
            assert int(reloads) <= RELOADS
        assert int(spills) <= CALLED_SPILLS, name


@needs_a_build
def test_the_kernel_leaves_no_convergence_barrier_open():
    """To mend one, put `uniform()` around the condition of the branch that leaves, or replace a `break`."""
    (nvdisasm,) = [file.locate() for file in metadata.files("nvidia-cuda-nvdisasm") if file.name == "nvdisasm"]
    listings = [subprocess.check_output([nvdisasm, "-c", path], text=True) for path in BUILT.glob("*.cubin")]
    assert listings
    assert [found for listing in listings for found in barriers_left_open(listing, "fused_kernel")] == []


@pytest.mark.parametrize(
    ("way_out", "called", "left_open"),
    [
        ("@P0 CALL.REL.NOINC `($f)", "BSSY B0, `(.L_2)", ["00"]),
        ("@P0 CALL.REL.NOINC `($f)", "BSSY B1, `(.L_2)", []),
        ("@!P0 BRA P1, `(.L_1)", "BSSY B1, `(.L_2)", ["00"]),
        ("@P0 RET.REL.NODEC R2 `(_Z1k)", "NOP", ["00"]),
        ("@P0 EXIT", "NOP", []),
    ],
)
def test_a_barrier_that_is_left_open_is_found(way_out, called, left_open):
    listing = f"""
        _Z1k:
        /*00*/ BSSY B0, `(.L_1) ;
        /*10*/ {way_out} ;
        /*20*/ BSYNC B0 ;
        .L_1:
        /*30*/ BSSY B0, `(.L_2) ;
        /*40*/ EXIT ;
        $f:
        /*50*/ {called} ;
        .L_2:
        /*60*/ EXIT ;
    """
    assert [found.address for found in barriers_left_open(listing, "1k")] == left_open


@pytest.fixture
def setup(mocker, monkeypatch):
    mocker.patch("setuptools.setup")
    for name in ("CUDA_HOME", "CUDA_PATH", "TRT_SAMPLER_CUDA_ARCHS"):
        monkeypatch.delenv(name, raising=False)
    return runpy.run_path(ROOT / "setup.py")


def program(path, output):
    path.parent.mkdir(parents=True)
    path.write_text(f"#!/bin/sh\necho '{output}'\n")
    path.chmod(0o755)
    return path


def toolkit(folder, release):
    archs = " ".join(f"compute_{arch}" for arch in (75, 80, 89, 90, 100, 103, 120))
    return program(folder / "bin/nvcc", f"release {release}, {archs}")


def test_a_toolkit_too_old_for_the_source_is_passed_over(setup, tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_HOME", str(toolkit(tmp_path / "old", "11.8").parents[1]))
    newer = toolkit(tmp_path / "new", "12.4")
    monkeypatch.setenv("PATH", str(newer.parent))
    assert setup["find_nvcc"]() == newer


def test_a_toolkit_in_its_usual_place_comes_before_the_one_from_pypi(setup, tmp_path, monkeypatch):
    usual = toolkit(tmp_path / "usual", "12.4")
    toolkit(tmp_path / "nvidia/cu13", "13.0")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PATH", "")
    monkeypatch.setitem(setup["find_nvcc"].__globals__, "USUAL_NVCC", usual)
    assert setup["find_nvcc"]() == usual


@pytest.mark.parametrize(
    ("asked", "gpus", "codes"),
    [
        pytest.param("", None, ["sm_80", "sm_90,compute_90"], id="no driver"),
        pytest.param("", "No devices were found", ["sm_80", "sm_90,compute_90"], id="no GPU"),
        pytest.param("", "7.5", ["sm_80", "sm_90,compute_90"], id="a GPU that is too old"),
        pytest.param("", "8.9", ["sm_89,compute_80"], id="one GPU"),
        pytest.param("", "9.0\n12.0\n9.0", ["sm_90,sm_120,compute_90"], id="two kinds"),
        pytest.param("", "13.0", ["sm_90,compute_90"], id="a GPU that is newer than the toolkit"),
        pytest.param("8.0", "9.0", ["sm_80,compute_80"], id="asked for"),
        pytest.param("all", "9.0", ["sm_80", "sm_90,sm_100,sm_120,compute_90"], id="all"),
    ],
)
def test_the_targets_follow_the_machine_and_keep_ptx_for_later_gpus(setup, tmp_path, monkeypatch, asked, gpus, codes):
    """PTX runs on its own architecture and every later one, so that of sm_120 would leave out sm_110."""
    if gpus is not None:
        program(tmp_path / "driver/nvidia-smi", gpus)
    monkeypatch.setenv("PATH", str(tmp_path / "driver"))
    monkeypatch.setenv("TRT_SAMPLER_CUDA_ARCHS", asked)
    assert re.findall(r"code=\[(.*?)\]", " ".join(setup["arch_flags"](toolkit(tmp_path, "13.0")))) == codes


@pytest.mark.parametrize("asked", ["75 80", "native"])
def test_targets_that_cannot_be_built_are_refused_by_name(setup, tmp_path, monkeypatch, asked):
    monkeypatch.setenv("TRT_SAMPLER_CUDA_ARCHS", asked)
    with pytest.raises(SystemExit, match=f"TRT_SAMPLER_CUDA_ARCHS.*{asked}"):
        setup["arch_flags"](toolkit(tmp_path, "13.0"))
