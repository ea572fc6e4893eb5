"""Load the tokenizer of a Hugging Face model directory. Unsupported settings that affect the ids raise an error."""

import json
import os
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from minigpt.errors import MiniGPTError
from minigpt.ops.backend import Backend
from minigpt.ops.bpe import Ids
from minigpt.tokenizer.added_tokens import ADDED_TOKEN_FLAGS, AddedToken
from minigpt.tokenizer.base import END_OF_TEXT, MAX_VOCAB_SIZE, Tokenizer
from minigpt.tokenizer.bpe import GPT2_ROLES, BPETokenizer
from minigpt.tokenizer.characters import CharTokenizer

Json = dict[str, Any]
ROLES = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")


def load_tokenizer(directory: str | os.PathLike[str], ops: Backend) -> Tokenizer | None:
    """Read tokenizer.json, or else vocab.json with merges.txt. Return None if `directory` contains none of them."""
    directory = Path(directory)
    added: dict[str, AddedToken] = {}
    merges: Ids | None
    if (directory / "tokenizer.json").exists():
        with _read_file(directory / "tokenizer.json") as text:
            tokenizer_json = _parse_json_object(text)
            model, byte_level = tokenizer_json["model"], _is_byte_level(tokenizer_json)
            vocab = _validate_vocab(model["vocab"])
            merges = _parse_merges(model["merges"], vocab) if byte_level else None
            for entry in tokenizer_json.get("added_tokens") or []:
                token = _parse_added_token(entry, entry["id"])
                added[token.text] = token
    elif (directory / "vocab.json").exists() or (directory / "merges.txt").exists():
        with _read_file(directory / "vocab.json") as text:
            vocab = _validate_vocab(_parse_json_object(text))
        with _read_file(directory / "merges.txt") as text:
            lines = list(filter(str.strip, text.split("\n")))
            merges = _parse_merges(lines[1:] if lines and lines[0].startswith("#version") else lines, vocab)
            _validate_merges_complete(merges, vocab)
    else:
        return None

    settings: Json = dict(GPT2_ROLES if merges is not None and END_OF_TEXT in vocab else {})
    roles = _read_settings(directory, vocab, added, settings)
    tokenizer: Tokenizer
    if merges is None:
        tokenizer = CharTokenizer(vocab, added.values(), roles)
    else:
        tokenizer = BPETokenizer(vocab, merges, ops, added.values(), roles)
    tokenizer.chat_template = settings.get("chat_template")
    if (directory / "chat_template.jinja").exists():  # transformers saves the template in this file
        with _read_file(directory / "chat_template.jinja") as text:
            tokenizer.chat_template = text
    return tokenizer


def _read_settings(
    directory: Path, vocab: dict[str, int], added: dict[str, AddedToken], settings: Json
) -> dict[str, str]:
    """Update `added` and `settings` from the tokenizer's metadata files, and return the special tokens by role."""
    source = directory / "tokenizer_config.json"
    if source.exists():
        with _read_file(source) as text:
            settings |= _parse_json_object(text)
            _reject_unsupported_fields(settings, "add_prefix_space", "add_bos_token", "add_eos_token")
            for id, entry in settings.get("added_tokens_decoder", {}).items():
                token = _parse_added_token(entry, int(id))
                added[token.text] = token._replace(id=added.get(token.text, token).id)  # flags override tokenizer.json
    is_legacy = "added_tokens_decoder" not in settings  # such a directory has the same data in two more files
    if is_legacy and (directory / "special_tokens_map.json").exists():
        with _read_file(source := directory / "special_tokens_map.json") as text:
            settings |= _parse_json_object(text)

    with _wrap_errors(source):
        extra_tokens = settings.get("additional_special_tokens") or settings.get("extra_special_tokens") or []
        entries = [settings[role] for role in ROLES if settings.get(role)]
        entries += extra_tokens.values() if isinstance(extra_tokens, dict) else extra_tokens
        special_entries = {_get_content(entry): entry for entry in entries}
    if is_legacy and (directory / "added_tokens.json").exists():
        with _read_file(directory / "added_tokens.json") as text:
            for content, id in _parse_json_object(text).items():
                added.setdefault(content, _parse_added_token(content, id, special=content in special_entries))
    with _wrap_errors(source):
        for content, entry in special_entries.items():
            if content in added:
                added[content] = added[content]._replace(special=True)
                continue
            id = vocab.get(content)
            if id is None:  # transformers gives such a token the next unused id
                id = 1 + max([*vocab.values(), *(token.id for token in added.values())])
            added[content] = _parse_added_token(entry, id, special=True)
    return {role: _get_content(settings[role]) for role in ROLES if settings.get(role)}


def _is_byte_level(tokenizer_json: Json) -> bool:
    """Return True if `tokenizer_json` is byte-level BPE, and False if character-level. Reject other configurations."""
    model, pre_tokenizer = tokenizer_json["model"], tokenizer_json.get("pre_tokenizer")
    if model.get("type", "BPE") != "BPE":
        raise MiniGPTError(f"model type {model['type']!r} is not supported, only BPE")
    _reject_unsupported_fields(tokenizer_json, "normalizer")
    _reject_unsupported_fields(
        model, "dropout", "continuing_subword_prefix", "end_of_word_suffix", "byte_fallback", "ignore_merges"
    )
    post_processor = tokenizer_json.get("post_processor") or {"type": "ByteLevel"}
    for step in post_processor.get("processors", [post_processor]):
        if step["type"] != "ByteLevel" and [list(part) for part in step.get("single", [])] != [["Sequence"]]:
            raise MiniGPTError(f"post_processor {step['type']!r} adds tokens to every text, which is not supported")
    if pre_tokenizer is None and not model["merges"]:
        return False
    if pre_tokenizer is None or pre_tokenizer["type"] != "ByteLevel" or not pre_tokenizer.get("use_regex", True):
        raise MiniGPTError(f"pre_tokenizer must be ByteLevel with use_regex, not {json.dumps(pre_tokenizer):.100}")
    _reject_unsupported_fields(pre_tokenizer, "add_prefix_space")
    return True


