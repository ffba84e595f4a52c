"""The architecture: imports point down, and the heavy libraries load only when they are used."""

import ast
import subprocess
import sys
from graphlib import TopologicalSorter
from importlib.util import resolve_name
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]

# From the top down. A part is a module or a folder of trt_sampler, and imports only itself and the layers below.
LAYERS = [
    {"__init__", "__main__"},
    {"cli"},
    {"integrations"},
    {"executor"},
    {"explain", "rl", "speculative", "text", "watermark"},
    {"sampler"},
    {"engine", "request", "stateless"},
    {"sampling_utils"},
    {"ops"},
    {"backends"},
    {"step"},
    {"params"},
    {"features"},
    {"args"},
    {"layout"},
    {"common"},
]
DEPTH = {part: depth for depth, layer in enumerate(LAYERS) for part in layer}


def module_name(path):
    return ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")


def part_of(module):
    return [*module.split("."), "__init__"][1]


def imports_of(path):
    """The package's own modules that a file imports, also inside functions or for annotations alone."""
    found = set()
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            found.update(alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            source = resolve_name("." * node.level + (node.module or ""), module_name(path.parent))
            found.update(name if (name := f"{source}.{alias.name}") in FILES else source for alias in node.names)
    return found & FILES.keys()


FILES = {module_name(path): path for path in sorted((ROOT / "trt_sampler").rglob("*.py"))}
IMPORTS = {module: imports_of(path) for module, path in FILES.items()}


def test_the_layers_name_every_part_and_no_other():
    assert {part_of(module) for module in FILES} == DEPTH.keys()


@pytest.mark.parametrize("part", sorted(DEPTH))
def test_imports_point_down(part):
    upward = [
        f"{module} imports {imported}"
        for module in FILES
        if part_of(module) == part
        for imported in sorted(IMPORTS[module])
        if part_of(imported) != part and DEPTH[part_of(imported)] <= DEPTH[part]
    ]
    assert upward == []


def test_imports_form_no_cycle():
    assert set(TopologicalSorter(IMPORTS).static_order()) == FILES.keys()  # a cycle raises, and is named


def test_sampling_utils_alone_imports_the_ops():
    importers = {part_of(module) for module, imported in IMPORTS.items() if "ops" in map(part_of, imported)}
    assert importers == {"ops", "sampling_utils"}


def test_importing_loads_no_heavy_library_and_touches_no_gpu():
    script = """
import sys, torch, trt_sampler, trt_sampler.sampling_utils, trt_sampler.speculative, trt_sampler.engine
import trt_sampler.cli.doctor, trt_sampler.integrations.sglang
print(sorted({"flashinfer", "sglang", "transformers", "vllm"} & sys.modules.keys()), torch.cuda.is_initialized())
"""
    done = subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True)
    assert done.stdout == "[] False\n", done.stderr
