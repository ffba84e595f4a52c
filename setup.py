"""Builds cpp/ into one shared library, ahead of time. It needs nvcc and a host compiler, but no torch and no GPU."""

import os
import re
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_ext import build_ext

# Machine code for sm_80 also runs on sm_86 and sm_89. Any other later GPU compiles the PTX that is kept too.
DEFAULT_ARCHS = "80 90 100 120"
# No fast math: flushed denormals would change the order of logits.
FLAGS = ["-O3", "-std=c++17", "-Icpp", "-Xcompiler=-fPIC,-fvisibility=hidden"]
USUAL_NVCC = Path("/usr/local/cuda/bin/nvcc")
SOURCES = Path("cpp")
# Not setuptools' own build folder, which an editable install throws away.
BUILT = Path("build/cuda/libtrt_sampler.so")
RECIPE = BUILT.with_name("recipe.txt")


def find_nvcc() -> Path:
    """The user's own toolkit, which suits their driver, or else the one that pyproject.toml gets from PyPI."""
    homes = [Path(home) for home in (os.environ.get("CUDA_HOME"), os.environ.get("CUDA_PATH")) if home]
    candidates = [home / "bin/nvcc" for home in homes]
    if on_path := shutil.which("nvcc"):
        candidates.append(Path(on_path))
    candidates.append(USUAL_NVCC)
    candidates += [nvcc for folder in sys.path for nvcc in sorted(Path(folder).glob("nvidia/*/bin/nvcc"))]
    for nvcc in candidates:
        if nvcc.is_file() and major_version(nvcc) >= 12:
            return nvcc
    sys.exit("trt-sampler needs nvcc 12 or later: set CUDA_HOME, or build with pip's default build isolation.")


def ask(nvcc: Path, question: str) -> str:
    return subprocess.run([nvcc, question], capture_output=True, text=True, check=False).stdout


def major_version(nvcc: Path) -> int:
    found = re.search(r"release (\d+)", ask(nvcc, "--version"))
    return int(found[1]) if found else 0


def known_archs(nvcc: Path) -> list[str]:
    return re.findall(r"compute_(\d+)", ask(nvcc, "--list-gpu-arch"))


def arch_flags(nvcc: Path) -> list[str]:
    asked = os.environ.get("TRT_SAMPLER_CUDA_ARCHS")
    archs = re.findall(r"\d+", asked.replace(".", "")) if asked else DEFAULT_ARCHS.split()
    if not asked:
        archs = [arch for arch in archs if arch in known_archs(nvcc)]
    if not archs or min(map(int, archs)) < 80:
        sys.exit(f'TRT_SAMPLER_CUDA_ARCHS must list targets from 80 up, such as "80 90", got {asked!r}')
    # The source has two paths, before Hopper and from it on, so the targets share the front end's work.
    codes: dict[int, list[str]] = {}
    for arch in sorted(set(map(int, archs))):
        codes.setdefault(80 if arch < 90 else 90, []).append(f"sm_{arch}")
    codes[max(codes)].append(f"compute_{max(codes)}")
    names = " ".join(sorted(set(archs), key=int))
    return [
        f'-DTRT_SAMPLER_ARCHS="{names}"',
        *(f"-gencode=arch=compute_{path},code=[{','.join(code)}]" for path, code in codes.items()),
    ]


def is_current(recipe: str) -> bool:
    """Whether the last build had this compiler and these flags, and began after every change to the sources."""
    if not (BUILT.is_file() and RECIPE.is_file() and RECIPE.read_text() == recipe):
        return False
    return all(path.stat().st_mtime < BUILT.stat().st_mtime for path in SOURCES.rglob("*"))


def compile_library(nvcc: Path, flags: list[str], sources: list[str]) -> None:
    began = time.time()
    BUILT.parent.mkdir(parents=True, exist_ok=True)

    def compile_source(source: str) -> Path:
        target = BUILT.with_name(f"{Path(source).stem}.o")
        done = subprocess.run(
            [nvcc, *flags, "-Xptxas=-v", "-c", source, "-o", target], stderr=subprocess.PIPE, text=True, check=False
        )
        if done.returncode:
            sys.exit(done.stderr)
        target.with_suffix(".log").write_text(done.stderr)  # the registers and spills, which a test holds to a budget
        return target

    with ThreadPoolExecutor(len(sources)) as pool:
        objects = list(pool.map(compile_source, sources))
    libraries = f"-L{nvcc.parent.parent / 'lib'}"  # where the PyPI packages keep the runtime
    subprocess.run([nvcc, *flags, "-shared", "--cudart=static", libraries, *objects, "-o", BUILT], check=True)
    os.utime(BUILT, (began, began))  # so that a file saved during the build counts as newer


class BuildLibrary(build_ext):
    def get_ext_filename(self, fullname: str) -> str:
        return os.path.join(*fullname.split(".")) + ".so"  # it uses no Python ABI, so it carries no tag

    def build_extension(self, ext: Extension) -> None:
        nvcc = find_nvcc()
        flags = [*FLAGS, *arch_flags(nvcc)]
        recipe = ask(nvcc, "--version") + " ".join([*flags, *ext.sources])
        if self.force or not is_current(recipe):
            print(f"compiling with {nvcc} {' '.join(flags)}", flush=True)
            RECIPE.unlink(missing_ok=True)
            compile_library(nvcc, flags, ext.sources)
            RECIPE.write_text(recipe)
        target = Path(self.get_ext_fullpath(ext.name))
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(BUILT, target)


class AnyPythonWheel(bdist_wheel):
    def get_tag(self) -> tuple[str, str, str]:
        return "py3", "none", super().get_tag()[2]


setup(
    ext_modules=[Extension("trt_sampler.backends.libtrt_sampler", sorted(map(str, SOURCES.rglob("*.cu"))))],
    cmdclass={"build_ext": BuildLibrary, "bdist_wheel": AnyPythonWheel},
)
