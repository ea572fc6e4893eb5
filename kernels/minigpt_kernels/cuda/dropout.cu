// Dropout is memory-bound. The mask is recomputed from a counter-based RNG in the backward, so it is never stored.
#include "common.cuh"
#include "randomness.cuh"

// Keep the elements whose 32 random bits are at least `keep_threshold`.
__global__ void dropout(float* out, const float* x, i64 size, u64 key, i64 start, i64 keep_threshold, float scale) {
    i64 index = 4 * get_global_thread_id();
    Vec4<float> vec = load_vec4(x + index, size - index);
    for (int i = 0; i < 4; i++)
        vec.data[i] *= generate_random_bits(key, start + index + i) >= keep_threshold ? scale : 0.0f;
    store_vec4(out + index, size - index, vec);
}
