"""Copy code from the source into the docs: python docs/tools/excerpts.py [PAGE...]

A comment such as <!-- excerpt: minigpt/ops/gelu.py gate gelu --> fills the code block below it.
"""

import argparse
import ast
import re
import textwrap
from pathlib import Path

from pages import ROOT, find_pages, parse_blocks

FORWARD_ONLY = "--forward"  # omits a layer's nested backward
C_COMMENT_OR_STRING = re.compile(r'//[^\n]*|/\*.*?\*/|"(?:\\.|[^"\\])*"', re.DOTALL)  # comments and strings


def _defines_name(node: ast.stmt, name: str) -> bool:
    targets = node.targets if isinstance(node, ast.Assign) else [node.target] if isinstance(node, ast.AnnAssign) else []
    assigned = [part.id for target in targets for part in ast.walk(target) if isinstance(part, ast.Name)]
    return name in [getattr(node, "name", None), *assigned]


def extract_python_definition(source: str, name: str, forward_only: bool = False) -> str:
    """Return the source of a function, class or constant. `name` may be qualified: Class.method, or mlp.backward."""
    node = ast.parse(source)
    for part in name.split("."):
        node = next((child for child in getattr(node, "body", []) if _defines_name(child, part)), None)
        if node is None:
            raise ValueError(f"no definition is named {name}")
    lines = source.split("\n")
    first_line = min(part.lineno for part in [node, *getattr(node, "decorator_list", [])])
    excerpt_lines = lines[first_line - 1 : node.end_lineno]
    if forward_only:
        for child in getattr(node, "body", []):
            if _defines_name(child, "backward"):
                excerpt_lines[child.lineno - first_line : child.end_lineno - first_line + 1] = [
                    " " * child.col_offset + "..."
                ]
    return textwrap.dedent("\n".join(excerpt_lines))


def extract_cuda_definition(source: str, name: str) -> str:
    """Return the source of the function, kernel or struct `name`, with its leading comment and template lines."""
    code = C_COMMENT_OR_STRING.sub(lambda match: re.sub(r"[^\n]", " ", match[0]), source)
    signature = re.search(rf"^(?:struct {name}\b|(?:\w[^;{{}}\n]*\W)?{name}\s*\()[^;{{}}]*\{{", code, re.MULTILINE)
    if signature is None:
        raise ValueError(f"no definition is named {name}")
    depth = 0
    for brace in re.compile(r"\{|\};?").finditer(code, signature.end() - 1):
        depth += 1 if brace[0] == "{" else -1
        if depth == 0:
            preamble = re.search(
                r"(?:^(?://|template|extern|__)(?!.*[;}] *$).*\n|^//.*\n)*\Z", source[: signature.start()], re.M
            )
            return preamble[0] + source[signature.start() : brace.end()]
    raise ValueError(f"the braces of {name} are unbalanced")


def extract_excerpt(specification: str) -> str:
    """Return the source selected by `specification`, "PATH NAME...". Without a NAME, return the entire file."""
    path, *names = (word for word in specification.split() if word != FORWARD_ONLY)
    source = (ROOT / path).read_text(encoding="utf-8")
    if not names:
        return source.strip("\n")
    if path.endswith(".py"):
        return "\n\n\n".join(
            extract_python_definition(source, name, FORWARD_ONLY in specification.split()) for name in names
        )
    return "\n\n".join(extract_cuda_definition(source, name) for name in names)


def refresh_excerpts(text: str) -> str:
    """Return the page `text` with every excerpt replaced by the current source."""
    lines = text.split("\n")
    for block in reversed([block for block in parse_blocks(text) if block.directive == "excerpt"]):
        indent = re.match(" *", lines[block.start - 1])[0]
        try:
            lines[block.start : block.end] = textwrap.indent(extract_excerpt(block.arguments), indent).split("\n")
        except (OSError, ValueError) as error:
            raise ValueError(f"line {block.start}: excerpt {block.arguments}: {error}") from error
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description="Copy code from the source into the docs.")
    parser.add_argument("pages", nargs="*", type=Path, help="default: all pages")
    errors = []
    for page in parser.parse_args().pages or find_pages():
        try:
            text = page.read_text(encoding="utf-8")
            if (refreshed := refresh_excerpts(text)) != text:
                page.write_text(refreshed, encoding="utf-8", newline="\n")
                print(f"updated {page}")
        except (OSError, ValueError) as error:
            errors.append(f"{page}: {error}")
    raise SystemExit("\n".join(errors) or None)


if __name__ == "__main__":
    main()
