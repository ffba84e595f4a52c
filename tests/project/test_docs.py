"""The manual: its examples run, its links lead somewhere, and its command lines parse.

With TRT_SAMPLER_TEST_MANUAL=COMMIT it takes the manual of that release, to show what today's code breaks for its users.
"""

import os
import re
import shlex
import subprocess
import sys
from itertools import takewhile
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest

from tests.project.manual import BLOCK, COMMIT, PAGES, ROOT
from tests.support import DEFAULT_MODEL, MODEL
from trt_sampler.cli import build_parser

COMMAND = re.compile(r"^(?:\$ )?(?:.*(?:&&|\|) )?(?:\w+=\S+ )*\S*(?:trt-sampler|python3? -m trt_sampler) (.*)", re.M)


def prose(path):
    return BLOCK.sub("", (ROOT / path).read_text(encoding="utf-8"))


def script(page):
    """A page's Python blocks as one program, in which each line keeps its number."""
    text, program = PAGES[page], ""
    for block in BLOCK.finditer(text):
        if block["language"] == "python":
            program += "\n" * (text.count("\n", 0, block.start("code")) - program.count("\n")) + block["code"]
    return program


def examples():
    """Every page runs on the CPU. A page that would use a GPU runs on that too."""
    for page in PAGES:
        if program := script(page):
            marks = [pytest.mark.model] if re.search(r"from_pretrained|load_model", program) else []
            yield pytest.param(page, "cpu", marks=marks)
            if "cuda" in program:
                yield pytest.param(page, "cuda", marks=[*marks, pytest.mark.gpu])


def command_lines():
    for page in PAGES:
        for block in BLOCK.finditer(PAGES[page]):
            if block["language"] in ("", "bash", "console", "sh"):
                for line in COMMAND.findall(block["code"].replace("\\\n", " ")):
                    yield page, line


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def resolves(page, link):
    url = urlsplit(link)
    target = (ROOT / page).parent / unquote(url.path) if url.path else ROOT / page
    return target.exists() and (not url.fragment or target.suffix != ".md" or url.fragment in anchors(target))


@pytest.mark.parametrize(("page", "on"), list(examples()))
def test_the_python_blocks_run_from_top_to_bottom(page, on, tmp_path):
    """In a new process, so that a page must import all that it uses and cannot disturb another test."""
    for package in re.findall(r"trt_sampler\.integrations\.(xgrammar|trl)\b", script(page)):
        pytest.importorskip(package)
    program = tmp_path / f"{Path(page).name}.py"
    program.write_text(script(page).replace(f'"{DEFAULT_MODEL}"', repr(MODEL)), encoding="utf-8")
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join([str(ROOT), *sys.path])}
    if on == "cpu":
        environment["CUDA_VISIBLE_DEVICES"] = ""
    done = subprocess.run([sys.executable, program], cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("page", [] if COMMIT else [*PAGES, *(path.name for path in ROOT.glob("CHANGELOG.md"))])
def test_relative_links_resolve(page):
    links = re.findall(r"\]\(([^)\s]+)", re.sub(r"`[^`]*`", "", prose(page)))
    assert [link for link in links if not urlsplit(link).scheme and not resolves(page, link)] == []


@pytest.mark.parametrize(("page", "line"), list(command_lines()))
def test_a_command_line_parses(page, line):
    line = re.sub(r"\[(--[^\]]*)\]", r"\1", line)  # a synopsis puts its optional flags in brackets
    arguments = list(takewhile(lambda word: not re.fullmatch(r"[|&<>;]+", word), shlex.split(line, comments=True)))
    assert build_parser().parse_args(arguments).command == arguments[0]
