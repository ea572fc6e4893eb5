"""Rendering a Jinja chat template to token ids, with the assistant's tokens marked for the loss.

In the rendered string, the template's special tokens are indistinguishable from identical text in a message. So the
latter is escaped before rendering, and unescaped as plain text afterwards. The escapes are lone surrogates, which
well-formed text never contains.
"""

import json
import re
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import lru_cache
from typing import Any, NamedTuple, NoReturn

from jinja2 import Template, TemplateError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from minigpt.errors import MiniGPTError
from minigpt.tokenizer import AddedToken, Tokenizer
from minigpt.tokenizer.base import replace_surrogates

CONTENT_END = "\ud800"  # marks the end of an assistant message in the rendered text
END_OF_TURN = "\ud801"  # stands for `eos_token` in a vocabulary that has no special token for it
FIRST_ESCAPE = 0xD802
BLANK_LINE = "\n\n"  # ends the turns of a vocabulary that has no end-of-text token, until tuning adds one

Messages = Sequence[Mapping[str, Any]]


class Span(NamedTuple):
    start: int
    stop: int


class EncodedChat(NamedTuple):
    ids: list[int]
    # For each assistant message, the indices in `ids` of its content and end-of-turn token. None if the template omits
    # or repeats such a message.
    assistant_spans: list[Span] | None


class ChatTemplate:
    """A template bound to a tokenizer. Only the template emits special tokens, so BOS is never duplicated."""

    def __init__(self, source: str, tokenizer: Tokenizer) -> None:
        self._template, self._tokenizer = _compile_template(source), tokenizer
        special_tokens = tuple(token for token in tokenizer.added.values() if token.special)
        self._special_ids = {token.text: token.id for token in special_tokens}
        eos_token = next((text for text, id in self._special_ids.items() if id == tokenizer.eot_id), END_OF_TURN)
        self._variables = {**tokenizer.roles, "eos_token": eos_token, "tools": None, "documents": None}
        self._special_pattern, self._escape_pattern = _compile_patterns(special_tokens)
        initials = sorted({text[0] for text in self._special_ids})
        self._escapes = {initial: chr(code) for code, initial in enumerate(initials, start=FIRST_ESCAPE)}
        self._unescapes = {ord(escape): initial for initial, escape in self._escapes.items()}
        test_messages = [{"role": "user", "content": "?"}]
        self._generation_prompt = self._render_messages(test_messages, True)[
            len(self._render_messages(test_messages, False)) :
        ]

    def encode_messages(self, messages: Messages, add_generation_prompt: bool = False) -> EncodedChat:
        """Render and tokenize `messages`. As in generation, no token crosses the start of an assistant span."""
        escaped = [{"role": message["role"], "content": self._escape_text(message["content"])} for message in messages]
        text = self._render_messages(escaped, add_generation_prompt)
        text_spans = self._find_assistant_spans(escaped, add_generation_prompt, text)
        ids: list[int] = []
        token_spans, offset = [], 0
        for start, stop in text_spans or ():
            ids += self._encode_text(text[offset:start])
            completion_ids = self._encode_text(text[start:stop])
            token_spans.append(Span(len(ids), len(ids) + len(completion_ids)))
            ids += completion_ids
            offset = stop
        return EncodedChat(ids + self._encode_text(text[offset:]), None if text_spans is None else token_spans)

    def encode_with_loss_mask(self, messages: Messages) -> tuple[list[int], list[bool]]:
        """Return the ids of `messages`, and a mask that is True in assistant messages whose `weight` is not 0."""
        ids, spans = self.encode_messages(messages)
        if spans is None:
            raise MiniGPTError(
                "the model's chat template omits or repeats an assistant message, so it gives no loss mask"
            )
        loss_mask = [False] * len(ids)
        assistant_messages = (message for message in messages if message["role"] == "assistant")
        for message, (start, stop) in zip(assistant_messages, spans, strict=True):
            loss_mask[start:stop] = [message.get("weight") != 0] * (stop - start)
        return ids, loss_mask

    def _render_messages(self, messages: Messages, add_generation_prompt: bool) -> str:
        try:
            return self._template.render(
                self._variables, messages=messages, add_generation_prompt=add_generation_prompt
            )
        except Exception as error:  # a template is a program, and can raise any exception
            raise MiniGPTError(f"the model's chat template failed: {error}") from None

    def _escape_text(self, content: str) -> str:
        return self._escape_pattern.sub(lambda match: self._escapes[match[0]], replace_surrogates(content))

    def _encode_text(self, text: str) -> list[int]:
        ids: list[int] = []
        for index, part in enumerate(self._special_pattern.split(text)):  # plain text and special tokens alternate
            if part == END_OF_TURN:
                ids += encode_end_of_turn(self._tokenizer)
            elif index % 2:
                ids.append(self._special_ids[part if part in self._special_ids else part.strip()])
            elif part:
                ids += self._tokenizer.encode(part.translate(self._unescapes)).tolist()
        return ids

    def _find_assistant_spans(self, messages: Messages, add_generation_prompt: bool, text: str) -> list[Span] | None:
        """Find the assistant messages' character spans in `text`, by rendering again with a marker after each."""
        contents = [message["content"].strip() for message in messages if message["role"] == "assistant"]
        if not contents:
            return []
        segments = self._render_messages(list(map(_mark_content_end, messages)), add_generation_prompt).split(
            CONTENT_END
        )
        if len(segments) != len(contents) + 1 or "".join(segments) != text:
            return None
        spans, content_end, previous_stop = [], 0, 0
        for content, segment, next_segment in zip(contents, segments, segments[1:], strict=False):
            content_end += len(segment)
            content_start = content_end - len(content) if segment.endswith(content) else content_end
            prompt_start = text.rfind(self._generation_prompt, previous_stop, content_start)
            if self._generation_prompt and prompt_start >= 0:
                start = prompt_start + len(self._generation_prompt)
            elif segment.endswith(content):  # BPE joins a space to the word that follows it
                start = previous_stop + len(text[previous_stop:content_start].rstrip(" "))
            else:
                return None
            end_of_turn = self._special_pattern.match(next_segment, len(next_segment) - len(next_segment.lstrip()))
            previous_stop = content_end + (end_of_turn.end() if end_of_turn else 0)
            spans.append(Span(start, previous_stop))
        return spans