def _validate_vocab(vocab: Json) -> dict[str, int]:
    if not vocab:
        raise MiniGPTError("the vocabulary is empty: it must have at least one token")
    ids = vocab.values()
    if set(map(type, ids)) != {int} or min(ids) < 0 or max(ids) >= MAX_VOCAB_SIZE:
        token, id = next((token, id) for token, id in vocab.items() if not _is_valid_id(id))
        raise MiniGPTError(
            f"the id of {token!r:.60} must be an integer from 0 to {MAX_VOCAB_SIZE - 1:,}, not {id!r:.60}"
        )
    if len(set(ids)) < len(vocab):
        [(id, count)] = Counter(ids).most_common(1)
        raise MiniGPTError(f"{count} tokens of the vocabulary have the same id, {id}: ids must be unique")
    "".join(vocab).encode("utf-8")  # rejects a lone surrogate, which JSON can escape but no text can match
    return vocab


def _is_valid_id(id: object) -> bool:
    return type(id) is int and 0 <= id < MAX_VOCAB_SIZE


def _parse_merges(merges: list[Any], vocab: dict[str, int]) -> Ids:
    """Convert `merges` of the form "a b" or ["a", "b"] to rows of left, right and merged ids."""
    if len(merges) > MAX_VOCAB_SIZE:
        raise MiniGPTError(f"the file has {len(merges):,} merges, but the maximum is {MAX_VOCAB_SIZE:,}")
    ids: list[int] = []
    for number, merge in enumerate(merges, start=1):
        try:
            left, right = merge.split() if isinstance(merge, str) else merge
            ids += vocab[left], vocab[right], vocab[left + right]
        except KeyError as error:
            raise MiniGPTError(f"merge {number} needs the token {error}, which is not in the vocabulary") from None
        except ValueError:
            raise MiniGPTError(f"merge {number} must be two tokens, not {merge!r:.60}") from None
    return np.array(ids, np.int32).reshape(-1, 3)


def _validate_merges_complete(merges: Ids, vocab: dict[str, int]) -> None:
    """Raise if `vocab` contains compound tokens that no entry of `merges` produces, as with a truncated merges.txt."""
    last_merged_id = merges[:, 2].max(initial=-1)
    for token, id in vocab.items():
        if id > last_merged_id and any(
            token[:split_index] in vocab and token[split_index:] in vocab for split_index in range(1, len(token))
        ):
            raise MiniGPTError(f"the file appears truncated: no merge produces the token {token!r}")


def _parse_added_token(entry: str | Json, id: int, special: bool = False) -> AddedToken:
    """Parse `entry`: a token string, or an object with `content` and flags. The defaults match transformers."""
    content = _get_content(entry)
    if not _is_valid_id(id):
        raise MiniGPTError(f"the added token {content!r} needs an id from 0 to {MAX_VOCAB_SIZE - 1:,}, not {id!r}")
    flags = {flag: entry[flag] for flag in ADDED_TOKEN_FLAGS if flag in entry} if isinstance(entry, dict) else {}
    for flag, value in flags.items():
        if not isinstance(value, bool):
            raise MiniGPTError(f"{flag} of the added token {content!r} must be true or false, not {value!r:.60}")
    flags["special"] = special or flags.get("special", False)
    flags.setdefault("normalized", not flags["special"])
    return AddedToken(content, id, **flags)


def _get_content(entry: str | Json) -> str:
    content = entry["content"] if isinstance(entry, dict) else entry
    if not isinstance(content, str) or not content:
        raise MiniGPTError(f"an added token must be a non-empty string, not {content!r:.60}")
    return content


def _reject_unsupported_fields(settings: Json, *names: str) -> None:
    for name in names:
        if settings.get(name):
            raise MiniGPTError(f"{name} = {json.dumps(settings[name]):.60} is not supported: it changes the token ids")


def _parse_json_object(text: str) -> Json:
    value = json.loads(text)
    if not isinstance(value, dict):
        raise MiniGPTError(f"the top-level value must be a JSON object, not {text.strip()!r:.60}")
    return value


@contextmanager
def _read_file(path: Path) -> Iterator[str]:
    with _wrap_errors(path):
        yield path.read_text(encoding="utf-8-sig")


@contextmanager
def _wrap_errors(path: Path) -> Iterator[None]:
    """Re-raise a read or parse error as a one-line MiniGPTError that names `path`."""
    try:
        yield
    except OSError as error:
        raise MiniGPTError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise MiniGPTError(f"cannot read {path}: the file is not UTF-8 text") from None
    except json.JSONDecodeError as error:
        raise MiniGPTError(f"cannot read {path}: the file is truncated or is not valid JSON ({error})") from None
    except KeyError as error:
        raise MiniGPTError(f"cannot read {path}: the field {error} is missing") from None
    except (TypeError, AttributeError) as error:
        raise MiniGPTError(f"cannot read {path}: a field has the wrong type ({error})") from None
    except ValueError as error:
        raise MiniGPTError(f"cannot read {path}: {error}") from None
