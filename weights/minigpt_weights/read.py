"""Read safetensors files into arrays that the caller has allocated.

A safetensors file is 8 bytes of header length, a JSON header with each tensor's type, shape and byte range, and the
bytes. The library validates that layout. The bytes are then read directly into the destination, because its reader
would create two extra copies of a tensor: the mapped pages and a new array.
"""

import json
import math
import re
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from minigpt_weights.files import CONFIG, WeightsError, format_error_message, list_weight_files

EMBEDDING, LM_HEAD = "wte.weight", "lm_head.weight"
CAUSAL_MASK = re.compile(r"h\.\d+\.attn\.(masked_)?bias")  # old checkpoints store it, but it is not a parameter
DTYPES = {"F64": "<f8", "F32": "<f4", "F16": "<f2", "BF16": "bfloat16"}
VALUES_PER_CHUNK = 1 << 18
READER_THREAD_COUNT = 4  # the OS zeroing new pages dominates the time, and runs in parallel across threads


class StoredTensor(NamedTuple):
    """The location, shape and dtype of one tensor in a safetensors file."""

    path: Path
    offset: int
    shape: tuple[int, ...]
    dtype_name: str

    @property
    def dtype(self) -> np.dtype[Any]:
        if self.dtype_name == "BF16":
            import ml_dtypes  # noqa: F401  (registers the dtype with NumPy)
        return np.dtype(DTYPES[self.dtype_name])


def read_tensors(folder: str | Path, into: dict[str, NDArray[Any]]) -> None:
    """Fill every array of `into`, keyed by checkpoint name. `folder` must contain exactly those tensors."""
    stored = _find_tensors(Path(folder), {name: array.shape for name, array in into.items()})
    with ThreadPoolExecutor(READER_THREAD_COUNT) as pool:
        list(pool.map(_read_tensor, map(into.__getitem__, stored), stored.values()))


def validate_tensors(directory: str | Path, shapes: dict[str, tuple[int, ...]] | None = None) -> None:
    """Validate the tensors in `directory` against `shapes` like `read_tensors`. If None, validate only the headers."""
    if shapes is None:
        _index_tensors(Path(directory))
    else:
        _find_tensors(Path(directory), shapes)


def _find_tensors(directory: Path, shapes: dict[str, tuple[int, ...]]) -> dict[str, StoredTensor]:
    stored = _index_tensors(directory)
    head = None if LM_HEAD in shapes else stored.pop(LM_HEAD, None)
    if head and EMBEDDING not in stored:  # the two are tied, and some writers keep this name for the pair
        stored[EMBEDDING], head = head, None
    _validate_names_and_shapes(directory, stored, shapes)
    if head and not _are_tensors_equal(stored[EMBEDDING], head):
        raise WeightsError(f"{head.path}: {LM_HEAD} differs from {EMBEDDING}, and an untied head is not supported")
    return stored


def _index_tensors(directory: Path) -> dict[str, StoredTensor]:
    stored: dict[str, StoredTensor] = {}
    for path in list_weight_files(directory):
        header, data_start = _read_header(path)
        for full_name, entry in header.items():
            name = full_name.removeprefix("transformer.")
            if name == "__metadata__" or CAUSAL_MASK.fullmatch(name):
                continue
            if name in stored:
                raise WeightsError(f"{path}: tensor {name!r} is stored twice")
            if entry["dtype"] not in DTYPES:
                raise WeightsError(f"{path}: tensor {name!r} is {entry['dtype']}, not one of {', '.join(DTYPES)}")
            stored[name] = StoredTensor(
                path, data_start + entry["data_offsets"][0], tuple(entry["shape"]), entry["dtype"]
            )
    return stored


def _read_header(path: Path) -> tuple[dict[str, Any], int]:
    try:
        with path.open("rb") as file, safe_open(path, framework="numpy"):
            length = int.from_bytes(file.read(8), "little")
            return json.loads(file.read(length)), 8 + length
    except OSError as error:
        raise WeightsError(f"cannot read {path}: {format_error_message(error)}") from error
    except SafetensorError as error:
        raise WeightsError(
            f"{path} is truncated or corrupt: copy or download it again ({format_error_message(error)})"
        ) from error


def _validate_names_and_shapes(
    directory: Path, stored: dict[str, StoredTensor], shapes: dict[str, tuple[int, ...]]
) -> None:
    for problem, names in (("missing", shapes.keys() - stored.keys()), ("unexpected", stored.keys() - shapes.keys())):
        if names:
            others = f" and {len(names) - 1} more" if len(names) > 1 else ""
            raise WeightsError(
                f"{directory}: {problem} tensor {min(names)!r}{others}, for the model that {CONFIG} specifies"
            )
    for name, tensor in stored.items():
        if tensor.shape != shapes[name]:
            raise WeightsError(f"{tensor.path}: {name} has shape {tensor.shape}, but {CONFIG} specifies {shapes[name]}")


def _read_tensor(array: NDArray[Any], tensor: StoredTensor) -> None:
    if array.dtype == tensor.dtype and array.flags.c_contiguous:
        _read_into_array(array, tensor.path, tensor.offset)
    else:
        for rows, chunk in _read_chunks(tensor):
            np.atleast_1d(array)[rows] = chunk


def _are_tensors_equal(first: StoredTensor, second: StoredTensor) -> bool:
    return first.shape == second.shape and all(
        np.array_equal(first_rows, second_rows)
        for (_, first_rows), (_, second_rows) in zip(_read_chunks(first), _read_chunks(second), strict=True)
    )


def _read_chunks(tensor: StoredTensor) -> Iterator[tuple[slice, NDArray[Any]]]:
    """Yield `tensor` in its stored dtype, in chunks of rows with about VALUES_PER_CHUNK values."""
    row_count, *row_shape = tensor.shape or (1,)
    row_size = math.prod(row_shape)
    rows_per_chunk = max(1, VALUES_PER_CHUNK // max(1, row_size))
    for start in range(0, row_count, rows_per_chunk):
        chunk = np.empty((min(rows_per_chunk, row_count - start), *row_shape), tensor.dtype)
        _read_into_array(chunk, tensor.path, tensor.offset + start * row_size * chunk.itemsize)
        yield slice(start, start + rows_per_chunk), chunk


def _read_into_array(array: NDArray[Any], path: Path, offset: int) -> None:
    try:
        with path.open("rb") as file:
            file.seek(offset)
            byte_count = file.readinto(array.reshape(-1).view(np.uint8).data)
    except OSError as error:
        raise WeightsError(f"cannot read {path}: {format_error_message(error)}") from error
    if byte_count != array.nbytes:
        raise WeightsError(f"{path} was truncated while it was being read")
