"""A GPU emulator for tests, which runs the product's launchers and .cu files unchanged on a CPU.

gpu.h executes kernels, and kernels.py builds and launches them. memory.py implements device memory, and libraries.py
fakes the parts of CuPy and cuBLAS that minigpt_kernels/cuda/device.py calls.
"""

import shutil
import sys
from contextlib import contextmanager

import minigpt.backend
import minigpt_kernels
from emulator import libraries


def get_skip_reason():
    """Return the reason why the emulator cannot run here, or None."""
    return None if sys.platform == "linux" and shutil.which("g++") else "the GPU emulator needs Linux and g++"


@contextmanager
def install_emulator():
    """Run the cupy backend on a new emulated machine, and yield that machine."""

    def unload_modules():
        minigpt.backend._passes_gpu_self_check.cache_clear()
        roots = ("cupy", "nvmath", "minigpt_kernels.cuda")
        names = [name for name in sys.modules if any(f"{name}.".startswith(f"{root}.") for root in roots)]
        return {name: sys.modules.pop(name) for name in names}, vars(minigpt_kernels).pop("cuda", None)

    machine, (modules, package) = libraries.Machine(), unload_modules()
    sys.modules.update(libraries.create_modules(machine))
    try:
        yield machine
    finally:
        unload_modules()
        sys.modules.update(modules)
        if package:
            minigpt_kernels.cuda = package
