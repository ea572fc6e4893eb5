"""A kernel that does not compile raises one MiniGPTError line, with the cause and the alternative backend."""

import numpy as np
import pytest

import minigpt
from minigpt_kernels.cpu import gelu
from minigpt_kernels.cpu.jit import jit_function, jit_inline
from minigpt_kernels.cpu.launch import Kernel
from minigpt_kernels.cpu.pointers import Floats


@jit_inline
def use_float_index(x):
    return x[0.5]


def run_mistyped_kernel(task: int, scratch: Floats, out: Floats, inputs: Floats, size: int) -> None:
    out[0] = use_float_index(inputs)


def import_unsupported_module(x):
    import os

    return os


@pytest.fixture
def broken_gelu(monkeypatch):
    monkeypatch.setattr(gelu, "_gelu", Kernel(run_mistyped_kernel))


def test_the_error_names_the_kernel_and_the_innermost_cause(broken_gelu):
    with pytest.raises(minigpt.MiniGPTError) as raised:
        minigpt.get_backend("numba").gelu(np.ones(4, np.float32))
    (line,) = str(raised.value).splitlines()
    assert "run_mistyped_kernel" in line
    assert "getitem(pointer(float32), float64)" in line
    assert "--backend numpy" in line
    assert len(line) < 400


@pytest.mark.parametrize(("function", "cause"), [(use_float_index, "getitem"), (import_unsupported_module, "IMPORT")])
def test_jit_function_raises_one_line_error(function, cause):
    minigpt.get_backend("numba")
    with pytest.raises(minigpt.MiniGPTError, match=f"{function.__name__} .*{cause}.*--backend numpy") as raised:
        jit_function(function)(np.ones(4))
    assert len(str(raised.value).splitlines()) == 1


def test_the_command_line_prints_one_error_line(broken_gelu, cli, tiny_directory):
    outcome = cli("generate", "abc", "--model", tiny_directory, "--backend", "numba", "--max-tokens", 2)
    assert outcome.code == 1
    assert outcome.err.splitlines()[-1].startswith("error: Numba cannot compile the kernel")
    assert "--backend numpy" in outcome.err.splitlines()[-1]