def encode_end_of_turn(tokenizer: Tokenizer) -> list[int]:
    """Return the ids of the template variable `eos_token`."""
    ids: list[int] = tokenizer.encode(BLANK_LINE).tolist() if tokenizer.eot_id is None else [tokenizer.eot_id]
    return ids


def _mark_content_end(message: Mapping[str, Any]) -> Mapping[str, Any]:
    """Insert CONTENT_END in an assistant `message`, before the trailing whitespace that many templates trim."""
    if message["role"] != "assistant":
        return message
    length = len(message["content"].rstrip())
    return {**message, "content": message["content"][:length] + CONTENT_END + message["content"][length:]}


@lru_cache(maxsize=8)
def _compile_patterns(special_tokens: tuple[AddedToken, ...]) -> tuple[re.Pattern[str], re.Pattern[str]]:
    """Compile regular expressions that match `special_tokens`, and a character in a message that could start one.

    A special token's prefix at the end of a message also matches, since the following text could complete the token.
    """
    alternatives, texts, prefixes = [END_OF_TURN], [END_OF_TURN], {END_OF_TURN}
    for token in sorted(special_tokens, key=lambda token: len(token.text), reverse=True):
        texts.append(re.escape(token.text))
        alternatives.append(r"(?:(?<!\s)\s+)?" * token.lstrip + texts[-1] + r"\s*" * token.rstrip)
        prefixes.update(re.escape(token.text[:length]) for length in range(1, len(token.text)))
    escape_pattern = rf"(?={'|'.join(texts)}|(?:{'|'.join(prefixes)})\s*\Z)."
    return re.compile(f"({'|'.join(alternatives)})"), re.compile(escape_pattern, re.DOTALL)


class _GenerationTag(Extension):
    """Renders the body of transformers' {% generation %} block unchanged."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _raise_exception(message: str) -> NoReturn:
    raise TemplateError(message)


@lru_cache(maxsize=8)
def _compile_template(source: str) -> Template:
    """Compile `source` in Jinja2's sandbox, with the settings and globals that transformers uses for chat templates."""
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
    )
    environment.filters["tojson"] = lambda value, **options: json.dumps(value, **{"ensure_ascii": False} | options)
    environment.globals["raise_exception"] = _raise_exception
    environment.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
    try:
        return environment.from_string(source)
    except (TemplateError, RecursionError, SyntaxError) as error:
        raise MiniGPTError(f"the model's chat template is not valid Jinja: {error}") from None
