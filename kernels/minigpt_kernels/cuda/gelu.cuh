// GELU(x) = x normal_cdf(x), in the tanh approximation. Used by gelu.cu and by the fused epilogue of gemv.cu.

constexpr float SQRT_2_OVER_PI = 0.7978845608f, CUBIC_COEFFICIENT = 0.044715f;

__device__ inline float normal_cdf(float x) {
    return 0.5f * (1.0f + tanhf(SQRT_2_OVER_PI * (x + CUBIC_COEFFICIENT * x * x * x)));
}
