"""Launch gemv.cu for a few rows, and otherwise a cuBLAS GEMM between the prologue and epilogue kernels of linear.cu."""

from minigpt.ops.arrays import Linear, Matrix, flatten_tokens
from minigpt.ops.precision import MixedPrecisionWeight
from minigpt_kernels.cuda import device
from minigpt_kernels.cuda.column_sum import ROWS_PER_BLOCK, accumulate_partial_sums
from minigpt_kernels.cuda.device import BFLOAT16, Array, empty
from minigpt_kernels.cuda.launch import BLOCK_SIZE, Call, Kernel, ceil_div, get_row_block_size, submit_call
from minigpt_kernels.cuda.precision import PackedWeight, pad_size

MAX_GEMV_ROWS = 4  # the GEMV kernel reads the weights again for each row, from the cache
GEMV_OUTPUTS_PER_BLOCK, GEMV_MAX_THREADS = 8, 768  # must match gemv.cu
BIAS_TERMS = 3  # must match linear.cu
CONVERSION_BLOCK_SIZE = 64

_convert_and_sum_rows = Kernel("linear.cu", "convert_and_sum_rows")
_split_bias = Kernel("linear.cu", "split_bias")
_transform_inputs = Kernel("linear.cu", "transform_inputs")
_add_bias = Kernel("linear.cu", "add_bias")
_input_major_gemv = Kernel("gemv.cu", "gemv<float, false>")
_output_major_gemv = Kernel("gemv.cu", "gemv<float, true>")
_bfloat16_gemv = Kernel("gemv.cu", "gemv<bf16, true>")


def linear(x: Array, layer: Linear) -> Array:
    weight, x_rows = layer.weight, flatten_tokens(x)
    input_size, output_size = _get_weight_shape(weight)
    if x.shape[-1] != input_size:
        raise TypeError(f"x has shape {x.shape}, but the layer's input size is {input_size}")
    if len(x_rows) <= MAX_GEMV_ROWS and not isinstance(weight, MixedPrecisionWeight):
        out = _run_gemv(x_rows, weight, layer.bias, output_size)
    else:
        out = _run_gemm(x_rows, weight, layer.bias, output_size)
    return out.reshape(*x.shape[:-1], output_size)


def linear_backward(d_out: Array, x: Array, layer: Linear, grads: Linear) -> Array:
    weight, x_rows, d_rows = layer.weight, flatten_tokens(x), flatten_tokens(d_out)
    (N, input_size), output_size = x_rows.shape, d_rows.shape[1]
    if isinstance(weight, MixedPrecisionWeight):
        weight, x_rows = _convert_to_bfloat16(weight.master), _convert_to_bfloat16(x_rows)
        d_rows = _convert_to_bfloat16(d_rows, column_sums=grads.bias)
    elif grads.bias is not None:
        _cast_and_sum_columns(d_rows, None, grads.bias)
    if grads.weight is not None:
        aligned_size = output_size // 8 * 8  # the remainder gets its own GEMM, so that the large one is aligned
        for columns in slice(0, aligned_size), slice(aligned_size, output_size):
            _submit_gemm(x_rows.T[:input_size], d_rows[:, columns], grads.weight[:, columns], accumulate=True)
    d_x = empty((N, input_size))
    _submit_gemm(d_rows[:N], weight.T[:, :input_size], d_x)
    return d_x.reshape(x.shape)


def _get_weight_shape(weight: Matrix) -> tuple[int, int]:
    """Return the input and output sizes of `weight`, without padding."""
    if isinstance(weight, PackedWeight):
        return len(weight.input_mean), len(weight.offset)
    input_size, output_size = (weight.master if isinstance(weight, MixedPrecisionWeight) else weight).shape
    return input_size, output_size


def _run_gemv(x: Array, weight: Matrix, bias: Array | None, output_size: int) -> Array:
    N, input_size = x.shape
    quantisation = {name: getattr(weight, name, None) for name in PackedWeight._fields[1:]}
    if isinstance(weight, PackedWeight):
        kernel, matrix = _bfloat16_gemv, weight.codes
    elif _is_transposed(weight):
        kernel, matrix = _output_major_gemv, weight.T
    else:
        kernel, matrix = _input_major_gemv, weight
    out = empty((N, output_size))
    kernel(
        N * ceil_div(output_size, GEMV_OUTPUTS_PER_BLOCK), min(get_row_block_size(input_size), GEMV_MAX_THREADS),
        out=out, x=x, weight=matrix, bias=bias, **quantisation,
        row_count=N, input_size=input_size, output_size=output_size,
        norm_gain=None, norm_bias=None, epsilon=0, apply_gelu=0, residual=None,
    )
    return out


