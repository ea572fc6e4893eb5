"""Find the project's Markdown pages, and parse their code blocks, links and anchors."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from markdown_it import MarkdownIt
from markdown_it.token import Token

ROOT = Path(__file__).resolve().parents[2]
DIRECTIVE = re.compile(r"<!--\s*(excerpt|test):(.*?)-->", re.DOTALL)


class Block(NamedTuple):
    language: str
    code: str
    start: int  # the code is lines[start:end] of its page
    end: int
    directive: str  # "excerpt" or "test" if such a comment directly precedes the block, and otherwise ""
    arguments: str  # the rest of that comment


def find_pages() -> list[Path]:
    directories = [
        directory for directory in ROOT.iterdir() if directory.name in ("docs", "benchmarks", "examples", "tests")
    ]
    nested = [page for directory in directories for page in directory.rglob("*.md")]
    return sorted([*ROOT.glob("*.md"), *nested])


def _parse_markdown(text: str) -> list[Token]:
    return MarkdownIt().enable("table").parse(text)


def parse_blocks(text: str) -> Iterator[Block]:
    tokens = _parse_markdown(text)
    for previous, token in zip([None, *tokens], [*tokens, None], strict=True):
        match = DIRECTIVE.match(previous.content.strip()) if previous and previous.type == "html_block" else None
        if token and token.type == "fence":
            directive, arguments = match.groups() if match else ("", "")
            yield Block(
                token.info.strip(), token.content, token.map[0] + 1, token.map[1] - 1, directive, arguments.strip()
            )
        elif match:
            raise ValueError(f"line {previous.map[0] + 1}: no code block follows {match[0]}")


def extract_links(text: str) -> list[str]:
    """Return the target of every link and image in the Markdown `text`."""
    inline = [child for token in _parse_markdown(text) for child in token.children or []]
    return [str(child.attrs[key]) for child in inline for key in ("href", "src") if key in child.attrs]


def extract_anchors(text: str) -> set[str]:
    """Return the fragment identifiers that GitHub generates for the headings in `text`."""
    tokens = _parse_markdown(text)
    titles = [tokens[index + 1].content for index, token in enumerate(tokens) if token.type == "heading_open"]
    return {re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles}
