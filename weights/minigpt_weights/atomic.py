"""Atomic writes of one file or of a set of files, and consistent reads of such a set.

`replace_files` commits a set with a redo journal:

    1. The caller writes the files to DIRECTORY/.minigpt-staging, and they are synced to disk.
    2. That directory is renamed to .minigpt-journal. This is the commit point.
    3. The old files are deleted, and then the journal's files are hard-linked into DIRECTORY.
    4. The journal is deleted.

While a journal exists it contains the complete current version: `read_files` reads from it, and the next writer repeats
steps 3 and 4. Writers exclude each other with a file lock. Readers take no lock and write nothing in DIRECTORY.
File system failures are raised as OSError.
"""

import json
import os
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from minigpt_weights.files import CONFIG, SHARD_INDEX, WEIGHTS

STAGING, JOURNAL, LOCK = ".minigpt-staging", ".minigpt-journal", ".minigpt-lock"
OBSOLETE_PATTERNS = ".minigpt-obsolete"  # a JSON file in the journal
# Deleted first and linked last, so that a program that ignores the journal cannot open a partial model.
ENTRY_POINTS = (SHARD_INDEX, WEIGHTS, CONFIG)
SHARING_TIMEOUT_SECONDS = 60 if os.name == "nt" else 0


@contextmanager
def replace_file(path: Path, private: bool = False) -> Iterator[Path]:
    """Yield the path of an empty temporary file, which replaces `path` if the block raises no exception.

    With `private` the file has mode 0600 from its creation. Otherwise it keeps the mode of the file that it replaces.
    """
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    _delete_stale_files(path.parent)
    temporary = path.with_name(f".{path.name}{STAGING}")
    with _hold_lock(path.with_name(f".{path.name}{LOCK}")):
        try:
            temporary.unlink(missing_ok=True)
            temporary.touch(0o600 if private else 0o666, exist_ok=False)
            mode = (path if path.exists() and not private else temporary).stat().st_mode
            yield temporary
            _sync_file(temporary)
            temporary.chmod(mode)
            _retry_file_operation(lambda: temporary.replace(path))
            _sync_directory(path.parent)
        finally:
            temporary.unlink(missing_ok=True)


@contextmanager
def replace_files(directory: Path, obsolete: Sequence[str] = ()) -> Iterator[Path]:
    """Yield an empty staging directory, whose tree is committed to `directory` if the block raises no exception.

    `obsolete` lists glob patterns of file names, which the commit deletes from `directory` and from each subdirectory
    that was staged. Other files are kept. During the block `directory` contains a complete version and is locked.
    """
    directory.mkdir(parents=True, exist_ok=True)
    staging = directory / STAGING
    with _hold_lock(directory / LOCK):
        _recover_locked_directory(directory)
        try:
            staging.mkdir()
            yield staging
            (staging / OBSOLETE_PATTERNS).write_text(json.dumps(list(obsolete)), encoding="utf-8")
            _prepare_commit(staging, directory)
            staging.rename(directory / JOURNAL)
            _recover_locked_directory(directory)
        except KeyboardInterrupt:
            _recover_locked_directory(directory)
            raise
        finally:
            shutil.rmtree(staging, ignore_errors=True)


def recover_directory(directory: Path) -> None:
    """Apply or discard a terminated writer's commit in `directory`. Writers must call this before inspecting it."""
    if any((directory / name).exists() for name in (STAGING, JOURNAL, LOCK)):
        with _hold_lock(directory / LOCK):
            _recover_locked_directory(directory)


def read_files[T](directory: Path, patterns: Sequence[str], read: Callable[[Path], T]) -> T:
    """Return `read(path)`, where the files of `path` that match the glob `patterns` are one version of `directory`.

    If a commit overlaps the call, its result is discarded and `read` is called once more, on a temporary copy.
    Each subdirectory requires a separate call.
    """
    version = _get_version(directory, patterns)
    try:
        result = read(version.source)
        if version == _get_version(directory, patterns):
            return result
        del result
    except Exception:
        if version == _get_version(directory, patterns):
            raise
    with tempfile.TemporaryDirectory(prefix="minigpt-") as snapshot:
        _copy_version(directory, patterns, Path(snapshot))
        return read(Path(snapshot))


def get_current_directory(directory: Path) -> Path:
    """Return the path of the current version's files: the journal if it exists, or else `directory`."""
    return directory / JOURNAL if (directory / JOURNAL).is_dir() else directory


class _Version(NamedTuple):
    source: Path
    files: dict[str, tuple[int, int, int]]  # each name's inode, size and modification time


def _get_version(directory: Path, patterns: Sequence[str]) -> _Version:
    while True:
        source, files = get_current_directory(directory), {}
        for path in _match_files(source, patterns):
            with suppress(FileNotFoundError):
                status = path.stat()
                files[path.name] = (status.st_ino, status.st_size, status.st_mtime_ns)
        if source == get_current_directory(directory):
            return _Version(source, files)


