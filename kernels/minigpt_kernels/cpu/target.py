"""The compilation target: its vector width, register count and dot-product instructions, and the derived tile sizes."""

import ctypes
import sys
from typing import NamedTuple

from llvmlite.binding import get_process_triple

from minigpt_kernels.cpu.numba_adapter import initialise_codegen

ARM_MACHINES = "arm64", "aarch64"
AT_HWCAP, HWCAP_ASIMDDP = 16, 1 << 20  # Linux's auxiliary vector entry for CPU features, and its dot-product bit


class Target(NamedTuple):
    name: str
    lanes: int  # float32 values in a vector register
    registers: int
    bfloat16_dot: str | None = None  # LLVM intrinsic that accumulates two bfloat16 products per lane
    int8_dot: str | None = None  # accumulates four int8 products per lane
    byte_pair_dot: str | None = None  # sums two byte products into each 16-bit half of a lane
    pause: str | None = None  # spin-wait hint

    @property
    def tile_vector_count(self) -> int:
        """Return the tile width in vectors, such that 6 rows of accumulators occupy 3/4 of the registers."""
        return self.registers // 8


def describe_target(machine: str, features: str) -> Target:
    """Select the Target for the architecture `machine` and the LLVM feature string `features`."""
    enabled = {feature[1:] for feature in features.split(",") if feature.startswith("+")}
    if machine in ARM_MACHINES:
        return Target("NEON", 4, 32, int8_dot="llvm.aarch64.neon.sdot.v4i32.v16i8" if "dotprod" in enabled else None)
    pause = "llvm.x86.sse2.pause" if machine == "x86_64" else None
    if {"avx512f", "avx512bw", "avx512dq", "avx512vl"} <= enabled:
        bfloat16_dot = "llvm.x86.avx512bf16.dpbf16ps.512" if "avx512bf16" in enabled else None
        int8_dot = "llvm.x86.avx512.vpdpbusd.512" if "avx512vnni" in enabled else None
        return Target("AVX-512", 16, 32, bfloat16_dot, int8_dot, "llvm.x86.avx512.pmaddubs.w.512", pause)
    if {"avx2", "fma"} <= enabled:
        int8_dot = "llvm.x86.avx512.vpdpbusd.256" if "avxvnni" in enabled else None
        return Target("AVX2", 8, 16, None, int8_dot, "llvm.x86.avx2.pmadd.ub.sw", pause)
    return Target("generic", 4, 16, pause=pause)


def detect_extra_features(machine: str, platform: str) -> list[str]:
    """Return the host's features that LLVM does not detect: Arm's dot-product instruction."""
    if machine in ARM_MACHINES and platform == "darwin":
        return ["+dotprod"]  # every Arm Mac has it, from the M1 on
    if machine in ARM_MACHINES and platform == "linux":
        getauxval = ctypes.CDLL(None).getauxval
        getauxval.argtypes, getauxval.restype = [ctypes.c_ulong], ctypes.c_ulong
        return ["+dotprod"] if getauxval(AT_HWCAP) & HWCAP_ASIMDDP else []
    return []


# NUMBA_CPU_NAME and NUMBA_CPU_FEATURES take precedence, so they can select an older processor.
_machine = get_process_triple().partition("-")[0]
TARGET = describe_target(_machine, initialise_codegen(detect_extra_features(_machine, sys.platform)))
LANES = TARGET.lanes
TILE_ROWS = 6  # rows of the micro-kernel's register tile (MR in BLIS)
PANEL_WIDTH = LANES * TARGET.tile_vector_count  # columns of the tile, and of a packed panel of B (NR in BLIS)
BLOCK_WIDTH = 64  # columns of B that are multiplied while one tile's rows of A stay in the L1 cache
LINE_WORDS = 16  # 4-byte words in a cache line
