// Layer norm is memory-bound. One block computes one row, so its later passes over the row hit the cache.
#include "common.cuh"
#include "layer_norm.cuh"

__global__ void layer_norm(float* out, const float* x, const float* gain, const float* bias, int width, float epsilon) {
    i64 offset = i64(blockIdx.x) * width;
    Moments moments = compute_moments(x + offset, width, epsilon);
    for (int c = 4 * threadIdx.x; c < width; c += 4 * blockDim.x) {
        int remaining = width - c;
        Vec4<float> y = apply_layer_norm(load_vec4(x + offset + c, remaining), moments, load_vec4(gain + c, remaining),
                                         load_vec4(bias + c, remaining));
        store_vec4(out + offset + c, remaining, y);
    }
}

// dx = (dz - mean(dz) - z mean(dz z)) / sigma. Each row's moments go to `saved_moments`, for the next kernel.
__global__ void layer_norm_backward(float* d_x, float* saved_moments, const float* d_out, const float* x,
                                    const float* gain, int width, float epsilon) {
    i64 offset = i64(blockIdx.x) * width;
    Moments moments = compute_moments(x + offset, width, epsilon);
    if (threadIdx.x == 0) reinterpret_cast<Moments*>(saved_moments)[blockIdx.x] = moments;
    float mean_dz = 0.0f, mean_dz_z = 0.0f;
    for (int c = threadIdx.x; c < width; c += blockDim.x) {
        float d_z = d_out[offset + c] * gain[c];
        mean_dz += d_z;
        mean_dz_z += d_z * moments.standardise(x[offset + c]);
    }
    mean_dz = block_reduce(mean_dz, Sum()) / width;
    mean_dz_z = block_reduce(mean_dz_z, Sum()) / width;
    for (int c = threadIdx.x; c < width; c += blockDim.x) {
        float d_z = __fmul_rn(d_out[offset + c], gain[c]);  // not fused into an FMA, so it rounds as in `mean_dz`
        d_x[offset + c] = (d_z - mean_dz - moments.standardise(x[offset + c]) * mean_dz_z) * moments.inverse_sigma;
    }
}

// Write partial column sums of the parameters' gradients: one thread reduces one column over `rows_per_block` rows.
__global__ void sum_parameter_gradients(float* partial_d_gain, float* partial_d_bias, const float* d_out,
                                        const float* x, const float* saved_moments, i64 row_count, int width,
                                        int rows_per_block) {
    int c = blockIdx.y * blockDim.x + threadIdx.x;
    if (c >= width) return;
    float d_gain = 0.0f, d_bias = 0.0f;
    i64 start = i64(blockIdx.x) * rows_per_block, end = min(start + rows_per_block, row_count);
#pragma unroll 8
    for (i64 row = start; row < end; row++) {
        float d = d_out[row * width + c];
        d_gain += d * reinterpret_cast<const Moments*>(saved_moments)[row].standardise(x[row * width + c]);
        d_bias += d;
    }
    partial_d_gain[i64(blockIdx.x) * width + c] = d_gain;
    partial_d_bias[i64(blockIdx.x) * width + c] = d_bias;
}
