"""Read labelled images from MNIST's idx files, gzipped or not."""

import gzip
import math
import zlib
from pathlib import Path

import numpy as np

from minigpt.errors import MiniGPTError
from minigpt.ops.arrays import Array


def read_idx(file: Path) -> Array:
    """Parse the idx `file`: the bytes 0, 0, 8 (uint8) and ndim, each dimension as big-endian int32, then the values."""
    try:
        contents = file.read_bytes()
        contents = gzip.decompress(contents) if contents.startswith(b"\x1f\x8b") else contents
    except EOFError, gzip.BadGzipFile, zlib.error:
        raise MiniGPTError(f"{file} is a corrupt or truncated gzip file: download it again") from None
    except OSError as error:
        raise MiniGPTError(f"cannot read {file}: {error.strerror}") from None
    if contents[:4] not in (b"\0\0\x08\x01", b"\0\0\x08\x03"):
        raise MiniGPTError(f"{file} is not an idx file of images or labels with uint8 values")
    header_size = 4 + 4 * contents[3]
    shape = [int.from_bytes(contents[i : i + 4], "big") for i in range(4, header_size, 4)]
    if len(contents) != header_size + math.prod(shape):
        raise MiniGPTError(
            f"{file} has {len(contents):,} bytes, but its header specifies {header_size + math.prod(shape):,}"
        )
    if 0 in shape:
        raise MiniGPTError(f"{file} has no values: its shape is {shape}")
    return np.frombuffer(contents, np.uint8, offset=header_size).reshape(shape)


def read_images(paths: list[Path]) -> tuple[Array, Array]:
    """Read images and labels from `paths`: idx files, or directories with MNIST's file names.  -> (N, H, W), (N,)"""
    files = [file for path in paths for file in (_find_idx_files(path) if path.is_dir() else [path])]
    arrays = [read_idx(file) for file in files]
    images, labels = ([array for array in arrays if array.ndim == ndim] for ndim in (3, 1))
    if not images or not labels:
        raise MiniGPTError(
            f"--data has no idx file of {'labels' if images else 'images'}: pass --data once for the images and "
            "once for the labels, or pass their directory"
        )
    counts = [[len(array) for array in group] for group in (images, labels)]
    if counts[0] != counts[1]:
        raise MiniGPTError(f"--data has {counts[0]} images but {counts[1]} labels: the counts must match file by file")
    sizes = sorted({array.shape[1:] for array in images})
    if len(sizes) > 1:
        raise MiniGPTError(f"--data images must all have one size, not {sizes}")
    return np.concatenate(images), np.concatenate(labels)


def _find_idx_files(directory: Path) -> list[Path]:
    """List the idx files in `directory`, deduplicating gzipped and extracted copies to prevent test set leakage."""
    files = (file for file in sorted(directory.glob("[!.]*")) if "ubyte" in file.name.lower() and file.is_file())
    return list({file.name.lower().removesuffix(".gz").replace(".", "-"): file for file in files}.values())
