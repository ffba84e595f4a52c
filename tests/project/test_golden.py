"""Holds what the manual shows to the files in golden/. After a deliberate change, run with --update-golden.

A module, name or member is recorded if the manual has it in its code, and so is a class that a recorded call returns.
"""

import argparse
import ast
import dataclasses
import difflib
import enum
import functools
import importlib
import inspect
import math
import re
import textwrap

import pytest
import torch

from tests.project.manual import ROOT, SHOWN
from tests.support import add, decode, make_sampler, toy_model
from trt_sampler import SamplingParams, TorchSampler, speculative
from trt_sampler.cli import build_parser

GOLDEN = ROOT / "golden"
PACKAGE = "trt_sampler"
WORDS = set(re.findall(r"\w+", SHOWN)) - {"__init__"}


def module_of(dotted):
    path = ROOT / dotted.replace(".", "/")
    return dotted if path.is_dir() or path.with_suffix(".py").is_file() else module_of(dotted.rpartition(".")[0])


MODULES = sorted(set(map(module_of, re.findall(rf"\b{PACKAGE}(?:\.\w+)*\b", SHOWN))))


@pytest.fixture
def compare(request):
    def compare(name, lines, *, may_update=True):
        path = GOLDEN / f"{name}.txt"
        if may_update and request.config.getoption("--update-golden"):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")
        stored = path.read_text(encoding="utf-8").splitlines() if path.exists() else []
        if diff := "\n".join(difflib.unified_diff(stored, lines, f"golden/{name}.txt", "now", lineterm="")):
            pytest.fail(f"{diff}\nIf this is meant: pytest tests/project/test_golden.py --update-golden", pytrace=False)

    return compare


def is_ours(value):
    return (getattr(value, "__module__", None) or "").partition(".")[0] == PACKAGE


def show(value):
    """Like repr, but without addresses or anything else that differs between runs and versions."""
    if isinstance(value, enum.Enum):
        return f"{type(value).__name__}.{value.name}"
    if inspect.isroutine(value) or inspect.isclass(value):
        return value.__qualname__
    if isinstance(value, set | frozenset):
        return "{" + ", ".join(sorted(map(show, value))) + "}"
    return repr(value)


def describe_function(name, function):
    """One parameter a line, for a readable diff. Annotations print differently in each Python, and are left out."""
    parameters = []
    for parameter in inspect.signature(function).parameters.values():
        stars = {parameter.VAR_POSITIONAL: "*", parameter.VAR_KEYWORD: "**"}.get(parameter.kind, "")
        if parameter.kind is parameter.KEYWORD_ONLY and not any(text[0] == "*" for text in parameters):
            parameters.append("*")
        default = "" if parameter.default is parameter.empty else f"={show(parameter.default)}"
        parameters.append(f"{stars}{parameter.name}{default}")
    line = f"def {name}({', '.join(parameters)})"
    return [line] if len(line) <= 100 else [f"def {name}(", *(f"    {text}," for text in parameters), ")"]


def attributes(cls):
    """The fields that a class declares, and what its methods assign to `self`."""
    (definition,) = ast.parse(textwrap.dedent(inspect.getsource(cls))).body
    declared = {node.target.id for node in definition.body if isinstance(node, ast.AnnAssign)}
    return declared | {
        node.attr
        for node in ast.walk(definition)
        if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store) and ast.unparse(node.value) == "self"
    }


def shown_members(cls):
    members = {}
    for base in filter(is_ours, reversed(cls.__mro__)):
        if base is cls or base.__name__ not in WORDS:  # a base that is shown has its own record
            members |= vars(base) | dict.fromkeys(attributes(base), dataclasses.MISSING)
    is_called = re.search(rf"\b{cls.__name__}\(", SHOWN)
    shown = WORDS | {"__call__", "__iter__"} | ({"__init__"} if is_called else set())
    return {name: getattr(member, "__func__", member) for name, member in sorted(members.items()) if name in shown}


