"""Build a .cu file with g++, and launch its kernels as CuPy's RawModule and RawKernel would."""

import ctypes
import functools
import hashlib
import os
import re
import struct
import subprocess
import threading
from pathlib import Path

import numpy as np

from emulator.memory import DeviceError, ndarray

HEADER = Path(__file__).with_name("gpu.h")
BUILD_DIRECTORY = Path(__file__).parents[3] / ".pytest_cache" / "emulator"
FLAGS = "-std=c++17 -O1 -w -shared -fPIC -U_FORTIFY_SOURCE -fno-strict-aliasing -fno-gnu-unique -fno-exceptions"
SANITIZER_FLAGS = "-fsanitize=alignment,bounds"
LINKER_FLAGS = "-Wl,-Bsymbolic -nodefaultlibs -lm -lc"  # gpu.h defines the sanitizer's handlers
SHARED_DECLARATION = re.compile(r"__shared__ ([^;]+?) (\w+)((?:\[[^;]+\])?);")
POISONED_DECLARATION = (
    r"static \1 \2\3; static long \2_block; emulator::poison_shared_memory(&\2, sizeof \2, \2_block);"
)
TYPE_CODES = {np.float32: "f", np.float64: "d", np.int32: "i", np.int64: "q", np.uint64: "Q", float: "d", int: "q"}

_launch_lock = threading.Lock()


@functools.cache
def build_library(source, names):
    text = HEADER.read_text(encoding="utf-8") + SHARED_DECLARATION.sub(POISONED_DECLARATION, source)
    for index, name in enumerate(names):
        text += f'extern "C" const char* launch{index}(char* c, char* a, unsigned* s) '
        text += f"{{ return emulator::launch_grid({name}, c, a, s); }}\n"
        text += f'extern "C" int get_max_threads{index}() {{ return {_parse_max_threads(source, name)}; }}\n'
    path = BUILD_DIRECTORY / f"{hashlib.sha256((FLAGS + SANITIZER_FLAGS + text).encode()).hexdigest()[:20]}.so"
    if not path.exists():
        BUILD_DIRECTORY.mkdir(parents=True, exist_ok=True)
        temporary_path = path.with_suffix(f".{os.getpid()}")
        command = [
            "g++",
            *FLAGS.split(),
            SANITIZER_FLAGS,
            "-x",
            "c++",
            "-",
            *LINKER_FLAGS.split(),
            "-o",
            temporary_path,
        ]
        result = subprocess.run(command, input=text, capture_output=True, encoding="utf-8")
        assert result.returncode == 0, result.stderr
        temporary_path.replace(path)
    return ctypes.CDLL(str(path))


def _parse_max_threads(source, name):
    """Return the thread limit in the __launch_bounds__ of kernel `name` in `source`, as a C++ expression."""
    kernel, *template_arguments = re.findall(r"\w+", name)
    bound = re.search(rf"__launch_bounds__\(([^,)]+).*\) {kernel}\(", source)
    return bound[1].replace("<T>", f"<{''.join(template_arguments[:1])}>") if bound else 1024


class RawModule:
    def __init__(self, machine, *, code, options, name_expressions):
        assert isinstance(options, tuple)
        machine.check_capture_inactive("loading a module")
        self.machine, self.names = machine, name_expressions
        self.library = build_library(machine.mutate_source(code), name_expressions)

    def get_function(self, name):
        index = self.names.index(name)
        entry = self.library[f"launch{index}"]
        entry.restype = ctypes.c_char_p
        return functools.partial(launch_kernel, self.machine, name, entry, self.library[f"get_max_threads{index}"]())


def launch_kernel(machine, name, entry, max_threads, grid, block, arguments):
    (blocks_x, blocks_y), (threads,) = (*grid, 1)[:2], block
    if not (0 < blocks_x < 2**31 and 0 < blocks_y < 2**16 and 0 < threads <= 1024 and threads % 32 == 0):
        raise DeviceError(f"{name} cannot be launched with {grid} blocks of {threads} threads")
    if threads > max_threads:
        raise DeviceError(f"{name} was launched with {threads} threads, but its launch bounds allow {max_threads}")
    codes, slots, allocations_in_use = "", b"", []
    for value in arguments:
        if isinstance(value, ndarray):
            allocations_in_use.append(value.allocation.check_device(machine.device_id))
        code, number = ("P", value.data.ptr) if isinstance(value, ndarray) else (TYPE_CODES[type(value)], value)
        codes += "0" if code == "Q" and number == 0 else code  # a uint64 of 0 may be a null pointer
        slots += struct.pack(code, number).ljust(8, b"\0")

    def run_grid(allocations):
        with _launch_lock:
            machine.launched_kernels.append(name)
            shape = (ctypes.c_uint * 4)(blocks_x, blocks_y, threads, machine.toggle_order())
            if error_message := entry(codes.encode(), slots, shape):
                raise DeviceError(f"{name}: {error_message.decode()}")
        for allocation in allocations:
            allocation.check_guards(name)

    machine.enqueue_work(run_grid, allocations_in_use)
