"""NVRTC compiles every kernel for the A100 (sm_80) and the H100 (sm_90)."""

import re
import sys
from pathlib import Path

import pytest

import minigpt_kernels
import nvrtc

FILES = sorted(path.name for path in (Path(minigpt_kernels.__file__).parent / "cuda").glob("*.cu"))
REGISTERS_PER_BLOCK = 65536

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the dev extra installs NVRTC on Linux only")


@pytest.mark.parametrize("capability", [80, 90])
@pytest.mark.parametrize("file", FILES)
def test_kernels_compile_within_register_limits(machine, file, capability):
    from minigpt_kernels.cuda import backend, device, launch, sources  # noqa: F401  (backend registers the kernels)

    source, names = sources.read_source(file), launch.KERNELS[file]
    bounds = {name: bound for bound, name in re.findall(r"__global__ void (__launch_bounds__\(.*\) )?(\w+)\(", source)}
    assert {name.partition("<")[0] for name in names} == bounds.keys()
    compiled = nvrtc.compile_cubin(capability, source, names, device.NVRTC_OPTIONS)
    assert compiled.cubin.count(b"\0.text.") >= len(names)  # one ELF section of machine code for each kernel
    assert "warning" not in compiled.log
    for name, (registers, stack_bytes) in compiled.kernels.items():
        assert stack_bytes <= 128, f"{name} uses {stack_bytes} bytes of local memory; the limit is 128"
        if not bounds[name.partition("<")[0]]:  # the emulator checks explicit launch bounds
            assert 1024 * registers <= REGISTERS_PER_BLOCK, (
                f"{name} uses {registers} registers: too many for 1,024 threads"
            )


def test_compile_error_is_reported():
    with pytest.raises(AssertionError, match='identifier "missing" is undefined'):
        nvrtc.compile_cubin(90, "__global__ void invalid(int* x) { *x = missing; }", ["invalid"], ())
