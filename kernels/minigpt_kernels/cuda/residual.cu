// The residual addition moves 12 bytes per element, so it is memory-bound. Adjacent threads load adjacent vectors of
// four elements, so a warp's loads coalesce into 512 consecutive bytes.
#include "common.cuh"

__global__ void add(float* out, const float* x, const float* update, i64 size) {
    i64 index = 4 * get_global_thread_id();
    Vec4<float> sum = load_vec4(x + index, size - index), addend = load_vec4(update + index, size - index);
    for (int i = 0; i < 4; i++) sum.data[i] += addend.data[i];
    store_vec4(out + index, size - index, sum);
}
