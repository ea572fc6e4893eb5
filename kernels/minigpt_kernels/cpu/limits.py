"""Measure the two limits of the roofline model on this machine: memory bandwidth and peak arithmetic throughput."""

import functools
import time
from collections.abc import Callable
from typing import Any

from numba import types

from minigpt.ops.arrays import Array
from minigpt_kernels.cpu import threads
from minigpt_kernels.cpu.launch import Kernel
from minigpt_kernels.cpu.memory import zeros
from minigpt_kernels.cpu.microkernel import FORMATS, PAIRS_IR, Operands, emit_depth_loop
from minigpt_kernels.cpu.pointers import I64, Floats, create_typer, define_intrinsic, prefetch
from minigpt_kernels.cpu.target import LANES, LINE_WORDS, PANEL_WIDTH, TARGET, TILE_ROWS
from minigpt_kernels.cpu.vectors import FLOAT_IR, WORD_IR, emit_store, float_to_bits, load, store

CHUNK_WORDS = 2**18  # read by one task
PREFETCH_DISTANCES = (512, 2048, 8192)  # in words; the fastest is reported
STEP_COUNT = 2**19
BITS = {"float32": 32, "bfloat16": 16, "int8": 8, "int4": 4}


@Kernel
def _read_chunk(task: int, scratch: Floats, memory: Floats, distance: int) -> None:
    checksum = float_to_bits(load(scratch))
    for i in range(task * CHUNK_WORDS, (task + 1) * CHUNK_WORDS, LINE_WORDS):
        prefetch(memory + i + distance)
        checksum = checksum ^ float_to_bits(load(memory + i))
    store(scratch, checksum)


@define_intrinsic(create_typer(types.void))
def _run_depth_loop(builder: Any, bits: Any, data: Any, step: Any) -> None:
    """Run only the micro-kernel's depth loop, on operands that are resident in the L1 cache."""
    for width, fmt in FORMATS.items():
        with builder.if_then(builder.icmp_signed("==", bits, I64(width))):
            operands = Operands(I64(STEP_COUNT), data, I64(1), step, data, step, I64(LANES), *[None] * 7)
            zero = (PAIRS_IR if fmt.int16_accumulation else WORD_IR if width <= 8 else FLOAT_IR)(None)
            accumulators = emit_depth_loop(builder, fmt, operands, [[zero] * TARGET.tile_vector_count] * fmt.tile_rows)
            for n, accumulator in enumerate(accumulator for row in accumulators for accumulator in row):
                emit_store(builder, builder.gep(data, [I64(n * LANES)]), accumulator)


@Kernel
def _multiply_tile(task: int, scratch: Floats, bits: int, step: int) -> None:
    for i in range(PANEL_WIDTH):
        scratch[i] = 1.0
    _run_depth_loop(bits, scratch, step)


def _measure_seconds(function: Callable[[], None]) -> float:
    """Return the median duration of five calls of `function`, after one warm-up call."""
    times = []
    for _ in range(6):
        start = time.perf_counter()
        function()
        times.append(time.perf_counter() - start)
    return sorted(times[1:])[2]


@functools.lru_cache(maxsize=8)
def _allocate_ones(chunk_count: int) -> Array:
    memory = zeros(chunk_count * CHUNK_WORDS)
    memory[:] = 1  # unwritten pages would all map to the shared zero page
    return memory


def measure_bandwidth(byte_count: int) -> float:
    """Measure bytes per second when all threads repeatedly read `byte_count` bytes, as decode reads weights."""
    chunk_count = max(round(byte_count / 4 / CHUNK_WORDS), 1)
    memory = _allocate_ones(chunk_count)
    read_memory = functools.partial(_read_chunk, chunk_count, memory, scratch_size=LANES)
    passes = (functools.partial(read_memory, distance) for distance in PREFETCH_DISTANCES)
    return memory.nbytes / min(map(_measure_seconds, passes))


def measure_peak_throughput(precision: str) -> float:
    """Measure operations per second in `precision` on all threads. A multiply-add counts as two."""
    bits, task_count = BITS[precision], 2 * threads.get_thread_count()
    seconds = _measure_seconds(lambda: _multiply_tile(task_count, bits, 0, scratch_size=TILE_ROWS * PANEL_WIDTH))
    return 2 * task_count * STEP_COUNT * FORMATS[bits].tile_rows * PANEL_WIDTH * FORMATS[bits].values_per_word / seconds
