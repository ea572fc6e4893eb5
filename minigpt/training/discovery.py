"""Lists the text files under a directory, and logs every entry that it skips."""

import logging
from collections import defaultdict
from pathlib import Path

from minigpt.errors import MiniGPTError
from minigpt.training.locking import LOCK, UNSAVED_MARKER
from minigpt_weights.files import CONFIG, WEIGHTS

log = logging.getLogger("minigpt")

TEXT_SUFFIXES = (".txt", ".md", ".text", ".rst")
TOKENIZER_TEXT_FILES = ("merges.txt", "vocab.txt")
MAX_LOGGED_NAMES = 3


def list_files(path: Path, corpus_version: int) -> list[Path]:
    """Return `path` if it is a file, or else a recursive listing of its text files, sorted by name.

    `corpus_version` 1 excludes symlinked directories, and every file in a model directory.
    """
    if path.is_file():
        return [path]
    if not path.is_dir():
        raise MiniGPTError(f"{path} is not a regular file" if path.exists() else f"no such file or directory: {path}")
    files: list[Path] = []
    skipped: dict[str, list[str]] = defaultdict(list)
    visited: set[Path] = set()
    stack = [path]
    while stack:
        entry = stack.pop()
        try:
            reason = None if entry == path else _get_skip_reason(entry, visited, corpus_version)
            if reason is None and entry.is_dir():
                visited.add(entry.resolve())
                children = (child for child in entry.iterdir() if child.name not in (LOCK, UNSAVED_MARKER))
                stack += sorted(children, key=lambda child: child.name, reverse=True)
            elif reason is None:
                files.append(entry)
        except OSError as error:
            if entry == path:
                raise
            reason = str(error.strerror)
        if reason:
            skipped[reason].append(str(entry.relative_to(path)))
    summaries = [_summarise_skipped_entries(reason, names) for reason, names in skipped.items()]
    if not files:
        details = "".join(f"; {summary}" for summary in summaries)
        raise MiniGPTError(
            f"{path} holds no {', '.join(TEXT_SUFFIXES)} files: name files of other types explicitly{details}"
        )
    for summary in summaries:
        log.warning("%s: %s", path, summary)
    return files


def _get_skip_reason(entry: Path, visited: set[Path], corpus_version: int) -> str | None:
    if entry.name.startswith("."):
        return "hidden"
    if corpus_version == 1 and (entry.is_symlink() if entry.is_dir() else entry.with_name(WEIGHTS).exists()):
        return "not part of the resumed run"
    if entry.is_dir():
        if entry.parent.resolve().is_relative_to(entry.resolve()):
            return "symbolic link cycle"
        return "already read through another path" if entry.resolve() in visited else None
    if not entry.is_file():
        return "broken link, or not a regular file"
    if entry.suffix.lower() not in TEXT_SUFFIXES:
        return f"not {', '.join(TEXT_SUFFIXES)}"
    is_beside_model = entry.with_name(WEIGHTS).exists() or entry.with_name(CONFIG).exists()
    if corpus_version > 1 and entry.name in TOKENIZER_TEXT_FILES and is_beside_model:
        return "a saved model's tokenizer"
    return None


def _summarise_skipped_entries(reason: str, names: list[str]) -> str:
    ellipsis = ", ..." if len(names) > MAX_LOGGED_NAMES else ""
    return f"skipped {len(names):,} ({reason}): {', '.join(names[:MAX_LOGGED_NAMES])}{ellipsis}"
