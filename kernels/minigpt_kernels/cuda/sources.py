"""Read the .cu files, and parse each kernel's signature."""

import functools
import re
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

C_TYPES: dict[str, type[np.number[Any]]] = {
    "float": np.float32,
    "double": np.float64,
    "int": np.int32,
    "i64": np.int64,
    "u64": np.uint64,
    "u8": np.uint8,
    "bf16": np.uint16,
}


class Parameter(NamedTuple):
    dtype: type[np.number[Any]]
    is_pointer: bool
    is_const: bool


@functools.cache
def read_source(file: str) -> str:
    """Return the source of `file` with its includes expanded, so that a header change invalidates CuPy's cache."""
    text = Path(__file__).with_name(file).read_text(encoding="utf-8")
    return re.sub(r'^#include "(.+)"$', lambda include: read_source(include[1]), text, flags=re.MULTILINE)


def parse_parameters(file: str, kernel: str) -> dict[str, Parameter]:
    """Return the parameters of `kernel` in `file`, such as "attention<bf16>", by name in declaration order."""
    name, *template_arguments = re.findall(r"\w+", kernel)
    signature = rf"(?:template <(.*)>\n)?__global__ void (?:__launch_bounds__\(.*\) )?{name}\(([^)]*)\)"
    ((template, declarations),) = re.findall(signature, read_source(file))
    substitutions = dict(zip(re.findall(r"\w+ (\w+)", template), template_arguments, strict=True))
    return {
        parameter: Parameter(C_TYPES[substitutions.get(c_type, c_type)], bool(star), bool(const))
        for const, c_type, star, parameter in re.findall(r"(const )?(\w+)(\*?) (\w+)", declarations)
    }
