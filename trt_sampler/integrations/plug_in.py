"""What the plug-ins for vLLM and SGLang share: the checks that decide whether one may run in an engine.

A plug-in leans on members that its engine does not promise to keep, so it checks on every release that they exist. That
finds what a release removed, but not what it added. So on a new release it also requires that nothing unknown is in
use, and that the engine's sampler and ours agree on some probe requests.
"""

import contextlib
import dataclasses
import inspect
import os
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from importlib import metadata
from operator import attrgetter
from typing import Any

import numpy as np
import torch
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from trt_sampler import sampling_utils
from trt_sampler.common.extras import installed_version

# For each release, the names that it added: by class, and separated by spaces.
Names = Mapping[str, Mapping[str, str]]
# For each `Class.name` of a running engine, whether it is in use.
Survey = dict[str, bool]

# An engine has hundreds of options. One that reaches the sampler under another name still shows in the sampler's state.
ABOUT_SAMPLING = re.compile(
    "sampl|logit|logprob|gumbel|seed|temperature|top_[kp]|min_p(?![a-z])|penalt|watermark|invariant|determin", re.I
)
ENGINE_DRAFTS = "TRT_SAMPLER_ENGINE_DRAFTS"


def wants_engine_drafts() -> bool:
    """Whether the operator leaves the drawing of drafts to the engine. Ranks must agree, so ask one and broadcast."""
    return os.environ.get(ENGINE_DRAFTS, "") not in ("", "0")


class UnsupportedEngine(RuntimeError):
    """The engine is not one that the plug-in can serve, or is set up in a way that it cannot."""


@dataclasses.dataclass
class Engine:
    """releases: those that the plug-in was tested with, the newest last.
    flag:     what switches the plug-in on.
    """

    name: str
    distribution: str
    releases: tuple[str, ...]
    flag: str

    def installed_version(self) -> str | None:
        return installed_version(self.distribution)

    def is_new(self) -> bool:
        """A build for another CUDA, such as 1.0+cu129, is the same release. A nightly is not."""
        return (self.installed_version() or "").partition("+")[0] not in self.releases

    def greeting(self, device: torch.device) -> str:
        body = "its CUDA kernel" if device.type == "cuda" else "its CPU reference"
        line = f"trt_sampler is active in {self.name} {self.installed_version()}, with {body}."
        if self.is_new():
            line += " This release is new to it: nothing unknown is in use, and the self-check passed."
        return line

    def require_flashinfer(self) -> None:
        """The gate advises an upgrade, which would break the engine's own pin."""
        try:
            sampling_utils.require_flashinfer()
        except ImportError as error:
            required = map(Requirement, metadata.requires(self.distribution) or ())
            pins = [each.specifier for each in required if canonicalize_name(each.name) == "flashinfer-python"]
            if not pins:
                raise
            advice = f'Install the one that {self.name} requires: pip install "flashinfer-python{pins[0]}"'
            raise ImportError(str(error).partition("Run: ")[0] + advice, name=error.name) from error.__cause__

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

    def known(self, names: Names) -> set[str]:
        """As a survey has them."""
        added = [each for release in self.releases for each in names[release].items()]
        return {f"{owner}.{name}" for owner, words in added for name in words.split()}

    def require_nothing_unknown(self, names: Names, survey: Survey) -> None:
        known = self.known(names)
        if unknown := [name for name, in_use in survey.items() if in_use and name not in known]:
            raise self.refusal(f"it uses {', '.join(unknown)}, which trt_sampler does not know")

    def unknown_fields(self, names: Names, request_class: type) -> dict[str, Any]:
        """The fields of the engine's `SamplingParams` that a request must leave alone, and their values then."""
        unknown, plain = survey_request(request_class).keys() - self.known(names), request_class()
        return {field: getattr(plain, field) for field in sorted(name.partition(".")[2] for name in unknown)}

    def refuse_fields(self, unknown: Mapping[str, Any], request: Any) -> None:
        if given := [name for name, default in unknown.items() if _differs(getattr(request, name), default)]:
            raise ValueError(
                f"trt_sampler does not know {' or '.join(given)}, which is new in this release of {self.name}"
            )

    @contextlib.contextmanager
    def self_check(self) -> Iterator[None]:
        """Whatever goes wrong inside is a refusal, since the probes may call code that has changed."""
        try:
            with torch.inference_mode():
                yield
        except UnsupportedEngine:
            raise
        except Exception as error:
            raise self.refusal(f"the self-check could not run ({type(error).__name__}: {error})") from error

    def require_agreement(self, what: str, probe: Any, ours: Any, theirs: Any) -> None:
        """On tensors or lists of numbers."""
        ours, theirs = (torch.as_tensor(each).cpu().double() for each in (ours, theirs))
        if ours.shape != theirs.shape or not torch.allclose(ours, theirs, rtol=0, atol=1e-3):
            raise self.refusal(f"in the self-check, its sampler and ours gave different {what} for {probe}")

    def refusal(self, cause: str) -> UnsupportedEngine:
        return UnsupportedEngine(
            f"trt_sampler cannot run in {self.name} {self.installed_version()}: {cause}. It was tested with "
            f"{' and '.join(self.releases)}. To use {self.name}'s own sampler, leave out {self.flag}."
        )