def describe_members(cls):
    if issubclass(cls, enum.Enum):  # tensors hold their numbers
        return [f"{member.name} = {member.value!r}" for member in cls]
    if issubclass(cls, tuple):  # callers unpack it, so the order counts
        return [f"[{at}] {name}" for at, name in enumerate(cls._fields)]
    return [
        line
        for name, member in shown_members(cls).items()
        for line in (describe(name, member) if inspect.isfunction(member) or inspect.isclass(member) else [name])
    ]


def describe(name, value):
    if inspect.isclass(value) and is_ours(value):
        bases = ", ".join(base.__name__ for base in value.__bases__ if base.__name__ in WORDS or not is_ours(base))
        return [f"class {name}({bases})", *(f"    {line}" for line in describe_members(value))]
    return describe_function(name, value) if inspect.isfunction(value) else [f"{name} = {show(value)}"]


def result_types(value):
    """The words in the annotations of what a function returns, or of what a class's recorded members hold or return."""
    if not inspect.isclass(value):
        function = value.fget if isinstance(value, property) else value
        return re.findall(r"\w+", str(getattr(function, "__annotations__", {}).get("return")))
    if issubclass(value, tuple | enum.Enum):
        return []
    members, fields = shown_members(value), inspect.get_annotations(value)
    held = re.findall(r"\w+", str([fields.get(name) for name in members]))
    return held + [word for member in members.values() for word in result_types(member)]


def exports_or_skip(name):
    try:
        module = importlib.import_module(name)
        defined = [each for each, value in vars(module).items() if getattr(value, "__module__", None) == name]
        return {each: getattr(module, each) for each in getattr(module, "__all__", defined)}
    except ImportError as error:
        missing = error.__cause__ or error
        if not isinstance(missing, ModuleNotFoundError) or (missing.name or PACKAGE).startswith(PACKAGE):
            raise
        pytest.skip(f"needs {missing.name}")


@pytest.mark.parametrize("name", MODULES)
def test_public_api(compare, name):
    exports = exports_or_skip(name)
    names = [each for each in exports if each in WORDS]
    for each in names:  # the list grows
        names += set(result_types(exports[each])).intersection(exports).difference(names)
    compare(f"api/{name}", [line for each in sorted(names) for line in describe(each, exports[each])])


def test_no_module_has_left_the_manual():
    assert {path.stem for path in (GOLDEN / "api").iterdir()} <= set(MODULES)


def rule(make, field):
    """The field's range or choices, as the error for a value outside them gives it. A secret's omits the value."""
    probe = "?" if isinstance(field.default, str) else -math.inf if "float" in str(field.type) else -(2**64)
    with pytest.raises(ValueError, match=f"^{field.name} must be ") as error:
        make(**{field.name: probe})
    return str(error.value).partition(" must be ")[2].rsplit(", got ", 1)[0]


@pytest.mark.parametrize(
    ("name", "make"),
    [("args", functools.partial(TorchSampler.Args, vocab_size=1)), ("params", SamplingParams)],
    ids=["Args", "SamplingParams"],
)
def test_settings(compare, name, make):
    lines = []
    for field in dataclasses.fields(make()):
        default = "" if field.default is dataclasses.MISSING else f" = {show(field.default)}"
        lines.append(f"{field.name}{default}: {rule(make, field)}")
    compare(f"settings/{name}", lines)


def describe_parser(parser):
    lines, flags = [], []
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            lines += [line for command in action.choices.values() for line in describe_parser(command)]
        elif action.dest != "help":
            facts = {
                "nargs": action.nargs,
                "choices": action.choices and list(action.choices),
                "default": None if action.default is argparse.SUPPRESS else action.default,
            }
            given = [f"{fact}={show(value)}" for fact, value in facts.items() if value is not None]
            flags.append("    " + " ".join([*(action.option_strings or [action.dest]), *given]))
    return [parser.prog, *sorted(flags), *lines]


def test_command(compare):
    compare("settings/command", describe_parser(build_parser()))


