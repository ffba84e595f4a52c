"""The architecture: no object reads another's private members, the kernel's stages point one way, and each feature has
one home."""

import ast
import dataclasses
import random
import re
from pathlib import Path

import pytest

from tests.cases import random_params
from trt_sampler import SamplingParams, features

ROOT = Path(__file__).parents[2]
SOURCES = sorted((ROOT / "trt_sampler").rglob("*.py"))
KERNEL = sorted((ROOT / "cpp").glob("*/*"))
STAGES = ["abi", "common", "row", "features", "prepare", "stream", "select", "finish", "kernels", "host"]


def private_reads(text):
    """Those of namedtuples and of ctypes are public, and torch's bindings are not this package's objects."""
    return [
        ast.unparse(node)
        for node in ast.walk(ast.parse(text))
        if isinstance(node, ast.Attribute)
        and re.fullmatch("_[^_].*", node.attr)
        and node.attr not in ("_fields", "_fields_", "_replace", "_asdict")
        and not re.fullmatch(r"self|cls|super\(\)|torch(\._C)?", ast.unparse(node.value))
    ] + [
        alias.name
        for node in ast.walk(ast.parse(text))
        if isinstance(node, ast.ImportFrom)
        for alias in node.names
        if re.fullmatch("_[^_].*", alias.name)
    ]


def test_the_search_finds_a_private_read():
    assert private_reads("from a import _b\nself._c, self.d._e, f.__name__") == ["self.d._e", "_b"]


def test_no_object_reads_anothers_private_members():
    found = {str(path.relative_to(ROOT / "trt_sampler")): private_reads(path.read_text("utf-8")) for path in SOURCES}
    hooks_into_an_engine = ("integrations/transformers/", "integrations/sglang/")
    assert {name: reads for name, reads in found.items() if reads and not name.startswith(hooks_into_an_engine)} == {}


def test_a_stage_of_the_kernel_includes_only_earlier_ones():
    assert {path.parent.name for path in KERNEL} == set(STAGES)
    forward = [
        f"{path.parent.name}/{path.name} includes {stage}"
        for path in KERNEL
        for stage in re.findall(r'#include "(\w+)/', path.read_text("utf-8"))
        if STAGES.index(stage) > STAGES.index(path.parent.name)
    ]
    assert forward == []


def test_each_field_belongs_to_one_feature():
    owned = [setting.name for feature in features.FEATURES for setting in feature.settings]
    assert sorted(owned) == sorted(field.name for field in dataclasses.fields(SamplingParams))


def test_the_random_mixes_set_every_field():
    """So a new setting cannot miss the comparisons of the kernel with the reference."""
    rng, default = random.Random(0), SamplingParams()
    mixes = [random_params(rng, 50, max_samples=3, max_beams=4 * (index % 2)) for index in range(200)]
    unset = [name for name in features.SETTINGS if all(getattr(each, name) is getattr(default, name) for each in mixes)]
    assert unset == []


@pytest.mark.parametrize(
    ("name", "words"), [("min_p", r"min_p(?![a-z])|MinP(?![a-z])"), ("ngram", r"(?i)\bngram|_ngram")]
)
def test_a_feature_is_named_in_its_own_files_its_field_and_two_lists(name, words):
    offers_it_by_keyword = ("integrations/", "stateless.py", "engine/state.py", "rl/policy.py")
    paths = [str(path.relative_to(ROOT)) for path in SOURCES + KERNEL if re.search(words, path.read_text("utf-8"))]
    assert {path for path in paths if not any(part in path for part in (*offers_it_by_keyword, "drafters.py"))} == {
        f"trt_sampler/features/{name}.py",
        f"trt_sampler/backends/reference/features/{name}.py",
        f"cpp/features/{name}.cuh",
        "trt_sampler/features/fields.py",
        "trt_sampler/features/__init__.py",
        "cpp/features/all.cuh",
    }
