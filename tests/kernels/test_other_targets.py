"""Cross-compile the vector kernels for targets that the host cannot run, and check the selected instructions."""

import subprocess
import sys

import pytest

SCRIPT = """
import sys
from llvmlite import binding, ir
from minigpt_kernels.cpu import target

machine, triple, features = sys.argv[1:]
target.TARGET = target.describe_target(machine, features)
target.LANES = target.TARGET.lanes
target.PANEL_WIDTH = target.LANES * target.TARGET.tile_vector_count

from numba.core.codegen import CPUCodeLibrary
from minigpt_kernels.cpu import cache, gelu, macrokernel, panel_packing, precision

binding.initialize_all_targets()
binding.initialize_all_asmprinters()
target_machine = binding.Target.from_triple(triple).create_target_machine(features=features, opt=1)
add_ir_module = CPUCodeLibrary.add_ir_module


def cross_compile_module(library, module):
    \"\"\"Compile `module` for `triple`, and pass only empty functions to the host's code generator.\"\"\"
    if "x float>" in str(module):
        module.triple, host_triple = triple, module.triple
        parsed = binding.parse_assembly(str(module))
        parsed.data_layout = str(target_machine.target_data)
        print(target_machine.emit_assembly(parsed))
        module.triple = host_triple
        for function in module.functions:
            if function.blocks:
                function.blocks.clear()
                ir.IRBuilder(function.append_basic_block()).unreachable()
    add_ir_module(library, module)


CPUCodeLibrary.add_ir_module = cross_compile_module
cache.FunctionStorage.read_entry = cache.FunctionStorage.write_entry = lambda *arguments: None
routines = panel_packing.pack_panel, gelu._gelu, precision._quantise_activations
for routine in (*macrokernel.MACROKERNELS.values(), *routines):
    routine.address
"""
AVX512 = "+avx512f,+avx512bw,+avx512dq,+avx512vl,+avx512vnni,+avx512bf16"


@pytest.mark.parametrize(
    ("machine", "triple", "features", "expected_instructions"),
    [
        ("aarch64", "aarch64-unknown-linux-gnu", "+neon,+dotprod", ["fmla", "sdot"]),
        ("x86_64", "x86_64-unknown-linux-gnu", AVX512, ["zmm", "vpdpbusd", "vdpbf16ps"]),
    ],
    ids=["AArch64", "AVX-512"],
)
def test_cross_compilation_selects_expected_instructions(machine, triple, features, expected_instructions):
    process = subprocess.run([sys.executable, "-c", SCRIPT, machine, triple, features], capture_output=True, text=True)
    assert process.returncode == 0, process.stderr[-2000:]
    assert [name for name in expected_instructions if name not in process.stdout] == []
