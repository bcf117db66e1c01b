"""The manual's pages, and extraction of their code."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
DOCS = ROOT / "docs"
ROOT_PAGES = [ROOT / f"{name}.md" for name in ("README", "NOTICE", "CONTRIBUTING", "CHANGELOG")]
PAGES = [*ROOT_PAGES[:-1], *sorted(DOCS.rglob("*.md"))]
"""The pages that describe the current product, which the changelog does not."""

_FENCE = re.compile(r"^ *```(\w*)\n(.*?)^ *```$", re.MULTILINE | re.DOTALL)


def find_code_blocks(page, *languages):
    fenced = _FENCE.findall(page.read_text(encoding="utf-8"))
    return [code for language, code in fenced if language in languages]


def find_command_lines(page):
    """Return the arguments of each `polarrig` command in the page's shell blocks."""
    lines = "".join(find_code_blocks(page, "sh")).replace("\\\n", " ")
    return re.findall(r"^polarrig (.+)", lines, re.MULTILINE)


def read_prose(page):
    """Return the page's text without its code blocks and its block quotes' markers."""
    return re.sub(r"(?m)^> ", "", _FENCE.sub("", page.read_text(encoding="utf-8")))


def find_code_spans(page):
    return [" ".join(span.split()) for span in re.findall(r"`([^`]+)`", read_prose(page))]


def run_python_blocks(page):
    """Run the page's Python blocks in order, and return the variables that they define."""
    exec("\n".join(find_code_blocks(page, "python")), variables := {})
    return variables
