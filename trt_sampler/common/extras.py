"""Optional libraries: which are installed, and an import whose error says what to install."""

import importlib
from importlib import metadata
from typing import Any


def import_extra(name: str, extra: str | None = None) -> Any:
    """Imports a library that an extra of this package installs, by default the extra of the same name."""
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise ImportError(
            f"this needs {name}, which did not import ({error}). Run: pip install 'trt-sampler[{extra or name}]'"
        ) from error


def installed_version(distribution: str) -> str | None:
    """It imports nothing of the library."""
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return None
