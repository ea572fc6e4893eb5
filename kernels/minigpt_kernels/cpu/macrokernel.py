"""The GEMM macro-kernel: multiply a few panels of B by many rows of A. GEMM, GEMV and attention are built on it.

Compute-bound once the panels are cached. They stay in cache while the micro-kernel iterates over the rows of A. A
fraction of the caller's next block is prefetched with each tile, which overlaps memory traffic with arithmetic.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from minigpt_kernels.cpu.memory import zeros
from minigpt_kernels.cpu.microkernel import FORMATS, Operands, emit_microkernel
from minigpt_kernels.cpu.pointers import I64, Floats, allocate_stack_tile, min_int, prefetch
from minigpt_kernels.cpu.routine import Routine
from minigpt_kernels.cpu.target import BLOCK_WIDTH, LANES, LINE_WORDS, PANEL_WIDTH
from minigpt_kernels.cpu.vectors import load, store

SMALL_ROW_COUNT = 24
MAX_COLUMNS = 768  # per macro-kernel call
ZEROS = zeros(MAX_COLUMNS)  # the initial value of a product with no bias


def _emit_microkernel_function(
    module: Any, bits: int, rows: int, columns: int, prefetching: bool, operands: Any
) -> Any:
    """Emit one micro-kernel as a non-inlined function, so that its loop has all the registers available."""
    name = f"microkernel{bits}_{rows}x{columns}_{prefetching}"
    function = ir.Function(module, ir.FunctionType(ir.VoidType(), [operands]), name)
    function.linkage = "internal"
    function.attributes.add("noinline")
    builder = ir.IRBuilder(function.append_basic_block())
    values = builder.load(function.args[0])
    fields = Operands(*(builder.extract_value(values, i) for i in range(len(Operands._fields))))
    if not prefetching:
        fields = fields._replace(prefetch=None)
    emit_microkernel(builder, FORMATS[bits], rows, columns // LANES, fields)
    builder.ret_void()
    return function


def _type_microkernel_call(
    _: Any, bits: Any, min_width: Any, row_count: Any, width: Any, prefetching: Any, operands: Any
) -> Any:
    """Type a call of the micro-kernel for `row_count` × `width`, which is dispatched through a function table."""

    def emit_ir(context: Any, builder: Any, signature: Any, values: Any) -> None:
        _, _, row_count, width, prefetching, operands = values
        operands_pointer = cgutils.alloca_once_value(builder, operands)
        max_rows = FORMATS[bits.literal_value].tile_rows
        widths = range(min_width.literal_value, PANEL_WIDTH + 1, LANES)
        variants = [(columns, False) for columns in widths] + [(PANEL_WIDTH, True)]
        if "microkernels" not in builder.module.globals:
            functions = [
                _emit_microkernel_function(
                    builder.module, bits.literal_value, rows, columns, has_prefetch, operands_pointer.type
                )
                for columns, has_prefetch in variants
                for rows in range(1, max_rows + 1)
            ]
            table_type = ir.ArrayType(functions[0].type, len(functions))
            cgutils.global_constant(builder, "microkernels", table_type(functions))
        variant = builder.udiv(builder.sub(width, I64(widths.start)), I64(LANES))
        variant = builder.add(variant, builder.zext(prefetching, I64))  # only the widest tiles prefetch
        index = builder.add(builder.mul(variant, I64(max_rows)), builder.sub(row_count, I64(1)))
        entry = builder.gep(builder.module.globals["microkernels"], [I64(0), index])
        builder.call(builder.load(entry), [operands_pointer])

    return types.void(bits, min_width, row_count, width, prefetching, operands), emit_ir


call_microkernel = intrinsic(prefer_literal=True)(_type_microkernel_call)


def _create_macrokernel(bits: int) -> Routine:
    min_width = LANES if bits >= 16 else PANEL_WIDTH  # each tile width adds compilation time
    max_rows = FORMATS[bits].tile_rows

    def macrokernel(
        row_count: int, column_count: int, steps: int,
        a: Floats, a_stride: int, a_step: int,
        b: Floats, b_step: int, b_vector_stride: int, b_panel_stride: int,
        initial: Floats, initial_stride: int, out: Floats, out_stride: int,
        prefetch_base: Floats, prefetch_stride: int, prefetch_rows: int, prefetch_width: int,
        addend: Floats, addend_stride: int, a_scales: Floats,
    ) -> None:
        """Compute out = initial + addend + A B (see `Operands`), while prefetching the block at `prefetch_base`.

        B must be readable up to full vectors, or up to a full panel for integer formats. With at most SMALL_ROW_COUNT
        rows, a contiguous prefetch block is assumed to be the size of B.
        """
        panel_count, tile_count = column_count // PANEL_WIDTH, (row_count + max_rows - 1) // max_rows
        edge, edge_width = panel_count * PANEL_WIDTH, column_count % PANEL_WIDTH
        prefetch_in_loop = (
            row_count <= SMALL_ROW_COUNT and prefetch_rows > 0 and prefetch_width == prefetch_stride and panel_count > 0
        )
        tile_prefetch = prefetch_step = prefetch_panel = row = 0
        if prefetch_in_loop:
            tile_prefetch, prefetch_step = (
                prefetch_rows * prefetch_width // tile_count, (PANEL_WIDTH + tile_count - 1) // tile_count
            )
            prefetch_panel = tile_prefetch // panel_count
        elif prefetch_rows > 0:
            tile_prefetch = (prefetch_rows + tile_count - 1) // tile_count
        edge_tile, edge_addends = allocate_stack_tile(), allocate_stack_tile()
        for index in range(tile_count):
            remaining_rows = row_count - row
            # The last two tiles split their rows evenly, since a tile with very few rows is inefficient.
            rows = (
                max_rows if remaining_rows > 2 * max_rows
                else remaining_rows if remaining_rows <= max_rows
                else remaining_rows // 2
            )
            if tile_prefetch and not prefetch_in_loop:
                for k in range(index * tile_prefetch, min_int(index * tile_prefetch + tile_prefetch, prefetch_rows)):
                    for j in range(0, prefetch_width, LINE_WORDS):
                        prefetch(prefetch_base + k * prefetch_stride + j)
                for i in range(row + rows, min_int(row + rows + max_rows, row_count)):
                    for j in range(0, BLOCK_WIDTH, LINE_WORDS):
                        prefetch(out + i * out_stride + j)
                        prefetch(a + i * a_stride + j)
            x, scales, addends = a + row * a_stride, a_scales + row * a_stride, addend + row * addend_stride
            source, destination = initial + row * initial_stride, out + row * out_stride
            if panel_count:
                call_microkernel(bits, min_width, rows, PANEL_WIDTH, prefetch_in_loop, (
                    steps, x, a_stride, a_step, b, b_step, b_vector_stride,
                    source, initial_stride, destination, out_stride,
                    addends, addend_stride, scales, prefetch_base + index * tile_prefetch,
                    prefetch_step, prefetch_panel, panel_count, b_panel_stride,
                ))
            if edge_width:
                width = (edge_width + min_width - 1) // min_width * min_width
                source, source_stride, edge_out, edge_stride = (
                    source + edge, initial_stride, destination + edge, out_stride
                )
                addends, addends_stride = addends + (edge if bits == 32 else 0), addend_stride
                if width > edge_width:  # a partial tile is computed in a stack buffer
                    for i in range(rows):
                        for j in range(0, width, LANES):
                            store(
                                edge_tile + i * PANEL_WIDTH + j, load(source + i * initial_stride + j, edge_width - j)
                            )
                            if bits == 32:
                                store(
                                    edge_addends + i * PANEL_WIDTH + j,
                                    load(addends + i * addend_stride + j, edge_width - j),
                                )
                    source, source_stride, edge_out, edge_stride = edge_tile, PANEL_WIDTH, edge_tile, PANEL_WIDTH
                    if bits == 32:
                        addends, addends_stride = edge_addends, PANEL_WIDTH
                call_microkernel(bits, min_width, rows, width, False, (
                    steps, x, a_stride, a_step, b + panel_count * b_panel_stride, b_step, b_vector_stride,
                    source, source_stride, edge_out, edge_stride,
                    addends, addends_stride, scales, prefetch_base, 0, 0, 1, 0,
                ))
                for i in range(rows if width > edge_width else 0):
                    for j in range(0, edge_width, LANES):
                        store(
                            destination + i * out_stride + edge + j,
                            load(edge_tile + i * PANEL_WIDTH + j), edge_width - j,
                        )
            row += rows

    macrokernel.__qualname__ = f"macrokernel{bits}"
    return Routine(macrokernel)


MACROKERNELS = {bits: _create_macrokernel(bits) for bits in FORMATS}
