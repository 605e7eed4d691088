"""The README and the docs, as a Markdown renderer reads them."""

import re
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from markdown_it import MarkdownIt
from markdown_it.tree import SyntaxTreeNode

ROOT = Path(__file__).parents[2]
PAGES = [
    str(path.relative_to(ROOT))
    for pattern in ("*.md", "docs/**/*.md", "tools/**/*.md", "examples/**/*.md")
    for path in sorted(ROOT.glob(pattern))
]


@dataclass(frozen=True)
class Step:
    """A line of a shell block, or the whole of any other block."""

    language: str
    text: str


@cache
def _nodes(page):
    tokens = MarkdownIt().enable("table").parse((ROOT / page).read_text())
    return list(SyntaxTreeNode(tokens).walk(include_self=False))


def _language(block):
    if block.info or not block.content.startswith("tropc "):
        return block.info
    return "synopsis" if re.match(r"tropc \w+ +[A-Z]{4}", block.content) else "sh"


def steps(page):
    found = []
    for block in (node for node in _nodes(page) if node.type in ("fence", "code_block")):
        language = _language(block)
        parts = filter(None, block.content.splitlines()) if language == "sh" else [block.content]
        found += [Step(language, part) for part in parts]
    return found


def links(page):
    return [node.attrs[key] for node in _nodes(page) for key in ("href", "src") if key in node.attrs]


def anchors(page):
    """As GitHub makes them."""
    headings = (node.children[0].content for node in _nodes(page) if node.type == "heading")
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}
