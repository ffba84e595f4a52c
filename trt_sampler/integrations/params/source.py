"""Reads another library's settings, from a mapping or from an object's attributes."""

import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from os import PathLike
from typing import Any

from trt_sampler.common import checks

Unsupported = Mapping[str, Callable[[Any], bool]]  # for each field, whether a value of it asks for anything


def always(value: Any) -> bool:
    return True


def unless(*neutral: Any) -> Callable[[Any], bool]:
    return lambda value: getattr(value, "ndim", 0) > 0 or value not in neutral  # `in` fails on an array


unless_empty = unless("", [], (), {})


def lookup(settings: Any, name: str, default: Any = None) -> Any:
    return settings.get(name, default) if isinstance(settings, Mapping) else getattr(settings, name, default)


def pairs(name: str, given: Any, parts: str) -> list[list[Any]]:
    """From a mapping, or from a list of pairs. `parts` says what a pair holds."""
    entries = given.items() if isinstance(given, Mapping) else checks.items(name, given)
    listed = [checks.items(f"an entry of {name}", entry) for entry in entries]
    for pair in listed:
        if len(pair) != 2:
            raise checks.wrong_type(f"an entry of {name}", pair, parts)
    return listed


def wrong_container(name: str, value: Any, expected: str) -> checks.WrongType:
    """It shows only the type, since settings in any form may hold a watermark's key."""
    return checks.WrongType(f"{name} must be {expected}, got {type(value).__name__}")


class Source:
    """A field is unset if it is missing, None, or named in `ignore`."""

    def __init__(self, settings: Any, ignore: Collection[str]) -> None:
        has_attributes = hasattr(settings, "__dict__") or hasattr(settings, "__slots__")
        if not isinstance(settings, Mapping) and (not has_attributes or isinstance(settings, Sequence | PathLike)):
            raise wrong_container("the settings", settings, "a mapping, or an object with them as attributes")
        self._settings = settings
        self.ignored = {ignore} if isinstance(ignore, str) else set(ignore)

    def get(self, name: str, default: Any = None) -> Any:
        value = None if name in self.ignored else lookup(self._settings, name)
        return default if value is None else value

    def read(self, *names: str) -> dict[str, Any]:
        """Those of these fields that are set."""
        return {name: value for name in names if (value := self.get(name)) is not None}

    def renamed(self, names: Mapping[str, str]) -> dict[str, Any]:
        """The same for the keys of `names`, each under its new name."""
        return {names[name]: value for name, value in self.read(*names).items()}

    def refuse(self, unsupported: Unsupported, context: str = "") -> None:
        asked = [
            f"{name}={'...' if 'watermark' in name else checks.shown(value)}"
            for name, value in self.read(*unsupported).items()
            if unsupported[name](value)
        ]
        if asked:
            raise ValueError(f"trt_sampler does not support {', '.join(asked)}{context}")

    def check_names(self, *known: str) -> None:
        """Refuses a mapping's other keys. An object's other attributes may be its owner's, so they get a warning."""
        settings = self._settings
        names = settings if isinstance(settings, Mapping) else _attributes(settings)
        unknown = self.read(*(name for name in names if name not in known and not str(name).startswith("_")))
        if not unknown:
            return
        listed = checks.one_line(", ".join(map(str, unknown)))
        message = f"unknown settings: {listed}. Name in `ignore` those that you deal with"
        if isinstance(settings, Mapping):
            raise ValueError(message)
        warnings.warn(message, stacklevel=3)


def _attributes(settings: Any) -> list[str]:
    """pydantic keeps the keys that a model does not declare in `model_extra`."""
    return [name for place in ("__dict__", "__slots__", "model_extra") for name in getattr(settings, place, None) or ()]
