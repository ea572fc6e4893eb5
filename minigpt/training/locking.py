"""Exclusive locking of a training job's output directory. A directory that contains unrelated files is rejected."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import filelock

from minigpt.errors import MiniGPTError
from minigpt.training.errors import wrap_errors
from minigpt.training.state_file import STATE_PATTERN
from minigpt_weights.atomic import get_current_directory, recover_directory
from minigpt_weights.files import WEIGHTS

LOCK = ".lock"
UNSAVED_MARKER = ".unsaved"  # marks a run with no checkpoint yet, which a new run may overwrite
LOCK_TIMEOUT_SECONDS = 5  # a process that was just killed may still hold the lock


@contextmanager
def lock_output_directory(directory: Path, resume: bool) -> Iterator[None]:
    """Acquire the lock on `directory`, which must be new or empty, or contain a checkpoint if `resume`."""
    error_prefix = f"cannot use {directory} as --out"
    lock = filelock.FileLock(directory / LOCK)  # the operating system releases it if this process dies
    with wrap_errors(error_prefix):
        is_new = not directory.exists()
        if not (directory / LOCK).exists():  # create no lock file in a directory that is rejected anyway
            _validate_directory(directory, resume)
        directory.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire(LOCK_TIMEOUT_SECONDS)
        except filelock.Timeout:
            raise MiniGPTError(f"another process is training in {directory}: choose another --out") from None
    try:
        with wrap_errors(error_prefix):
            recover_directory(directory)
            _validate_directory(directory, resume)  # the previous holder of the lock may have saved a checkpoint
            if not resume:
                (directory / UNSAVED_MARKER).touch()
        yield
    finally:
        with suppress(OSError):
            if {path.name for path in directory.iterdir()} <= {LOCK, UNSAVED_MARKER}:  # rejected before step 1
                (directory / UNSAVED_MARKER).unlink(missing_ok=True)
                (directory / LOCK).unlink()  # fails on Windows, where filelock deletes it on release
        lock.release()
        if is_new:
            with suppress(OSError):  # fails unless it is empty
                directory.rmdir()


def _validate_directory(directory: Path, resume: bool) -> None:
    if directory.exists() and not directory.is_dir():
        raise MiniGPTError(f"{directory} is a file: --out must be a directory")
    current = get_current_directory(directory)
    has_weights = (current / WEIGHTS).exists()
    has_checkpoint = has_weights and any(current.glob(STATE_PATTERN))
    if resume and not has_checkpoint:
        raise MiniGPTError(f"{directory} holds no checkpoint to resume: omit --resume to start a run")
    if has_checkpoint and not resume:
        raise MiniGPTError(f"{directory} already holds a run: continue it with --resume, or choose another --out")
    is_unsaved_run = (directory / UNSAVED_MARKER).exists() and not has_weights
    if not resume and not is_unsaved_run and any(directory.glob("[!.]*")):
        raise MiniGPTError(f"{directory} is not empty: choose another --out")
