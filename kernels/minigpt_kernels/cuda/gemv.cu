// A matrix-vector product uses each weight once, so it is memory-bound. GPT-2's matrices are so small that a kernel
// lasts only a few memory latencies, so it must issue all its loads before it uses any.
//
// The reduction over the inputs is therefore split: a thread multiplies 4 inputs for 8 outputs, and the block reduces
// its threads' sums. A 768 x 3,072 matrix makes 384 blocks of 192 threads, which are all resident on an H100 at once.
//
// A launch costs as much as such a product. So the kernel has an optional prologue (layer norm) and an optional
// epilogue (GELU or the residual addition). graph.py enables them when it fuses kernels.
#include "common.cuh"
#include "gelu.cuh"
#include "layer_norm.cuh"
#include "precision.cuh"

constexpr int OUTPUTS_PER_BLOCK = 8, MAX_THREADS = 768;

// One thread's weights. The matrix is stored as (outputs, inputs) if OUTPUT_MAJOR, and else as (inputs, outputs).
template <typename T, bool OUTPUT_MAJOR>
struct WeightTile {
    Vec4<T> vecs[OUTPUTS_PER_BLOCK];

    __device__ void load_weights(const T* matrix, i64 stride, int k, int input_size, int n, int output_size) {
#pragma unroll
        for (int v = 0; v < OUTPUTS_PER_BLOCK; v++) {
            int input = OUTPUT_MAJOR ? k : k + v % 4, output = OUTPUT_MAJOR ? n + v : n + v / 4 * 4;
            const T* source = matrix + (OUTPUT_MAJOR ? output * stride + input : input * stride + output);
            if constexpr (IS_BFLOAT16<T>)  // the matrix is padded, so no branch has to serialise these loads
                vecs[v] = *reinterpret_cast<const Vec4<T>*>(input < input_size ? source : matrix);
            else if constexpr (OUTPUT_MAJOR)
                vecs[v] = load_vec4(source, output < output_size ? input_size - input : 0);
            else
                vecs[v] = load_vec4(source, input < input_size ? output_size - output : 0);
        }
    }

    __device__ float get_weight(int input, int output) const {
        return to_float(OUTPUT_MAJOR ? vecs[output].data[input] : vecs[output / 4 * 4 + input].data[output % 4]);
    }
};

// A bfloat16 `weight` is a QuantisedWeight's codes, and needs `input_mean`, `smoothing_scale`, `weight_mean` and
// `offset`. Otherwise any pointer after `weight` may be null.
template <typename T, bool OUTPUT_MAJOR>
__global__ void __launch_bounds__(MAX_THREADS) gemv(
    float* out, const float* x, const T* weight, i64 weight_stride, const float* input_mean,
    const float* smoothing_scale, const float* weight_mean, const float* offset, const float* bias,
    const float* norm_gain, const float* norm_bias, float epsilon, int apply_gelu, const float* residual,
    int row_count, int input_size, int output_size) {
    __shared__ float warp_sums[MAX_THREADS / 32][OUTPUTS_PER_BLOCK];
    i64 row = blockIdx.x % row_count;  // adjacent blocks use the same weights, so all but one hit the cache
    int first_column = blockIdx.x / row_count * OUTPUTS_PER_BLOCK, column = first_column + threadIdx.x;
    bool has_output = threadIdx.x < OUTPUTS_PER_BLOCK && column < output_size;
    float offset_value = has_output && offset ? offset[column] : 0.0f;
    float bias_value = has_output && bias ? bias[column] : 0.0f;
    float residual_value = has_output && residual ? residual[row * output_size + column] : 0.0f;
    x += row * input_size;

    float sums[OUTPUTS_PER_BLOCK] = {}, shift = 0.0f;
    Moments moments;
#pragma unroll 1
    for (int start = 0; start < input_size; start += 4 * blockDim.x) {  // one iteration for up to 3,072 inputs
        int k = start + 4 * threadIdx.x, remaining = input_size - k;
        WeightTile<T, OUTPUT_MAJOR> tile;
        InputTransform transform;
        tile.load_weights(weight, weight_stride, k, input_size, first_column, output_size);
        if (IS_BFLOAT16<T>) transform.load_channels(input_mean, smoothing_scale, weight_mean, k, remaining);
        Vec4<float> z = load_vec4(x + k, remaining);
        if (norm_gain) {
            Vec4<float> gains = load_vec4(norm_gain + k, remaining), biases = load_vec4(norm_bias + k, remaining);
            if (start == 0) moments = compute_moments(x, input_size, epsilon);
            z = apply_layer_norm(z, moments, gains, biases);
        }
        if (IS_BFLOAT16<T>) z = transform(z, shift);
#pragma unroll
        for (int i = 0; i < 4; i++)
#pragma unroll
            for (int n = 0; n < OUTPUTS_PER_BLOCK; n++)
                sums[n] += round_to_precision<T>(z.data[i]) * tile.get_weight(i, n);
    }

#pragma unroll
    for (int n = 0; n < OUTPUTS_PER_BLOCK; n++) {
        float sum = warp_reduce(sums[n] + shift, Sum());
        if (get_lane_id() == 0) warp_sums[get_warp_id()][n] = sum;
    }
    __syncthreads();
    if (!has_output) return;
    float y = 0.0f;
    for (int warp = 0; warp < blockDim.x / 32; warp++) y += warp_sums[warp][threadIdx.x];
    y = y + offset_value + bias_value;
    out[row * output_size + column] = (apply_gelu ? y * normal_cdf(y) : y) + residual_value;
}
