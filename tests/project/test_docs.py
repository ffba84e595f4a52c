"""The manual: its examples run, its links lead somewhere, and its command lines parse.

With TRT_SAMPLER_TEST_MANUAL=COMMIT it takes the manual of that release, to show what today's code breaks for its users.
"""

import json
import multiprocessing
import re
import runpy
import shlex
from itertools import takewhile
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import unquote, urlsplit

import pytest
import torch

from tests.project.manual import BLOCK, COMMIT, EXAMPLES, PAGES, ROOT
from tests.support import DEFAULT_MODEL, MODEL, forkserver
from trt_sampler.cli import build_parser, parser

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


def with_local_model(program):
    """A machine that is offline has one model, which stands in for all."""
    for name in (DEFAULT_MODEL, parser.DEFAULT_MODEL) if MODEL != DEFAULT_MODEL else ():
        program = program.replace(f'"{name}"', repr(MODEL))
    return program


PROGRAMS = {**{page: program for page in PAGES if (program := script(page))}, **EXAMPLES}


def examples():
    """Every program runs on the CPU. One that would use a GPU runs on that too."""
    for name, program in PROGRAMS.items():
        marks = [pytest.mark.model] if re.search(r"from_pretrained|load_model", program) else []
        yield pytest.param(name, "cpu", marks=marks)
        if "cuda" in program:
            yield pytest.param(name, "cuda", marks=[*marks, pytest.mark.gpu])


def excerpts():
    """A page that links to examples quotes them in blocks marked `py`."""
    for page, text in PAGES.items():
        if files := re.findall(r"\]\((examples/\w+\.py)\)", text):
            for block in BLOCK.finditer(text):
                if block["language"] == "py":
                    line = text.count("\n", 0, block.start()) + 1
                    yield pytest.param(block["code"], files, id=f"{page}:{line}")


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


@pytest.mark.parametrize(("name", "on"), list(examples()))
def test_an_example_runs_from_top_to_bottom(name, on, tmp_path, monkeypatch):
    """In a process of its own, so that it cannot disturb another test."""
    for package in re.findall(r"trt_sampler\.integrations\.(xgrammar|trl)\b", PROGRAMS[name]):
        pytest.importorskip(package)
    program = tmp_path / Path(name).name
    program.write_text(with_local_model(PROGRAMS[name]), encoding="utf-8")
    monkeypatch.chdir(tmp_path)
    if torch.cuda.is_available():  # a forked process can neither use the GPU nor hide it
        context = multiprocessing.get_context("spawn")
        if on == "cpu":
            monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    else:
        context = forkserver()
    process = context.Process(target=runpy.run_path, args=[str(program)], kwargs={"run_name": "__main__"})
    process.start()
    process.join()
    assert process.exitcode == 0, "its traceback is in the captured stderr"


@pytest.mark.parametrize(("code", "files"), list(excerpts()))
def test_an_excerpt_is_part_of_an_example(code, files):
    def unindented(text):
        return re.sub(r"(?m)^ +", "", text)

    assert any(unindented(code) in unindented(EXAMPLES[f"docs/{file}"]) for file in files)


@pytest.mark.parametrize("name", EXAMPLES)
def test_a_page_links_to_each_example(name):
    assert any(f"]({name.removeprefix('docs/')})" in text for text in PAGES.values())


def test_vllm_s_options_for_a_cpu_are_those_that_its_server_is_tested_with():
    yaml, engines = pytest.importorskip("yaml"), pytest.importorskip("tests.engines.vllm_engines")
    shown = yaml.safe_load((ROOT / "docs/examples/vllm_on_cpu.yaml").read_text(encoding="utf-8"))
    tested = engines.SMALL | engines.WITHOUT_KERNELS
    for flag, value in shown.items():
        assert (json.loads(value) if flag.endswith("-config") else value) == tested[flag.replace("-", "_")]


@pytest.mark.model
@pytest.mark.skipif(bool(COMMIT), reason="it is about today's tutorial")
def test_drafts_change_no_token_of_the_tutorials_engine():
    """A wrong rollback of the cache would change the text, and so would a wrong row of the mask."""
    pytest.importorskip("xgrammar")
    names = {"__name__": "small_engine"}
    exec(EXAMPLES["docs/examples/small_engine.py"].replace(f'"{parser.DEFAULT_MODEL}"', repr(MODEL)), names)
    engine = SimpleNamespace(**names)
    digits = {"type": "array", "items": {"enum": [1, 2]}, "minItems": 6, "maxItems": 6}

    def run(num_drafts):
        jobs = [engine.Job("[1, 2, 1, 2]", digits, top_k=2, seed=1), engine.Job("a b a b a", max_tokens=12)]
        texts, accepted = dict.fromkeys(jobs, ""), 0
        for job, text in engine.serve(jobs, num_drafts):
            texts[job] += text
            accepted += len(job.request.accepted_drafts) if job.constraints else 0
        return list(texts.values()), accepted

    (plain, _), (drafted, accepted) = run(0), run(3)
    assert drafted == plain
    assert len(json.loads(plain[0])) == 6
    assert accepted


@pytest.mark.parametrize("page", [] if COMMIT else [*PAGES, *(path.name for path in ROOT.glob("CHANGELOG.md"))])
def test_relative_links_resolve(page):
    links = re.findall(r"\]\(([^)\s]+)", re.sub(r"`[^`]*`", "", prose(page)))
    assert [link for link in links if not urlsplit(link).scheme and not resolves(page, link)] == []


@pytest.mark.parametrize(("page", "line"), list(command_lines()))
def test_a_command_line_parses(page, line):
    line = re.sub(r"\[(--[^\]]*)\]", r"\1", line)  # a synopsis puts its optional flags in brackets
    arguments = list(takewhile(lambda word: not re.fullmatch(r"[|&<>;]+", word), shlex.split(line, comments=True)))
    assert build_parser().parse_args(arguments).command == arguments[0]
