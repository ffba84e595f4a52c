"""Unpacks published wheels into a folder, without installing them or what they require."""

import re
import subprocess
import sys
import tempfile
import zipfile
from fnmatch import fnmatch
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement

ROOT = Path(__file__).parents[2]
_PLATFORMS = [f"--platform=manylinux_2_{minor}_x86_64" for minor in (17, 24, 26, 27, 28, 31, 34)]


def unpack(requirements, into, *, keep=("*",), skip=(), python=None):
    """`keep` and `skip` are patterns of file names. `python` is the version to fetch them for."""
    if not requirements:
        return
    with tempfile.TemporaryDirectory() as downloads:
        options = ["-qq", "--no-deps", "--only-binary=:all:", "--platform=manylinux2014_x86_64", *_PLATFORMS]
        version = python or "{}.{}".format(*sys.version_info)
        command = [sys.executable, "-m", "pip", "download", *options, f"--python-version={version}", "-d", downloads]
        subprocess.run([*command, *requirements], check=True)
        for path in Path(downloads).glob("*.whl"):
            with zipfile.ZipFile(path) as wheel:
                wheel.extractall(
                    into, [name for name in wheel.namelist() if _matches(name, keep) and not _matches(name, skip)]
                )


def newest_release(name):
    command = [sys.executable, "-m", "pip", "index", "versions", "--python-version=3.12", name]
    listing = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    return re.match(r".* \((.*)\)", listing)[1]


def not_installed(requirements):
    return [each for each in requirements if not any(metadata.distributions(name=each.partition("==")[0]))]


def still_required(name, folder, but):
    """What the distribution in this folder requires, and neither the folder nor this interpreter has."""
    path = [str(folder), *sys.path]
    required = map(Requirement, next(iter(metadata.distributions(name=name, path=path))).requires)
    return [
        f"{each.name}{each.specifier}"
        for each in required
        if each.name not in but and (each.marker is None or each.marker.evaluate({"extra": ""}))
        if not any(metadata.distributions(name=each.name, path=path))
    ]


def add_plug_in(folder):
    """Declares the entry points of pyproject.toml, for a project that is on the path and not installed."""
    import tomllib  # from Python 3.11 on, like the engines

    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    add_entry_points(folder, "trt_sampler", project["entry-points"], project["version"])


def add_entry_points(folder, name, groups, version="0"):
    """Makes a plug-in count as installed for a process that has this folder on its path."""
    info = Path(folder, f"{name}-{version}.dist-info")
    info.mkdir(parents=True, exist_ok=True)
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n")
    lines = [f"[{group}]\n{key} = {target}\n" for group, points in groups.items() for key, target in points.items()]
    (info / "entry_points.txt").write_text("".join(lines))


def _matches(name, patterns):
    return any(fnmatch(name, pattern) for pattern in patterns)
