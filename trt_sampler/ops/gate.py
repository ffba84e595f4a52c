"""What stands between this package and FlashInfer: is it there, and do its kernels build?"""

import functools
import importlib
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType

import torch
from packaging.version import InvalidVersion, Version

MIN_FLASHINFER_VERSION = "0.6.4"
_SEED_PER_ROW_VERSION = "0.7.2"  # earlier ones accept a seed and an offset for each row, and read only the first

_PREBUILT = "install flashinfer-jit-cache and flashinfer-cubin, in the version of flashinfer-python"

# What the build prints, and what to do about it. A failed build echoes its nvcc command lines, so a
# symptom must be more than the name of a tool.
_FIXES = {
    ("cannot find -lcuda",): (
        "The linker finds no libcuda: add the directory of libcuda.so, or $CUDA_HOME/lib64/stubs, to LIBRARY_PATH"
    ),
    ("curand.h: no such file", "curand_kernel.h: no such file"): (
        "cuRAND's headers are missing: install the CUDA toolkit's libcurand-dev package"
    ),
    ("could not find nvcc", "nvcc not found", "nvcc: not found", "nvcc: no such file", "bin/nvcc'"): (
        "There is no nvcc: install the CUDA toolkit and point CUDA_HOME at it"
    ),
    ("no such file or directory: 'ninja'",): "There is no ninja: run `pip install ninja`",
    ("unsupported gpu architecture", "requires gpus with", "no supported cuda arch", "no kernel image"): (
        "This GPU is unsupported by the toolkit or by FlashInfer: use sm_80 or later, with a CUDA toolkit "
        "that knows it, and check FLASHINFER_CUDA_ARCH_LIST"
    ),
    ("jit compilation is disabled",): "Compiling is switched off: unset FLASHINFER_DISABLE_JIT",
}

_passed: tuple[object, object] | None = None  # the module that last passed the gate, and its version


class KernelBuildError(RuntimeError):
    """FlashInfer imports, but a kernel of its would not build or launch."""


def require_flashinfer() -> ModuleType:
    """Return the `flashinfer` module; raise ImportError if it is missing, broken or too old."""
    global _passed
    module = sys.modules.get("flashinfer")
    if module is not None and (module, getattr(module, "__version__", None)) == _passed:
        return module
    try:
        module = _import_flashinfer()
    except Exception as error:  # a half-installed CUDA stack raises OSError, RuntimeError and more
        if isinstance(error, ModuleNotFoundError) and error.name == "flashinfer":
            raise _unusable("it is not installed") from error
        raise _unusable(f"importing it raised {type(error).__name__}: {error}") from error
    version = getattr(module, "__version__", None)
    if not _is_at_least(str(version), MIN_FLASHINFER_VERSION):
        raise _unusable(f"the installed one reports version {version}")
    _passed = module, version
    return module


def flashinfer_version() -> str:
    """The version in use. Raises as `require_flashinfer` does."""
    return str(require_flashinfer().__version__)


def flashinfer_is_at_least(version: str) -> bool:
    return _is_at_least(require_flashinfer().__version__, version)


def require_seed_support(seed: torch.Tensor, offset: torch.Tensor, *_: object) -> None:
    """`require_flashinfer`, and ValueError if that version would not read all of `seed` and `offset`."""
    if not flashinfer_is_at_least(_SEED_PER_ROW_VERSION) and (seed.numel() > 1 or offset.numel() > 1):
        raise ValueError(
            f"a seed or an offset for each row needs FlashInfer {_SEED_PER_ROW_VERSION} or later, since "
            f"{flashinfer_version()} reads only the first. Upgrade it, give tensors of shape [1], or call "
            "sample_logits, which takes a seed for each row with every version."
        )


@contextmanager
def diagnose_build_failure() -> Iterator[None]:
    """Turns whatever a FlashInfer call raises into a KernelBuildError that names the fix.

    Any call may be the one that compiles, and arguments are checked before this point.
    """
    try:
        yield
    except (KernelBuildError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        raise KernelBuildError(_diagnosis(error)) from error


def _import_flashinfer() -> ModuleType:
    # Kernels that sampling never uses fill a screen with deprecation warnings as they are imported.
    # A filter would not do: CUTLASS installs one of its own in front, on the way.
    with warnings.catch_warnings(record=True) as caught:
        module = importlib.import_module("flashinfer")
    for warning in caught:
        if not issubclass(warning.category, DeprecationWarning):
            warnings.showwarning(warning.message, warning.category, warning.filename, warning.lineno)
    return module


@functools.cache
def _is_at_least(found: str, needed: str) -> bool:
    try:
        return Version(found) >= Version(needed)
    except InvalidVersion:
        return False


def _unusable(found: str) -> ImportError:
    return ImportError(
        f"trt_sampler needs FlashInfer {MIN_FLASHINFER_VERSION} or later, but {found}. "
        f'Run: pip install --upgrade "flashinfer-python>={MIN_FLASHINFER_VERSION}"',
        name="flashinfer",
    )


def _diagnosis(error: Exception) -> str:
    lines = [line.strip() for line in str(error).splitlines()] or [""]
    for symptoms, fix in _FIXES.items():
        for line in lines:
            if any(symptom in line.lower() for symptom in symptoms):
                return f"FlashInfer's kernels do not build ({line}). {fix}; or {_PREBUILT}."
    return (
        f"FlashInfer's kernels do not build or launch ({type(error).__name__}: {lines[0]}). "
        f"Building them takes nvcc, ninja, cuRAND's headers and libcuda; to need none of these, {_PREBUILT}."
    )
