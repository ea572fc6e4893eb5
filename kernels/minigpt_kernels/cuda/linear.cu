// A large GEMM is compute-bound, and cuBLAS runs it. These kernels are its prologues and its epilogue. They are
// memory-bound, so each fuses as much as possible into a single pass.
#include "common.cuh"
#include "precision.cuh"

constexpr int BIAS_TERMS = 3;

// One thread processes four columns of `rows_per_block` rows. There are two outputs, and either may be null: a
// bfloat16 `copy`, padded with `fill_value` to `padded_rows` x `copy_stride`, and partial column sums for d_bias.
__global__ void convert_and_sum_rows(bf16* copy, i64 copy_stride, float* partial_sums, const float* x, i64 x_stride,
                                     i64 row_count, i64 padded_rows, int width, int rows_per_block, float fill_value) {
    int c = 4 * (blockIdx.y * blockDim.x + threadIdx.x);
    Vec4<float> sum = {};
    i64 start = i64(blockIdx.x) * rows_per_block, end = min(start + rows_per_block, padded_rows);
#pragma unroll 4
    for (i64 row = start; row < end; row++) {
        Vec4<float> vec = load_vec4(x + row * x_stride + c, row < row_count ? width - c : 0, fill_value);
        if (copy && c < copy_stride) store_aligned_vec4(copy + row * copy_stride + c, vec);
        for (int i = 0; i < 4; i++) sum.data[i] += vec.data[i];
    }
    if (partial_sums) store_vec4(partial_sums + i64(blockIdx.x) * width + c, width - c, sum);
}

// Split each float32 (24 significant bits) exactly into three bfloat16 terms (8 bits each), as three rows of a matrix.
__global__ void split_bias(bf16* terms, const float* bias, int width) {
    i64 c = get_global_thread_id();
    if (c >= width) return;
    float remainder = bias[c];
    for (i64 row = 0; row < BIAS_TERMS; row++) {
        bf16 term = pack_bf16x2(remainder, 0.0f);
        terms[row * width + c] = term;
        remainder -= to_float(term);
    }
}

// One block writes one row of z in bfloat16, zero-padded to `z_stride`, and that row's shift: see precision.cuh.
__global__ void transform_inputs(bf16* z, i64 z_stride, float* shifts, const float* x, const float* input_mean,
                                 const float* smoothing_scale, const float* weight_mean, int width) {
    i64 row = blockIdx.x;
    float shift = 0.0f;
    for (int k = 4 * threadIdx.x; k < z_stride; k += 4 * blockDim.x) {
        InputTransform transform;
        transform.load_channels(input_mean, smoothing_scale, weight_mean, k, width - k);
        store_aligned_vec4(z + row * z_stride + k, transform(load_vec4(x + row * width + k, width - k), shift));
    }
    shift = block_reduce(shift, Sum());
    if (threadIdx.x == 0) shifts[row] = shift;
}

// out = product + bias + offset + shifts[row]. Any of the last three may be null, and `out` may alias `product`.
__global__ void add_bias(float* out, const float* product, i64 product_stride, const float* bias, const float* offset,
                         const float* shifts, int width) {
    i64 row = blockIdx.x;
    float shift = shifts ? shifts[row] : 0.0f;
    for (int c = 4 * threadIdx.x; c < width; c += 4 * blockDim.x) {
        Vec4<float> y = load_vec4(product + row * product_stride + c, width - c), b = {}, o = {};
        if (bias) b = load_vec4(bias + c, width - c);
        if (offset) o = load_vec4(offset + c, width - c);
        for (int i = 0; i < 4; i++) y.data[i] = y.data[i] + shift + o.data[i] + b.data[i];
        store_vec4(out + row * width + c, width - c, y);
    }
}
