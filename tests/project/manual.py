"""The text of the manual: today's, or with TRT_SAMPLER_TEST_MANUAL=COMMIT that of an earlier release."""

import os
import re
import subprocess
from pathlib import Path

ROOT = Path(__file__).parents[2]
COMMIT = os.environ.get("TRT_SAMPLER_TEST_MANUAL")
BLOCK = re.compile(r"^```(?P<language>\w*)\n(?P<code>.*?)^```$", re.MULTILINE | re.DOTALL)


def _git(*arguments):
    return subprocess.run(["git", *arguments], cwd=ROOT, capture_output=True, encoding="utf-8", check=True).stdout


def _files(*patterns):
    if COMMIT:
        names = _git("ls-tree", "-r", "--name-only", COMMIT, "README.md", "docs/").split()
        return {name: _git("show", f"{COMMIT}:{name}") for name in names if any(map(Path(name).match, patterns))}
    paths = [path for pattern in patterns for path in sorted(ROOT.glob(pattern))]
    return {str(path.relative_to(ROOT)): path.read_text(encoding="utf-8") for path in paths}


def code_in(text):
    """Its blocks of code, and the spans of code in its prose."""
    return [block["code"] for block in BLOCK.finditer(text)] + re.findall(r"`([^`]+)`", BLOCK.sub("", text))


PAGES = _files("README.md", "docs/*.md")
EXAMPLES = _files("docs/examples/*.py")
# The page on the architecture names the package's internals, for people who change it.
SHOWN = "\n".join(code for page, text in PAGES.items() if page != "docs/architecture.md" for code in code_in(text))
SHOWN += "".join(re.sub(r'""".*?"""|#[^\n]*', "", text, flags=re.DOTALL) for text in EXAMPLES.values())
