"""No kernel mixes signed and unsigned 64-bit integers, which Numba unifies as float64."""

import ast
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from minigpt_kernels import cpu

DECORATORS = {"Kernel", "Routine", "jit_function", "jit_inline"}


@pytest.fixture(scope="module")
def errors_by_function(tmp_path_factory):
    environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path_factory.mktemp("cache")), "NUMBA_OPT": "0"}
    script = Path(__file__).with_name("inspect_typed_ir.py")
    process = subprocess.run([sys.executable, script], env=environment, capture_output=True, encoding="utf-8")
    assert process.returncode == 0, process.stderr
    return json.loads(process.stdout)


def test_kernels_have_no_uint64_or_integer_to_float_promotion(errors_by_function):
    kernel_errors = {name: errors for name, errors in errors_by_function.items() if name.startswith(cpu.__name__)}
    assert {name: errors for name, errors in kernel_errors.items() if errors} == {}


def test_every_compiled_function_is_inspected(errors_by_function):
    defined_names = {
        f"{cpu.__name__}.{path.stem}.{node.name}"
        for path in Path(cpu.__file__).parent.glob("*.py")
        for node in ast.walk(ast.parse(path.read_bytes()))
        if isinstance(node, ast.FunctionDef) and DECORATORS & set(map(ast.unparse, node.decorator_list))
    }
    assert len(defined_names) > 50
    assert defined_names - set(errors_by_function) == set()


@pytest.mark.parametrize(
    ("function_name", "expected_error"),
    [("add_unsigned_bytes", "uint64"), ("unify_integer_with_float", "an integer became float64")],
)
def test_an_injected_error_is_detected(errors_by_function, function_name, expected_error):
    assert expected_error in " ".join(errors_by_function[f"__main__.{function_name}"])
