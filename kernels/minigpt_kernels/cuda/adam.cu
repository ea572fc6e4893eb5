// AdamW is memory-bound, at 32 bytes per parameter. One fused pass clips the gradient, updates both moments and the
// parameter, and zeroes the gradient.
#include "common.cuh"

// Write one partial sum for each block, in double precision. The host adds them, since it needs the result anyway.
__global__ void squared_norm(double* block_sums, const float* grads, i64 size) {
    double sum = 0;
    for (i64 index = 4 * get_global_thread_id(); index < size; index += i64(4) * gridDim.x * blockDim.x) {
        Vec4<float> g = load_vec4(grads + index, size - index);
        for (int i = 0; i < 4; i++) sum += double(g.data[i]) * g.data[i];
    }
    sum = block_reduce(sum, Sum());
    if (threadIdx.x == 0) block_sums[blockIdx.x] = sum;
}

// The host computes 1 - beta and the bias corrections 1 - beta^step, which would suffer cancellation in float32.
__global__ void adamw(float* params, float* grads, float* mean, float* mean_square, i64 size, float grad_scale,
                      float one_minus_beta1, float one_minus_beta2, float bias_correction1, float bias_correction2,
                      float learning_rate, float epsilon, float weight_decay) {
    i64 index = 4 * get_global_thread_id(), remaining = size - index;
    Vec4<float> p = load_vec4(params + index, remaining), g = load_vec4(grads + index, remaining);
    Vec4<float> m = load_vec4(mean + index, remaining), v = load_vec4(mean_square + index, remaining);
    for (int i = 0; i < 4; i++) {
        float clipped = g.data[i] * grad_scale;
        m.data[i] += one_minus_beta1 * (clipped - m.data[i]);
        v.data[i] += one_minus_beta2 * (clipped * clipped - v.data[i]);
        float update = m.data[i] / bias_correction1 / (sqrtf(v.data[i] / bias_correction2) + epsilon);
        p.data[i] -= learning_rate * (update + weight_decay * p.data[i]);
    }
    store_vec4(params + index, remaining, p);
    store_vec4(grads + index, remaining, Vec4<float>{});
    store_vec4(mean + index, remaining, m);
    store_vec4(mean_square + index, remaining, v);
}