def _copy_version(directory: Path, patterns: Sequence[str], destination: Path) -> None:
    """Copy one version of `directory` to `destination`. Open files survive unlinking by a concurrent commit."""
    while True:
        version = _get_version(directory, patterns)
        with ExitStack() as stack:
            try:
                files = {name: stack.enter_context((version.source / name).open("rb")) for name in version.files}
            except OSError:
                if version == _get_version(directory, patterns):
                    raise
                continue
            if version == _get_version(directory, patterns):
                for name, file in files.items():
                    with (destination / name).open("wb") as copy:
                        shutil.copyfileobj(file, copy)
                return


def _match_files(directory: Path, patterns: Sequence[str]) -> set[Path]:
    try:
        return {path for pattern in patterns for path in directory.glob(pattern) if not path.is_dir()}
    except FileNotFoundError:  # the journal was deleted during the scan
        return set()


def _prepare_commit(staging: Path, directory: Path) -> None:
    """Sync `staging` to disk, and raise if it could not be committed to `directory`."""
    for path in staging.iterdir():
        target = directory / path.name
        if target.exists() and target.is_dir() != path.is_dir():
            raise FileExistsError(f"{target} exists and is not a {'directory' if path.is_dir() else 'file'}")
        if path.is_dir():
            _prepare_commit(path, target)
        else:
            _sync_file(path)
    _sync_directory(staging)


def _recover_locked_directory(directory: Path) -> None:
    """Apply the journal of the locked `directory`, if any, and delete its staging directory. Idempotent."""
    staging, journal = directory / STAGING, directory / JOURNAL
    if staging.exists():
        shutil.rmtree(staging)
    if journal.exists():
        _sync_directory(directory)
        _apply_journal(journal, directory)
        _sync_directory(directory)
        _retry_file_operation(lambda: journal.rename(staging))  # no reader sees a partly deleted journal
        shutil.rmtree(staging, ignore_errors=True)


def _apply_journal(journal: Path, directory: Path) -> None:
    obsolete = json.loads((journal / OBSOLETE_PATTERNS).read_bytes())
    names = set()
    for path in journal.iterdir():
        if path.is_dir():
            with replace_files(directory / path.name, obsolete) as staging:
                shutil.copytree(path, staging, copy_function=_link_file, dirs_exist_ok=True)
        elif path.name != OBSOLETE_PATTERNS:
            names.add(path.name)
    old_names = names | {path.name for path in _match_files(directory, obsolete)} - {LOCK}
    for name in _sort_entry_points_first(old_names):
        _delete_file(directory / name)
    for name in reversed(_sort_entry_points_first(names)):
        _link_file(journal / name, directory / name)


def _sort_entry_points_first(names: set[str]) -> list[str]:
    return [name for name in ENTRY_POINTS if name in names] + sorted(names.difference(ENTRY_POINTS))


def _link_file(source: str | Path, target: str | Path) -> None:
    try:
        os.link(source, target)
    except OSError:  # FAT and many network file systems have no hard links
        with replace_file(Path(target)) as temporary:
            shutil.copy(source, temporary)
        shutil.copymode(source, target)


def _delete_file(path: Path) -> None:
    _retry_file_operation(lambda: path.unlink(missing_ok=True))


def _delete_stale_files(directory: Path) -> None:
    """Delete the temporary files in `directory` of terminated `replace_file` callers. Active ones are locked."""
    for lock in directory.glob(f".*{LOCK}"):
        with suppress(OSError), _hold_lock(lock, blocking=False):
            lock.with_name(lock.name.removesuffix(LOCK) + STAGING).unlink(missing_ok=True)


@contextmanager
def _hold_lock(path: Path, blocking: bool = True) -> Iterator[None]:
    """Lock `path` exclusively until the block or the process exits. Raise TimeoutError if locked and not `blocking`."""
    import filelock  # a 50 ms import that readers do not need

    with filelock.FileLock(path, blocking=blocking):
        try:
            yield
        finally:
            with suppress(OSError):  # on Windows this fails, and filelock deletes the file on release
                path.unlink()  # a waiter that has opened this inode detects the unlink and retries


def _retry_file_operation(operation: Callable[[], object]) -> None:
    """Retry `operation` on PermissionError: Windows cannot delete or rename a file that a reader has open."""
    deadline = time.monotonic() + SHARING_TIMEOUT_SECONDS
    while True:
        try:
            operation()
            return
        except PermissionError:
            if time.monotonic() >= deadline:
                raise
            time.sleep(0.01)


def _sync_file(path: Path) -> None:
    with path.open("r+b") as file:
        os.fsync(file.fileno())


def _sync_directory(directory: Path) -> None:
    with suppress(OSError):  # Windows and some network file systems cannot sync a directory
        descriptor = os.open(directory, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