VLLM = Engine("vLLM", "vllm", ("0.35.0", "0.36.0"), "--worker-cls trt_sampler.integrations.vllm.Worker")
SGLANG = Engine("SGLang", "sglang", ("1.0.1",), "--sampling-backend trt_sampler")


def survey_options(options: Any, pattern: re.Pattern | str = "") -> Survey:
    """The fields of a dataclass or a msgspec struct whose names match. One is in use if it differs from its default."""
    return {
        f"{_name(options)}.{name}": _differs(getattr(options, name), default)
        for name, default in _defaults(type(options), pattern)
    }


def survey_request(request_class: type) -> Survey:
    """None of its fields is in use until a request sets it."""
    return {f"{_name(request_class)}.{name}": False for name, _ in _defaults(request_class)}


def survey_variables(names: Iterable[str]) -> Survey:
    """The environment variables among these that are about sampling."""
    return {f"environ.{name}": name in os.environ for name in names if ABOUT_SAMPLING.search(name)}


def survey_state(owners: Sequence[Any], shared: Iterable[Any] = (), skip: Collection[str] = ()) -> Survey:
    """The members of a sampler's objects before any request. `shared` are values that any of them may merely hold."""
    seen = {id(value) for value in (*shared, *owners)}
    members = [(owner, name, value) for owner in owners for name, value in vars(owner).items() if name not in skip]
    return {f"{_name(owner)}.{name}": _is_in_use(value, seen) for owner, name, value in members}


def _is_in_use(value: Any, seen: set[int]) -> bool:
    """A member is idle if it is off, holds only a neutral number, or is another name for an earlier member."""
    if value is None or isinstance(value, bool | str):
        return bool(value)
    if id(value) in seen:
        return False
    seen.add(id(value))
    value = getattr(value, "np", getattr(value, "gpu", value))  # vLLM's wrappers of a table
    if isinstance(value, int | float | np.ndarray | torch.Tensor):
        numbers = torch.as_tensor(value)
        return bool(numbers.numel()) and not (numbers.min() == numbers.max() and numbers.max().item() in (-1, 0, 1))
    if isinstance(value, Collection):
        return len(value) > 0
    return any(_is_in_use(member, seen) for member in getattr(value, "__dict__", {}).values())


def _defaults(options: type, pattern: re.Pattern | str = "") -> list[tuple[str, Any]]:
    """Of the fields that a user can set."""
    if dataclasses.is_dataclass(options):
        fields: Any = [field for field in dataclasses.fields(options) if field.init]
    else:
        import msgspec  # both engines require it

        fields = msgspec.structs.fields(options)
    return [
        (field.name, _default(field)) for field in fields if field.name[0] != "_" and re.search(pattern, field.name)
    ]


def _default(field: Any) -> Any:
    if hasattr(field.default, "default_factory"):  # pydantic's `Field`, in the default's place
        return _default(field.default)
    return field.default_factory() if callable(field.default_factory) else field.default


def _differs(value: Any, default: Any) -> bool:
    if default is None:
        return value is not None and value is not False  # an engine resolves an unset switch to False
    return bool(value != default)


def _name(owner: Any) -> str:
    return getattr(owner, "__name__", type(owner).__name__)
