// Device functions for all kernels: vectorised loads and stores, and warp and block reductions.
//
// The sources include no header of the CUDA toolkit. No reduction uses atomics, so every result is deterministic.

using i64 = long long;  // for every offset: one batch of logits can exceed 2^31 elements
using u64 = unsigned long long;
using u8 = unsigned char;
using bf16 = unsigned short;  // the upper 16 bits of a float

#include "instructions.cuh"

[[maybe_unused]] constexpr unsigned FULL_MASK = 0xFFFFFFFF;
[[maybe_unused]] constexpr float LOWEST = -3.4e38f;  // replaces -infinity, since -infinity - (-infinity) is NaN

__device__ inline int get_lane_id() { return threadIdx.x % 32; }
__device__ inline int get_warp_id() { return threadIdx.x / 32; }
__device__ inline i64 get_global_thread_id() { return i64(blockIdx.x) * blockDim.x + threadIdx.x; }

__device__ inline float to_float(float x) { return x; }
__device__ inline float to_float(bf16 x) { return __uint_as_float(unsigned(x) << 16); }

template <typename T>
constexpr bool IS_BFLOAT16 = sizeof(T) == sizeof(bf16);

// Round x to the precision of T.
template <typename T>
__device__ inline float round_to_precision(float x) {
    return IS_BFLOAT16<T> ? __uint_as_float(pack_bf16x2(0.0f, x)) : x;
}

// Four consecutive elements, which one instruction loads or stores.
template <typename T>
struct alignas(4 * sizeof(T)) Vec4 {
    T data[4];
};

// Load four elements. Those at index `valid_count` and above are out of bounds, and read as `fill_value`.
__device__ inline Vec4<float> load_vec4(const float* source, i64 valid_count, float fill_value = 0.0f) {
    Vec4<float> vec;
    if (valid_count >= 4 && u64(source) % sizeof(vec) == 0) return *reinterpret_cast<const Vec4<float>*>(source);
#pragma unroll
    for (int i = 0; i < 4; i++) vec.data[i] = i < valid_count ? source[i] : fill_value;
    return vec;
}

__device__ inline void store_aligned_vec4(float* destination, Vec4<float> vec) {
    *reinterpret_cast<Vec4<float>*>(destination) = vec;
}

__device__ inline void store_aligned_vec4(bf16* destination, Vec4<float> vec) {
    *reinterpret_cast<u64*>(destination) =
        pack_bf16x2(vec.data[0], vec.data[1]) | u64(pack_bf16x2(vec.data[2], vec.data[3])) << 32;
}

// Store the elements whose index is below `valid_count`.
__device__ inline void store_vec4(float* destination, i64 valid_count, Vec4<float> vec) {
    if (valid_count >= 4 && u64(destination) % sizeof(vec) == 0) return store_aligned_vec4(destination, vec);
#pragma unroll
    for (int i = 0; i < 4; i++)
        if (i < valid_count) destination[i] = vec.data[i];
}

__device__ inline float dot(Vec4<float> a, Vec4<float> b) {
    return a.data[0] * b.data[0] + a.data[1] * b.data[1] + a.data[2] * b.data[2] + a.data[3] * b.data[3];
}

struct Sum {
    template <typename T>
    __device__ T operator()(T a, T b) const { return a + b; }
};

struct Max {
    template <typename T>
    __device__ T operator()(T a, T b) const { return a > b ? a : b; }
};

// Reduce `value` over each group of `lane_count` adjacent lanes, with a butterfly of shuffles.
template <typename T, typename Op>
__device__ inline T warp_reduce(T value, Op op, int lane_count = 32) {
#pragma unroll
    for (int lane_mask = lane_count / 2; lane_mask > 0; lane_mask /= 2)
        value = op(value, __shfl_xor_sync(FULL_MASK, value, lane_mask));
    return value;
}

// Reduce `value` over the block. Every thread must call this, and every thread gets the result.
template <typename T, typename Op>
__device__ inline T block_reduce(T value, Op op) {
    __shared__ T warp_results[32];
    value = warp_reduce(value, op);
    __syncthreads();  // another warp may still be reading the previous call's results
    if (get_lane_id() == 0) warp_results[get_warp_id()] = value;
    __syncthreads();  // every warp has written its result
    value = warp_results[0];
    for (int warp = 1; warp < blockDim.x / 32; warp++) value = op(value, warp_results[warp]);
    return value;
}
