"""Builds cpp/ into one shared library, ahead of time. It needs nvcc and a host compiler, but no torch and no GPU."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_ext import build_ext

# Machine code for sm_80 also runs on sm_86 and sm_89. The last target is kept as PTX too, for later GPUs.
DEFAULT_ARCHS = "80 90 100 120"


def find_nvcc() -> Path:
    """A toolkit that the user named or has on the PATH, or else the one that pyproject.toml gets from PyPI."""
    homes = [Path(home) for home in (os.environ.get("CUDA_HOME"), os.environ.get("CUDA_PATH")) if home]
    candidates = [home / "bin/nvcc" for home in homes]
    if on_path := shutil.which("nvcc"):
        candidates.append(Path(on_path))
    candidates += [nvcc for folder in sys.path for nvcc in sorted(Path(folder).glob("nvidia/*/bin/nvcc"))]
    for nvcc in candidates:
        if nvcc.is_file() and "90" in known_archs(nvcc):
            return nvcc
    sys.exit("trt-sampler needs nvcc 12 or later: set CUDA_HOME, or build with pip's default build isolation.")


def known_archs(nvcc: Path) -> list[str]:
    listed = subprocess.run([nvcc, "--list-gpu-arch"], capture_output=True, text=True, check=False).stdout
    return re.findall(r"compute_(\d+)", listed)


def arch_flags(nvcc: Path) -> list[str]:
    asked = os.environ.get("TRT_SAMPLER_CUDA_ARCHS")
    archs = re.findall(r"\d+", asked.replace(".", "")) if asked else DEFAULT_ARCHS.split()
    if not asked:
        archs = [arch for arch in archs if arch in known_archs(nvcc)]
    if not archs or min(map(int, archs)) < 80:
        sys.exit(f'TRT_SAMPLER_CUDA_ARCHS must list targets from 80 up, such as "80 90", got {asked!r}')
    newest = max(archs, key=int)
    return [f"-gencode=arch=compute_{arch},code=sm_{arch}" for arch in archs] + [
        f"-gencode=arch=compute_{newest},code=compute_{newest}"
    ]


class BuildLibrary(build_ext):
    def get_ext_filename(self, fullname: str) -> str:
        return os.path.join(*fullname.split(".")) + ".so"  # it uses no Python ABI, so it carries no tag

    def build_extension(self, ext: Extension) -> None:
        nvcc, target = find_nvcc(), Path(self.get_ext_fullpath(ext.name))
        target.parent.mkdir(parents=True, exist_ok=True)
        # No fast math: flushed denormals would change the order of logits. The CUDA runtime is linked statically.
        flags = ["-O3", "-std=c++17", "--threads=0", "-shared", "-Xcompiler=-fPIC,-fvisibility=hidden"]
        libraries = f"-L{nvcc.parent.parent / 'lib'}"  # where the PyPI packages keep the runtime
        subprocess.run([nvcc, *flags, *arch_flags(nvcc), libraries, *ext.sources, "-o", target], check=True)


class AnyPythonWheel(bdist_wheel):
    def get_tag(self) -> tuple[str, str, str]:
        return "py3", "none", super().get_tag()[2]


setup(
    ext_modules=[Extension("trt_sampler.ops.libtrt_sampler", sorted(map(str, Path("cpp").glob("*.cu"))))],
    cmdclass={"build_ext": BuildLibrary, "bdist_wheel": AnyPythonWheel},
)
