"""`doctor`: one finding for each thing that the sampler needs."""

import argparse
import os
import platform
import shutil
from collections.abc import Iterator
from typing import Literal, NamedTuple

import torch

from trt_sampler import backends, sampling_utils
from trt_sampler.cli import terminal
from trt_sampler.common.extras import installed_version
from trt_sampler.integrations.plug_in import SGLANG, VLLM, Engine
from trt_sampler.sampler import TorchSampler


class Finding(NamedTuple):
    status: Literal["ok", "note", "FAIL"]  # a note is something missing that may never be needed
    subject: str
    detail: str


def run(args: argparse.Namespace) -> int:
    """Print one line for each finding. Returns 1 if the sampler cannot run on the best device here."""
    failed = False
    for finding in _findings(args):
        print(f"{finding.status:<5} {finding.subject:<11} {finding.detail}", flush=True)
        failed |= finding.status == "FAIL"
    return int(failed)


def _findings(args: argparse.Namespace) -> Iterator[Finding]:
    yield Finding("ok", "Python", platform.python_version())
    yield Finding("ok", "torch", f"{torch.__version__}, CUDA {torch.version.cuda or 'not built in'}")
    required = [_flashinfer(), _gpu(), _extension()]
    yield from required
    yield _jit_cache()
    yield _nvcc()
    yield from map(_engine, (VLLM, SGLANG))
    if any(finding.status != "ok" for finding in required):
        yield Finding("note", "kernels", "not tried: they need FlashInfer, a GPU and the extension")
    else:
        yield _kernels(args)


def _flashinfer() -> Finding:
    try:
        return Finding("ok", "FlashInfer", sampling_utils.flashinfer_version())
    except ImportError as error:
        return Finding("FAIL", "FlashInfer", str(error))


def _gpu() -> Finding:
    if not torch.cuda.is_available():
        fix = "check the driver with nvidia-smi" if torch.version.cuda else "install a CUDA build of torch"
        return Finding("note", "GPU", f'none, so only device="cpu" works. To use one, {fix}')
    major, minor = torch.cuda.get_device_capability()
    return Finding("ok", "GPU", f"{torch.cuda.get_device_name()}, sm_{major}{minor}")


def _extension() -> Finding:
    try:
        extension = backends.load_extension()
    except RuntimeError as error:
        return Finding("FAIL" if torch.cuda.is_available() else "note", "extension", str(error))
    return Finding("ok", "extension", f"{extension.path}, for {extension.architectures}")


def _jit_cache() -> Finding:
    if version := installed_version("flashinfer-jit-cache"):
        return Finding("ok", "JIT cache", f"flashinfer-jit-cache {version}")
    fix = "To skip that, install flashinfer-jit-cache and flashinfer-cubin"
    return Finding("note", "JIT cache", f"none, so FlashInfer may compile for minutes at first use. {fix}")


def _nvcc() -> Finding:
    # FlashInfer looks in the same order, and no further than CUDA_HOME if that is set.
    home = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH")
    if home:
        nvcc = shutil.which("nvcc", path=os.path.join(home, "bin"))
    else:
        nvcc = shutil.which("nvcc") or shutil.which("nvcc", path="/usr/local/cuda/bin")
    if nvcc is None:
        return Finding("note", "nvcc", "none. To compile, install the CUDA toolkit and point CUDA_HOME at it")
    return Finding("ok", "nvcc", nvcc)


def _engine(engine: Engine) -> Finding:
    version, supported = engine.installed_version(), " and ".join(engine.releases)
    if version is None:
        return Finding("note", engine.name, f"not installed. The plug-in supports {supported}")
    if engine.is_new():
        return Finding("note", engine.name, f"{version}, which the plug-in will check first. It supports {supported}")
    return Finding("ok", engine.name, f"{version}. Start it with {engine.flag}")


def _kernels(args: argparse.Namespace) -> Finding:
    try:
        with terminal.starting_kernels():
            TorchSampler(
                TorchSampler.Args(
                    vocab_size=args.vocab_size,
                    max_num_sequences=1,
                    max_seq_len=16,
                    device="cuda",
                    backend=args.backend,
                )
            )
    except RuntimeError as error:
        is_optional = args.backend == "auto" and "FlashInfer" in str(error)
        hint = " The command and custom_generate work without FlashInfer's kernels." * is_optional
        return Finding("FAIL", "kernels", f"{error}{hint}")
    return Finding("ok", "kernels", f'built and launched for backend="{args.backend}"')
