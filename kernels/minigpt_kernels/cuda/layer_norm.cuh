// Layer norm's device functions. Used by layer_norm.cu and by the fused prologue of gemv.cu.

struct alignas(8) Moments {
    float mean, inverse_sigma;

    __device__ float standardise(float x) const { return (x - mean) * inverse_sigma; }
};

// Reduce one row with the whole block. The variance takes a second pass: mean(x^2) - mean(x)^2 suffers cancellation.
__device__ inline Moments compute_moments(const float* row, int width, float epsilon) {
    float sum = 0.0f, sum_of_squares = 0.0f;
    for (int c = 4 * threadIdx.x; c < width; c += 4 * blockDim.x) {
        Vec4<float> x = load_vec4(row + c, width - c);
        sum += (x.data[0] + x.data[1]) + (x.data[2] + x.data[3]);
    }
    float mean = block_reduce(sum, Sum()) / width;
    for (int c = 4 * threadIdx.x; c < width; c += 4 * blockDim.x) {
        Vec4<float> x = load_vec4(row + c, width - c, mean);
        for (int i = 0; i < 4; i++) sum_of_squares += (x.data[i] - mean) * (x.data[i] - mean);
    }
    return {mean, 1.0f / sqrtf(block_reduce(sum_of_squares, Sum()) / width + epsilon)};
}

__device__ inline Vec4<float> apply_layer_norm(Vec4<float> x, Moments moments, Vec4<float> gain, Vec4<float> bias) {
    for (int i = 0; i < 4; i++) x.data[i] = moments.standardise(x.data[i]) * gain.data[i] + bias.data[i];
    return x;
}
