"""Resolve a model's path, short name or hub id to a local directory."""

import re
from pathlib import Path

from minigpt_weights.atomic import read_files
from minigpt_weights.files import CONFIG, WeightsError, format_error_message
from minigpt_weights.hub import fetch_snapshot, get_repository_cache

SHORT_NAMES = {
    "gpt2": "openai-community/gpt2",
    "gpt2-medium": "openai-community/gpt2-medium",
    "gpt2-large": "openai-community/gpt2-large",
    "gpt2-xl": "openai-community/gpt2-xl",
    "distilgpt2": "distilbert/distilgpt2",
}
HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
HUB_PREFIX = "hf://"  # selects the hub, regardless of the working directory's contents


def locate(source: str | Path, weights: bool = True) -> Path:
    """Resolve `source` (path, name or hub id) to a directory. `weights=False` fetches only config and tokenizer."""
    resolved = resolve_source(source)
    if isinstance(resolved, Path):
        return resolved
    try:
        # The repositories of SHORT_NAMES have no optional file that changes a result.
        return fetch_snapshot(resolved, weights, warn_if_unverified=resolved not in SHORT_NAMES.values())
    except OSError as error:
        raise WeightsError(f"cannot open {resolved!r}: {format_error_message(error)}") from error


def resolve_source(source: str | Path) -> Path | str:
    """Resolve `source` to a local directory (Path) or a hub id (str), without a network request."""
    name, path = str(source), Path(source)
    if name.startswith(HUB_PREFIX):
        name = name.removeprefix(HUB_PREFIX)
        repository = SHORT_NAMES.get(name.lower(), name)
        if not HUB_ID.fullmatch(repository):
            raise WeightsError(f"{source!r}: expected owner/name or one of {', '.join(SHORT_NAMES)} after {HUB_PREFIX}")
        return repository
    try:
        path = path.expanduser()
        if name.lower() in SHORT_NAMES and not read_files(path, [CONFIG], _has_config):
            return SHORT_NAMES[name.lower()]
        if name and path.is_dir():
            return path
        if path.is_file():
            raise WeightsError(f"{name} is a file: pass the directory that contains {CONFIG}")
        # "runs/shakespear" has the form of a hub id, but next to a directory "runs" it is a mistyped path.
        if HUB_ID.fullmatch(name) and (not path.parent.is_dir() or get_repository_cache(name).is_dir()):
            return name
    except (OSError, RuntimeError) as error:
        raise WeightsError(f"cannot open {name!r}: {format_error_message(error)}") from error
    raise WeightsError(
        f"no directory {name!r}: the model must be a directory, a hub id (owner/name) or {', '.join(SHORT_NAMES)}"
    )


def _has_config(directory: Path) -> bool:
    return (directory / CONFIG).is_file()
