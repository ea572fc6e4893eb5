"""Fetch a model from the Hugging Face Hub, downloading only files missing from the local cache.

The cache is read through its documented layout. The client's `try_to_load_from_cache` would add an import of about
0.15 s to every command.
"""

import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from minigpt_weights.config import read_config
from minigpt_weights.files import (
    CONFIG,
    METADATA_FILES,
    SHARD_INDEX,
    VOCABULARY_FILES,
    WEIGHTS,
    WeightsError,
    format_error_message,
    read_shard_names,
)

log = logging.getLogger("minigpt.hub")

MAX_TIMEOUT_SECONDS = (2**31 - 1) // 1000  # poll() takes milliseconds as a 32-bit integer
CACHED_MODEL_TIMEOUT_SECONDS = 5  # for reaching the hub when the cached files are enough to load the model


def get_repository_cache(repository: str) -> Path:
    from huggingface_hub import constants

    return Path(constants.HF_HUB_CACHE, "models--" + repository.replace("/", "--"))


def fetch_snapshot(repository: str, weights: bool, warn_if_unverified: bool = True) -> Path:
    """Fetch the config, tokenizer and, if `weights`, the weights of `repository`. Return their cache directory."""
    snapshot = _Snapshot(repository)
    if weights:
        read_config(snapshot.directory)  # reject another architecture before fetching its weights
    is_loadable = snapshot.has_vocabulary() and (not weights or snapshot.has_weights())
    # The files that decide `is_loadable` come last, so an interrupted download is not treated as complete.
    names = [name for name in METADATA_FILES + VOCABULARY_FILES if not snapshot.is_snapshot_resolved(name)]
    try:
        if is_loadable and names:
            snapshot.check_connection(CACHED_MODEL_TIMEOUT_SECONDS)
        for name in names:
            snapshot.fetch_file(name)
    except WeightsError as error:
        if not is_loadable:
            raise
        unverified = ", ".join(
            name for name in names if name in METADATA_FILES and not snapshot.is_snapshot_resolved(name)
        )
        if unverified and warn_if_unverified:
            log.warning(
                "using the cached files of %s, without checking the hub for %s: %s", repository, unverified, error
            )
    if weights:
        snapshot.fetch_weights()
    return snapshot.directory


class _Snapshot:
    """One commit of a repository: the cached one if its config.json is cached, or else the newest."""

    def __init__(self, repository: str) -> None:
        self.repository, self._is_connected = repository, False
        cache = get_repository_cache(repository)
        reference = cache / "refs" / "main"
        commit = reference.read_text(encoding="utf-8").strip() if reference.is_file() else ""
        self.directory = cache / "snapshots" / commit
        if not self._is_file_cached(CONFIG):
            config = _download_file(repository, CONFIG, commit=None)
            if config is None:
                raise WeightsError(f"{repository} is not a directory, and the hub has no {CONFIG} for it")
            self.directory, self._is_connected = config.parent, True
        self._absent_markers = cache / ".no_exist" / self.directory.name

    def is_snapshot_resolved(self, name: str) -> bool:
        """Return whether the cache contains the file `name`, or records that the repository has no such file."""
        return self._is_file_cached(name) or (self._absent_markers / name).is_file()

    def has_vocabulary(self) -> bool:
        return (
            self._is_file_cached("tokenizer.json")
            or (self._is_file_cached("vocab.json") and self._is_file_cached("merges.txt"))
            or all(map(self.is_snapshot_resolved, VOCABULARY_FILES))
        )

    def has_weights(self) -> bool:
        if self._is_file_cached(WEIGHTS):
            return True
        return self._is_file_cached(SHARD_INDEX) and all(
            map(self._is_file_cached, read_shard_names(self.directory / SHARD_INDEX))
        )

    def check_connection(self, timeout: float | None = None) -> None:
        """Raise unless the hub serves this commit within `timeout`. Unlike a download, this request is not retried."""
        from huggingface_hub import constants, get_hf_file_metadata, hf_hub_url

        with _wrap_client_errors(self.repository, CONFIG):
            url = hf_hub_url(self.repository, CONFIG, revision=self.directory.name)
            get_hf_file_metadata(url, timeout=timeout or constants.HF_HUB_ETAG_TIMEOUT)
        self._is_connected = True

    def fetch_file(self, name: str) -> bool:
        """Download the file `name` unless it is cached, and return whether the repository has it."""
        if not self.is_snapshot_resolved(name) and _download_file(self.repository, name, self.directory.name) is None:
            if not self._is_connected:  # a proxy may return 404 for every URL
                self.check_connection()
            with suppress(OSError):  # the client writes no marker for a mirror's plain 404
                self._absent_markers.mkdir(parents=True, exist_ok=True)
                (self._absent_markers / name).touch()
        return self._is_file_cached(name)

    def fetch_weights(self) -> None:
        if self.has_weights() or self.fetch_file(WEIGHTS):
            return
        if not self.fetch_file(SHARD_INDEX):
            raise WeightsError(
                f"{self.repository} has no {WEIGHTS}, and pickled weights can run code when read: if you trust them, "
                "load the model with transformers and call save_pretrained()"
            )
        for shard in read_shard_names(self.directory / SHARD_INDEX):
            if not self.fetch_file(shard):
                raise WeightsError(f"{self.repository} lacks {shard}, which its {SHARD_INDEX} lists")

    def _is_file_cached(self, name: str) -> bool:
        return (self.directory / name).is_file()  # the client links a file here only after its download completes


def _download_file(repository: str, name: str, commit: str | None) -> Path | None:
    """Download the file `name` from `repository` at `commit`, with a progress bar. Return None if it does not exist."""
    from huggingface_hub import errors, hf_hub_download

    with _wrap_client_errors(repository, name):
        try:
            return Path(hf_hub_download(repository, name, revision=commit))
        except errors.LocalEntryNotFoundError as error:
            cause = error.__cause__
            if isinstance(cause, errors.HfHubHTTPError) and cause.response.status_code == 404:
                return None  # a mirror's 404 lacks the X-Error-Code header
            raise
        except errors.EntryNotFoundError:
            return None


@contextmanager
def _wrap_client_errors(repository: str, name: str) -> Iterator[None]:
    """Clamp the client's timeouts to MAX_TIMEOUT_SECONDS, and re-raise a request failure as a WeightsError."""
    from huggingface_hub import constants, errors

    # These come from the environment, and the client prefers them to its functions' arguments.
    constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, MAX_TIMEOUT_SECONDS)
    constants.HF_HUB_DOWNLOAD_TIMEOUT = min(constants.HF_HUB_DOWNLOAD_TIMEOUT, MAX_TIMEOUT_SECONDS)
    try:
        yield
    except errors.OfflineModeIsEnabled as error:
        raise WeightsError("HF_HUB_OFFLINE is set") from error
    except errors.LocalEntryNotFoundError as error:
        cause = format_error_message(error.__cause__) if isinstance(error.__cause__, Exception) else "offline"
        raise WeightsError(
            f"{repository} is not a directory, and its {name} cannot be fetched from the hub ({cause})"
        ) from error
    except errors.RepositoryNotFoundError as error:
        raise WeightsError(
            f"{repository} is neither a directory nor a model on the hub that you have access to"
        ) from error
    except Exception as error:  # the client propagates the errors of its HTTP library, which varies by version
        raise WeightsError(
            f"fetching {name} of {repository} failed ({format_error_message(error)}): run again to finish"
        ) from error
