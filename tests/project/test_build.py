"""The build: which compiler and targets it takes, and what the compiler made of the kernel."""

import re
import runpy
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
# Bytes of stack, and of spill stores in the kernel's own body, which streams the row. A spill there costs every step.
BUDGETS = {"step": (384, 48), "general": (456, 48), "stateless": (256, 56), "spilled": (480, 48), "elect": (64, 0)}
CALLED_SPILLS = 256  # in any function that it calls, apart from the dense stream
DENSE_STREAM, DENSE_SPILLS = "streamILNS0_11AdjustmentsE3E", 1024  # only a row that is adjusted in full takes it


@pytest.mark.parametrize("build", BUDGETS)
def test_the_kernel_keeps_to_its_budget_of_stack_and_spills(build):
    log = ROOT / f"build/cuda/{build}.log"
    if not log.exists():
        pytest.skip("needs the compiler's logs, from a build in this folder")
    found = re.findall(r"properties for (\S+)\s+(\d+) bytes stack frame, (\d+) bytes spill stores", log.read_text())
    kernels = [(int(stack), int(spills)) for name, stack, spills in found if f"{build}_kernel" in name]
    assert max(stack for stack, _ in kernels) <= BUDGETS[build][0]
    assert max(spills for _, spills in kernels) <= BUDGETS[build][1]
    for name, _, spills in found:
        assert int(spills) <= (DENSE_SPILLS if DENSE_STREAM in name else CALLED_SPILLS), name


@pytest.fixture
def setup(mocker, monkeypatch):
    mocker.patch("setuptools.setup")
    for name in ("CUDA_HOME", "CUDA_PATH", "TRT_SAMPLER_CUDA_ARCHS"):
        monkeypatch.delenv(name, raising=False)
    return runpy.run_path(ROOT / "setup.py")


def toolkit(folder, release):
    nvcc = folder / "bin/nvcc"
    nvcc.parent.mkdir(parents=True)
    nvcc.write_text(f"#!/bin/sh\necho release {release}, compute_80 compute_90 compute_100 compute_120\n")
    nvcc.chmod(0o755)
    return nvcc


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


@pytest.mark.parametrize(("asked", "ptx"), [("", "compute_90"), ("80", "compute_80")])
def test_a_gpu_without_machine_code_finds_ptx_that_it_can_compile(setup, tmp_path, monkeypatch, asked, ptx):
    """PTX runs on its own architecture and every later one, so that of sm_120 would leave out sm_110."""
    monkeypatch.setenv("TRT_SAMPLER_CUDA_ARCHS", asked)
    assert setup["arch_flags"](toolkit(tmp_path, "13.0"))[-1].endswith(f",{ptx}]")
