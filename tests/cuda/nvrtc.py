"""Bindings for NVRTC, which compiles without a GPU. Calling it through ctypes means that the tests do not need CuPy."""

import ctypes
import functools
import importlib.metadata
import re
from typing import NamedTuple

WHEELS = ("nvidia-cuda-nvrtc", "nvidia-cuda-nvrtc-cu12")
CUPY_OPTIONS = ("-ftz=true", "--device-as-default-execution-space")  # see cupy/cuda/compiler.py
PTXAS_REPORT = re.compile(r"entry function '(\w+)'.*?(\d+) bytes stack frame.*?Used (\d+) registers", re.DOTALL)


class ResourceUsage(NamedTuple):
    registers: int  # per thread
    stack_bytes: int  # local memory, including register spills


class CompilationResult(NamedTuple):
    cubin: bytes
    log: str
    kernels: dict[str, ResourceUsage]


@functools.cache
def load_library():
    """Load CUDA 13's NVRTC if it is installed, as CuPy would, and otherwise the version in the `dev` extra."""
    wheels = [wheel for name in WHEELS for wheel in importlib.metadata.distributions(name=name)]
    if not wheels:
        raise ModuleNotFoundError('NVRTC is missing: run `pip install -e ".[dev]"`')
    files = wheels[0].files
    builtins, compiler = (
        next(file.locate() for file in files if file.name.startswith(f"{name}.so"))
        for name in ("libnvrtc-builtins", "libnvrtc")
    )
    ctypes.CDLL(builtins)  # NVRTC loads this by name, so it must be loaded already
    return ctypes.CDLL(compiler)


def compile_cubin(capability, source, names, options):
    """Return the cubin of the kernels `names` in `source` for `capability`, and each one's ptxas resource usage."""
    nvrtc, program = load_library(), ctypes.c_void_p()
    options = [*options, *CUPY_OPTIONS, f"-arch=sm_{capability}", "--ptxas-options=-v", "--no-cache"]

    def get_output(output_name):
        size = ctypes.c_size_t()
        getattr(nvrtc, f"nvrtcGet{output_name}Size")(program, ctypes.byref(size))
        buffer = ctypes.create_string_buffer(size.value)
        getattr(nvrtc, f"nvrtcGet{output_name}")(program, buffer)
        return buffer.raw

    def get_mangled_name(name):
        lowered_name = ctypes.c_char_p()
        assert nvrtc.nvrtcGetLoweredName(program, name.encode(), ctypes.byref(lowered_name)) == 0
        return lowered_name.value.decode()

    assert nvrtc.nvrtcCreateProgram(ctypes.byref(program), source.encode(), b"kernels.cu", 0, None, None) == 0
    try:
        for name in names:
            nvrtc.nvrtcAddNameExpression(program, name.encode())
        encoded = (ctypes.c_char_p * len(options))(*map(str.encode, options))
        status, log = nvrtc.nvrtcCompileProgram(program, len(options), encoded), get_output("ProgramLog").decode()
        assert status == 0, log
        reports = {
            name: ResourceUsage(int(registers), int(stack)) for name, stack, registers in PTXAS_REPORT.findall(log)
        }
        return CompilationResult(get_output("CUBIN"), log, {name: reports[get_mangled_name(name)] for name in names})
    finally:
        nvrtc.nvrtcDestroyProgram(ctypes.byref(program))
