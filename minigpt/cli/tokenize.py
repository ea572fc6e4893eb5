"""`minigpt tokenize`: print the tokens of a text, with their ids."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated

import typer

from minigpt.cli.generate import SpecialOption
from minigpt.cli.options import BackendOption, JsonOption, ModelOption, log, log_backend, read_text_argument
from minigpt.cli.output import create_console, escape_text, print_json
from minigpt.defaults import DEFAULT_MODEL

if TYPE_CHECKING:
    from rich.text import Text

COLOURS = ["light_sky_blue1", "pale_green1", "light_goldenrod1", "light_pink1", "plum2"]


def run_command(
    text: Annotated[str, typer.Argument(help="The text, or - to read standard input.")],
    special: SpecialOption = False,
    as_json: JsonOption = False,
    model: ModelOption = DEFAULT_MODEL,
    backend: BackendOption = "auto",
) -> None:
    """Show the tokens of a text, with their ids."""
    from minigpt.backend import get_backend
    from minigpt.loading import read_tokenizer

    text, ops = read_text_argument(text), get_backend(backend)
    tokenizer = read_tokenizer(model, ops)
    log_backend(ops)
    ids = tokenizer.encode(text, allow_special=special).tolist()
    tokens = [tokenizer.token_bytes(token_id) for token_id in ids]
    if as_json:
        print_json({"ids": ids, "tokens": [token.decode("utf-8", "replace") for token in tokens]})
        return
    stdout_console = create_console()
    for lines in _wrap_tokens(ids, tokens, stdout_console.width):
        stdout_console.print(*lines, sep="\n", soft_wrap=True)
    log.info("tokens: %s, characters: %s", f"{len(ids):,}", f"{len(text):,}")


def _wrap_tokens(ids: list[int], tokens: list[bytes], width: int) -> Iterator[tuple["Text", "Text"]]:
    """Yield pairs of lines of at most `width` columns: `tokens`, and `ids` aligned below them."""
    from rich.cells import cell_len
    from rich.text import Text

    token_line, id_line = Text(), Text(style="dim")
    for index, (token_id, token) in enumerate(zip(ids, tokens, strict=True)):
        label = escape_text(token).replace(" ", "·")
        column_width = max(cell_len(label), len(str(token_id)))
        if id_line and len(id_line) + column_width > width:
            yield _strip_lines(token_line, id_line)
            token_line, id_line = Text(), Text(style="dim")
        token_line.append(label, f"black on {COLOURS[index % len(COLOURS)]}").append(
            " " * (column_width + 1 - cell_len(label))
        )
        id_line.append(str(token_id).ljust(column_width + 1))
    if id_line:
        yield _strip_lines(token_line, id_line)


def _strip_lines(token_line: "Text", id_line: "Text") -> tuple["Text", "Text"]:
    token_line.rstrip()
    id_line.rstrip()
    return token_line, id_line
