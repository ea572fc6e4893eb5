"""Reads a UTF-8 file in chunks, with a diagnostic error for any other encoding or format."""

import codecs
from collections.abc import Iterator
from pathlib import Path

from minigpt.errors import MiniGPTError
from minigpt.training.errors import wrap_errors

CHUNK_CHARACTERS = 2**20
EXPECTED_FORMATS = "expected UTF-8 text, or a nanoGPT or llm.c token file named *.bin"
SIGNATURES = {
    b"\x1f\x8b\x08": "a gzip archive",
    b"\x28\xb5\x2f\xfd": "a Zstandard archive",
    b"\xfd7zXZ\x00": "an xz archive",
    b"PK\x03\x04": "a ZIP archive, such as a .docx document or a PyTorch checkpoint",
    b"%PDF-": "a PDF document",
    b"PAR1": "a Parquet table",
    b"\x93NUMPY": "a NumPy array",
    b"GGUF": "a GGUF model",
}


def read_text_chunks(path: Path) -> Iterator[str]:
    """Yield the text of `path` in chunks, with the byte-order mark removed and line endings normalised to LF."""
    with wrap_errors(f"cannot read {path}"):
        try:
            with path.open(encoding="utf-8-sig") as file:
                while chunk := file.read(CHUNK_CHARACTERS):
                    if "\0" in chunk:  # UTF-16 and binary files can be valid UTF-8
                        raise UnicodeError
                    yield chunk
        except UnicodeError as error:
            with path.open("rb") as binary_file:
                prefix = binary_file.read(CHUNK_CHARACTERS)
            reject_binary_format(path, prefix)
            has_nul = b"\0" in prefix or not isinstance(error, UnicodeDecodeError)
            if has_nul and not prefix.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
                message = f"{path} contains NUL bytes, so it is a binary file or UTF-16: {EXPECTED_FORMATS}"
            else:
                message = f"{path} is not UTF-8 text: save it again with the encoding UTF-8"
            raise MiniGPTError(message) from None


def reject_binary_format(path: Path, prefix: bytes) -> None:
    """Raise if `prefix`, the first bytes of `path`, has the signature of a common binary format."""
    for signature, description in SIGNATURES.items():
        if prefix.startswith(signature):
            raise MiniGPTError(f"{path} is {description}: {EXPECTED_FORMATS}") from None
