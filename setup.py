"""Builds cpp/ into one shared library, ahead of time. It needs nvcc and a host compiler, but no torch and no GPU."""

import hashlib
import os
import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_ext import build_ext

# The source has two paths: one before Hopper, and one with its clusters and overlapped launches. Machine code for
# sm_80 also runs on sm_86 and sm_89, and a GPU after sm_90 compiles the PTX that is kept too.
PATHS = (80, 90)
# No fast math: flushed denormals would change the order of logits.
FLAGS = ["-O3", "-std=c++17", "-Icpp", "-Xcompiler=-fPIC,-fvisibility=hidden"]
USUAL_NVCC = Path("/usr/local/cuda/bin/nvcc")
SOURCES = Path("cpp")
# Not setuptools' own build folder, which an editable install throws away.
BUILT = Path("build/cuda")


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


def ffi_headers() -> Path:
    """The binding includes one header of apache-tvm-ffi, and links to nothing of it."""
    spec = find_spec("tvm_ffi")
    if spec is None or spec.origin is None:
        sys.exit("trt-sampler needs apache-tvm-ffi to build: install it, or build with pip's default build isolation.")
    return Path(spec.origin).with_name("include")


def ask(program: Path | str, *question: str) -> str:
    """What the program prints, or nothing if it is missing."""
    try:
        return subprocess.run([program, *question], capture_output=True, text=True, check=False).stdout
    except OSError:
        return ""


def major_version(nvcc: Path) -> int:
    found = re.search(r"release (\d+)", ask(nvcc, "--version"))
    return int(found[1]) if found else 0


def choose_archs(nvcc: Path) -> set[int]:
    """Those that were asked for, or else those of this machine's GPUs, or else one for each path of the source."""
    known = {int(arch) for arch in re.findall(r"compute_(\d+)", ask(nvcc, "--list-gpu-arch"))}
    asked = os.environ.get("TRT_SAMPLER_CUDA_ARCHS")
    if asked == "all":  # machine code runs on every later GPU of the same major version
        return {arch for arch in known if arch >= PATHS[0] and arch % 10 == 0}
    if asked:
        archs = {int(arch) for arch in re.findall(r"\d+", asked.replace(".", ""))}
        if not archs or min(archs) < PATHS[0]:
            sys.exit(f'TRT_SAMPLER_CUDA_ARCHS must be "all" or list targets from 80 up, such as "80 90", got {asked!r}')
        return archs
    listed = ask("nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader")
    own = {int(major + minor) for major, minor in re.findall(r"^(\d+)\.(\d)$", listed, re.MULTILINE)}
    return {arch if arch in known else path_of(arch) for arch in own if arch >= PATHS[0]} or set(PATHS)


def path_of(arch: int) -> int:
    return max(path for path in PATHS if path <= arch)


def arch_flags(nvcc: Path) -> list[str]:
    """The targets of one path share the front end's work."""
    archs = sorted(choose_archs(nvcc))
    codes: dict[int, list[str]] = {}
    for arch in archs:
        codes.setdefault(path_of(arch), []).append(f"sm_{arch}")
    codes[max(codes)].append(f"compute_{max(codes)}")
    return [
        f'-DTRT_SAMPLER_ARCHS="{" ".join(map(str, archs))}"',
        *(f"-gencode=arch=compute_{path},code=[{','.join(code)}]" for path, code in codes.items()),
    ]


def compile_source(nvcc: Path, flags: list[str], source: Path, force: bool) -> Path:
    """Compiles into a folder of the source's own, unless the last build there had the same compiler, flags and files.

    The folder keeps the PTX and the compiler's report, which a test holds to a budget.
    """
    folder = BUILT / source.stem
    target, recipe_file = folder / f"{source.stem}.o", folder / "recipe.txt"
    files = [source, *sorted(path for path in SOURCES.rglob("*") if path.suffix in (".h", ".cuh"))]
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()
    recipe = ask(nvcc, "--version") + " ".join([*(flag for flag in flags if not flag.startswith("-I")), digest])
    if not force and recipe_file.is_file() and recipe_file.read_text() == recipe:
        return target
    print(f"compiling {source} with {nvcc} {' '.join(flags)}", flush=True)
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    command = [nvcc, *flags, "--threads=0", "-Xptxas=-v", "--keep", f"--keep-dir={folder}", "-c", source, "-o", target]
    done = subprocess.run(command, stderr=subprocess.PIPE, text=True, check=False)
    if done.returncode:
        sys.exit(done.stderr)
    (folder / "report.txt").write_text(done.stderr)
    recipe_file.write_text(recipe)
    return target


class BuildLibrary(build_ext):
    def get_ext_filename(self, fullname: str) -> str:
        return os.path.join(*fullname.split(".")) + ".so"  # it uses no Python ABI, so it carries no tag

    def build_extension(self, ext: Extension) -> None:
        nvcc = find_nvcc()
        flags = [*FLAGS, f"-I{ffi_headers()}", *arch_flags(nvcc)]
        with ThreadPoolExecutor(len(ext.sources)) as pool:
            objects = list(pool.map(lambda source: compile_source(nvcc, flags, Path(source), self.force), ext.sources))
        target = Path(self.get_ext_fullpath(ext.name))
        target.parent.mkdir(parents=True, exist_ok=True)
        libraries = f"-L{nvcc.parent.parent / 'lib'}"  # where the PyPI packages keep the runtime
        subprocess.run([nvcc, *flags, "-shared", "--cudart=static", libraries, *objects, "-o", target], check=True)


class AnyPythonWheel(bdist_wheel):
    def get_tag(self) -> tuple[str, str, str]:
        return "py3", "none", super().get_tag()[2]


setup(
    ext_modules=[Extension("trt_sampler.backends.libtrt_sampler", sorted(map(str, SOURCES.rglob("*.cu"))))],
    cmdclass={"build_ext": BuildLibrary, "bdist_wheel": AnyPythonWheel},
)