def _run_gemm(x: Array, weight: Matrix, bias: Array | None, output_size: int) -> Array:
    """Return x @ weight + bias. Without a bias or an offset, as for the logits, the result is a view of padded rows."""
    (N, input_size), offset, shifts = x.shape, None, None
    if isinstance(weight, PackedWeight):
        z, offset, shifts = empty((N, pad_size(input_size)), BFLOAT16), weight.offset, empty(N)
        _transform_inputs(
            N, get_row_block_size(input_size),
            z=z, shifts=shifts, x=x, width=input_size,
            input_mean=weight.input_mean, smoothing_scale=weight.smoothing_scale, weight_mean=weight.weight_mean,
        )
        x, weight = z, weight.codes.T
    elif isinstance(weight, MixedPrecisionWeight):
        if bias is not None and output_size == pad_size(output_size) and not _is_transposed(weight.master):
            return _run_gemm_with_fused_bias(x, weight.master, bias)
        x, weight = _convert_to_bfloat16(x)[:N], _convert_to_bfloat16(weight.master)
    product = empty((N, pad_size(output_size)))
    _submit_gemm(x, weight, product[:, : weight.shape[1]])
    if bias is None and offset is None:
        return product[:, :output_size]
    out = product if output_size == pad_size(output_size) else empty((N, output_size))
    _add_bias(
        N, get_row_block_size(output_size),
        out=out, product=product, bias=bias, offset=offset, shifts=shifts, width=output_size,
    )
    return out


def _run_gemm_with_fused_bias(x: Array, weight: Array, bias: Array) -> Array:
    """Compute x @ weight + bias as [x 1] [weight; bias], since a separate bias pass can cost as much as the GEMM."""
    (N, input_size), output_size = x.shape, len(bias)
    K = pad_size(input_size + BIAS_TERMS)
    augmented_x, augmented_weight = empty((N, K), BFLOAT16), empty((K, output_size), BFLOAT16)
    out = empty((N, output_size))
    _cast_and_sum_columns(x, augmented_x, None, fill_value=1)
    _cast_and_sum_columns(weight, augmented_weight, None)
    _split_bias(
        ceil_div(output_size, BLOCK_SIZE), BLOCK_SIZE, terms=augmented_weight[input_size:], bias=bias, width=output_size
    )
    _submit_gemm(augmented_x, augmented_weight, out)
    return out


def _submit_gemm(a: Array, b: Array, out: Array, accumulate: bool = False) -> None:
    if out.size:
        submit_call(Call("gemm", device.gemm, {"a": a, "b": b, "out": out, "accumulate": accumulate}))


def _is_transposed(x: Array) -> bool:
    return device.get_row_stride(x) is None and device.get_row_stride(x.T) is not None


def _convert_to_bfloat16(x: Array, column_sums: Array | None = None) -> Array:
    """Return a bfloat16 copy in the layout of `x`, with both axes padded. Also add x.sum(axis=0) to `column_sums`."""
    if column_sums is None and _is_transposed(x):
        return _convert_to_bfloat16(x.T).T
    copy = empty((pad_size(x.shape[0]), pad_size(x.shape[1])), BFLOAT16)
    _cast_and_sum_columns(x, copy, column_sums)
    return copy


def _cast_and_sum_columns(x: Array, copy: Array | None, column_sums: Array | None, fill_value: float = 0) -> None:
    """Write `x` to the padded bfloat16 `copy`, and add x.sum(axis=0) to `column_sums`. Either may be None."""
    N, width = x.shape
    padded_rows, padded_width = (x if copy is None else copy).shape
    grid = ceil_div(padded_rows, ROWS_PER_BLOCK), ceil_div(padded_width, 4 * CONVERSION_BLOCK_SIZE)
    partial_sums = None if column_sums is None else empty((grid[0], width))
    _convert_and_sum_rows(
        grid, CONVERSION_BLOCK_SIZE,
        copy=copy, partial_sums=partial_sums, x=x, fill_value=fill_value,
        row_count=N, padded_rows=padded_rows, width=width, rows_per_block=ROWS_PER_BLOCK,
    )
    if column_sums is not None:
        accumulate_partial_sums(column_sums, partial_sums)
