// GELU is memory-bound: a GPU computes a tanh faster than it loads the argument. One thread computes four elements.
#include "common.cuh"
#include "gelu.cuh"

constexpr float SATURATION = 10.0f;  // for |x| beyond this, normal_cdf is exactly 0 or 1

__global__ void gelu(float* out, const float* x, i64 size) {
    i64 index = 4 * get_global_thread_id();
    Vec4<float> vec = load_vec4(x + index, size - index);
    for (int i = 0; i < 4; i++) vec.data[i] *= normal_cdf(vec.data[i]);
    store_vec4(out + index, size - index, vec);
}

__global__ void gelu_backward(float* d_x, const float* d_out, const float* x, i64 size) {
    i64 index = 4 * get_global_thread_id();
    Vec4<float> inputs = load_vec4(x + index, size - index), d = load_vec4(d_out + index, size - index);
    for (int i = 0; i < 4; i++) {
        float cdf = normal_cdf(inputs.data[i]);
        float v = fminf(fmaxf(inputs.data[i], -SATURATION), SATURATION);  // if v * v overflowed, 0 * inf would be NaN
        d.data[i] *= cdf + v * 2.0f * cdf * (1.0f - cdf) * SQRT_2_OVER_PI * (1.0f + 3.0f * CUBIC_COEFFICIENT * v * v);
    }
    store_vec4(d_x + index, size - index, d);
}
