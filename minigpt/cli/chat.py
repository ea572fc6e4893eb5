"""`minigpt chat`: run a multi-turn conversation with a model in the terminal."""

import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import TYPE_CHECKING, Annotated

import typer

from minigpt.cli.generate import RepetitionPenalty, Seed, Temperature, TopK, TopP, print_stream
from minigpt.cli.options import (
    BackendOption,
    JsonOption,
    ModelOption,
    PrecisionOption,
    ThreadsOption,
    TruncateOption,
    load_model,
    log,
    read_text_argument,
)
from minigpt.cli.output import print_json
from minigpt.defaults import DEFAULT_MODEL
from minigpt.errors import MiniGPTError

if TYPE_CHECKING:
    from minigpt.alignment.chat import Chat
    from minigpt.generation.settings import GenerationOptions


def run_command(
    message: Annotated[
        str | None, typer.Argument(help="One message, or - for standard input. Omit for an interactive chat.")
    ] = None,
    system: Annotated[
        str | None, typer.Option(metavar="TEXT", help="The system message, which is never dropped.")
    ] = None,
    max_tokens: Annotated[int, typer.Option("--max-tokens", "-n", metavar="N", help="Maximum tokens per reply.")] = 256,
    tools: Annotated[bool, typer.Option(help="Run the model's calculator calls.")] = True,
    truncate: TruncateOption = False,
    as_json: JsonOption = False,
    temperature: Temperature = 0.7,
    top_k: TopK = None,
    top_p: TopP = None,
    repetition_penalty: RepetitionPenalty = 1.0,
    seed: Seed = None,
    model: ModelOption = DEFAULT_MODEL,
    backend: BackendOption = "auto",
    precision: PrecisionOption = "float32",
    threads: ThreadsOption = None,
) -> None:
    """Chat with a model that `minigpt sft` has fine-tuned."""
    from minigpt.alignment import Chat, calculator
    from minigpt.generation.settings import GenerationSettings

    options: GenerationOptions = {"temperature": temperature, "top_k": top_k, "top_p": top_p}
    options |= {"repetition_penalty": repetition_penalty, "truncate": truncate}
    GenerationSettings(max_tokens, seed=seed, **options)  # validate the options before downloading weights
    chat_model = load_model(model, backend, precision, threads)
    chat = Chat(chat_model, max_tokens, system=system, tools=[calculator] if tools else [], seed=seed, **options)
    if message is not None:
        _print_reply(chat, read_text_argument(message).strip(), as_json)
        return
    initial_messages = list(chat.messages)
    for line in _read_user_messages():
        if line == "/new":
            chat.messages = list(initial_messages)
            continue
        try:
            _print_reply(chat, line, as_json)
        except (MiniGPTError, KeyboardInterrupt) as error:  # discard this exchange, and keep the history
            if not sys.stdin.isatty():
                raise
            log.warning("(%s)", str(error) or "interrupted")


def _print_reply(chat: "Chat", text: str, as_json: bool) -> None:
    previous_dropped_count, history_length = chat.dropped_count, len(chat.messages)
    if as_json:
        print_json({"text": chat.say(text), "messages": chat.messages[history_length:]})
    else:
        print_stream("", chat.stream(text))
    if chat.dropped_count > previous_dropped_count:
        log.info("(the context is full: the oldest %d messages were dropped)", chat.dropped_count)


def _read_user_messages() -> Iterator[str]:
    """Yield the non-empty lines of standard input, until /quit, /exit or end of file."""
    if sys.stdin.isatty():
        with suppress(ImportError):
            import readline  # noqa: F401  (gives `input` its line editing and history)
        log.info("Type a message. /new clears the history, and /quit or Ctrl-D exits.")
    try:
        while (line := input("> " if sys.stdin.isatty() else "").lstrip("\ufeff").strip()) not in ("/quit", "/exit"):
            if line:
                yield line
    except EOFError:
        return
    except UnicodeDecodeError as error:
        raise MiniGPTError(f"standard input is not {error.encoding.upper()} text") from None