VOCAB = 1000
PROMPT = [17, 3, 999]
SAMPLING = [
    {},
    {"temperature": 1.0},
    {"temperature": 1.0, "seed": 0},
    {"temperature": 0.6, "seed": 2**64 - 1},
    {"top_k": 50, "seed": 1},
    {"top_p": 0.9, "seed": 2},
    {"min_p": 0.05, "seed": 3},
    {"temperature": 0.8, "top_k": 50, "top_p": 0.95, "min_p": 0.02, "seed": 4},
    {"top_p": 0.9, "top_p_decay": 0.8, "top_p_min": 0.3, "seed": 5},
    {"allowed_token_ids": range(8), "top_k": 4, "repetition_penalty": 1.5, "frequency_penalty": 0.5, "seed": 6},
    {"allowed_token_ids": range(8), "top_k": 4, "no_repeat_ngram_size": 2, "logit_bias": {1: 2.0}, "seed": 7},
    {"temperature": 1.0, "n": 3, "seed": 8},
    {"temperature": 1.0, "n": 2, "best_of": 4, "seed": 9},
]
BEAMS = [
    {"n": 3},
    {"n": 2, "best_of": 4, "length_penalty": 1.0, "end_id": range(100)},
    {"n": 4, "beam_search_diversity_rate": 0.5, "beam_width_array": [2, 3, 4]},
]


def decoded(device, settings, dtype=torch.float32, **common):
    sampler = make_sampler(VOCAB, device, max_beam_width=4)
    requests = [add(sampler, PROMPT, max_tokens=12, **common, **params) for params in settings]
    decode(sampler, requests, toy_model(VOCAB, dtype=dtype))
    return [
        line
        for params, request in zip(settings, requests, strict=True)
        for line in (str(params), *(f"    {output.token_ids}" for output in request.outputs))
    ]


def speculated(device, acceptance):
    """Each line is one step: the drafts, then the tokens emitted."""
    sampler = make_sampler(VOCAB, device, max_draft_len=3, acceptance=acceptance)
    worker, target, error = speculative.SpecWorkerBase(sampler), toy_model(VOCAB), toy_model(VOCAB, scale=0.7, seed=1)
    lines = []
    for params in ({"temperature": 1.0, "seed": 1}, {"temperature": 0.8, "top_k": 50, "top_p": 0.95, "seed": 2}):
        lines.append(str(params))
        slots = torch.tensor(add(sampler, PROMPT, **params).slots, dtype=torch.int32, device=device)
        prefix = list(PROMPT)
        for _ in range(8):
            drafts, rows = slots.new_empty(1, 0), []
            for depth in range(3):
                path = [prefix + drafts[0].tolist()]
                rows.append((target(path) + error(path)).to(device))
                draft, _ = worker.sample_draft_tokens(rows[-1], slots, drafts if depth else None)
                drafts = torch.cat([drafts, draft[None]], 1)
            logits = target([prefix + drafts[0, :depth].tolist() for depth in range(4)]).to(device)
            draft_logits = None if acceptance == "strict" else torch.stack(rows, 1)
            tokens, counts = worker.sample_and_accept_draft_tokens(logits, slots, drafts, draft_logits=draft_logits)
            emitted = tokens[0, : counts.item()].tolist()
            lines.append(f"    {drafts[0].tolist()} -> {emitted}")
            prefix += emitted
    return lines


TOKENS = {
    "sampling": functools.partial(decoded, settings=SAMPLING),
    "sampling_bf16": functools.partial(decoded, settings=SAMPLING, dtype=torch.bfloat16),
    "beams": functools.partial(decoded, settings=BEAMS, use_beam_search=True),
    **{rule: functools.partial(speculated, acceptance=rule) for rule in ("strict", "rejection", "block")},
}


@pytest.mark.parametrize("name", TOKENS)
def test_seeded_tokens(compare, device, name):
    """Only the reference writes these files."""
    compare(f"tokens/{name}", TOKENS[name](device), may_update=device == "cpu")
