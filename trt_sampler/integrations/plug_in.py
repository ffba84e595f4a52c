"""What the plug-ins for vLLM and SGLang share: strict checks at start-up, and a log of bad rows."""

import dataclasses
import inspect
import logging
import time
from collections.abc import Iterable, Mapping, Sequence
from importlib import metadata
from operator import attrgetter
from typing import Any

from packaging.specifiers import SpecifierSet

from trt_sampler.engine import EngineSampler
from trt_sampler.layout import RowError

_SECONDS_BETWEEN_WARNINGS = 30


class UnsupportedEngine(RuntimeError):
    """The engine is not one that the plug-in can serve, or is set up in a way that it cannot."""


@dataclasses.dataclass(frozen=True)
class Engine:
    """A plug-in leans on members that its engine does not promise to keep, so it names the versions it was run with.

    flag: what switches the plug-in on.
    """

    name: str
    distribution: str
    supported: str
    flag: str

    def installed_version(self) -> str | None:
        """It does not import the engine."""
        try:
            return metadata.version(self.distribution)
        except metadata.PackageNotFoundError:
            return None

    def supports(self, version: str) -> bool:
        return SpecifierSet(self.supported).contains(version, prereleases=True)

    def require_version(self) -> str:
        version = self.installed_version()
        if version is None or not self.supports(version):
            raise self.refusal(f"{self.name} {version} is installed" if version else f"{self.name} is not installed")
        return version

    def require_members(self, owner: Any, paths: Iterable[str]) -> None:
        """Each path is an attribute, or several with dots between them. A dataclass's fields count too."""
        fields = {field.name for field in dataclasses.fields(owner)} if dataclasses.is_dataclass(owner) else set()
        for path in (path for path in paths if path not in fields):
            try:
                attrgetter(path)(owner)
            except AttributeError:
                raise self.refusal(f"its {_name(owner)} has no {path}") from None

    def require_signatures(self, owner: Any, methods: Mapping[str, Sequence[str]]) -> None:
        """Each method must take these parameters, in this order, and no others."""
        self.require_members(owner, methods)
        for method, expected in methods.items():
            found = [name for name in inspect.signature(getattr(owner, method)).parameters if name != "self"]
            if found != list(expected):
                raise self.refusal(f"its {_name(owner)}.{method} takes {found}, and not {list(expected)}")

    def refusal(self, cause: str) -> UnsupportedEngine:
        return UnsupportedEngine(
            f"trt_sampler cannot run in this {self.name}: {cause}. "
            f"It supports {self.distribution}{self.supported}. To use {self.name}'s own sampler, leave out {self.flag}."
        )


VLLM = Engine("vLLM", "vllm", "==0.35.*", "--worker-cls trt_sampler.integrations.vllm.Worker")
SGLANG = Engine("SGLang", "sglang", "==1.0.*", "--sampling-backend trt_sampler")


class FailureLog:
    """Warns of the rows that have failed since it last did, at most twice a minute. It never waits for the device."""

    def __init__(self, sampler: EngineSampler, logger: logging.Logger) -> None:
        self._sampler, self._logger = sampler, logger
        self._reported: dict[RowError, int] = {}
        self._quiet_until = 0.0

    def poll(self) -> None:
        """To be called once a step."""
        failures = self._sampler.failures
        if failures == self._reported or time.monotonic() < self._quiet_until:
            return
        new = {cause: count - self._reported.get(cause, 0) for cause, count in failures.items()}
        causes = "; ".join(f"{count} where {cause.message}" for cause, count in new.items() if count)
        self._logger.warning("trt_sampler gave token 0 to %d row(s): %s", sum(new.values()), causes)
        self._reported, self._quiet_until = failures, time.monotonic() + _SECONDS_BETWEEN_WARNINGS


def _name(owner: Any) -> str:
    return getattr(owner, "__name__", type(owner).__name__)
