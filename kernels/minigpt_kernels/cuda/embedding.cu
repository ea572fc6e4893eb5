// Embedding is a gather of rows, so it is memory-bound. One block copies one token's row.
//
// The backward is a scatter-add. Atomic additions would round in a different order in each run. Instead, the tokens
// with the same id form a linked list, and the block of the first one accumulates the gradients of all.
#include "common.cuh"

__global__ void embedding(float* out, const int* ids, const float* table, int width) {
    i64 token = blockIdx.x, id = ids[token];
    for (int c = 4 * threadIdx.x; c < width; c += 4 * blockDim.x)
        store_vec4(out + token * width + c, width - c, load_vec4(table + id * width + c, width - c));
}

// One warp finds the next token with the same id, comparing 32 tokens per iteration. `has_previous` must be zeroed.
__global__ void link_duplicate_ids(int* next, u8* has_previous, const int* ids, int token_count) {
    i64 token = get_global_thread_id() / 32;
    if (token >= token_count) return;
    int id = ids[token], duplicate = -1, lane = get_lane_id();
    for (i64 start = token + 1; start < token_count && duplicate < 0; start += 32) {
        unsigned matches = __ballot_sync(FULL_MASK, start + lane < token_count && ids[start + lane] == id);
        if (matches) duplicate = start + __ffs(matches) - 1;
    }
    if (lane == 0) next[token] = duplicate;
    if (lane == 0 && duplicate >= 0) has_previous[duplicate] = 1;
}

__global__ void embedding_backward(float* d_table, const float* d_out, const int* ids, const int* next,
                                   const u8* has_previous, int width) {
    if (has_previous[blockIdx.x]) return;
    float* d_row = d_table + i64(ids[blockIdx.x]) * width;
    for (int c = 4 * threadIdx.x; c < width; c += 4 * blockDim.x) {
        Vec4<float> sum = load_vec4(d_row + c, width - c);
        for (i64 token = blockIdx.x; token >= 0; token = next[token]) {
            Vec4<float> d = load_vec4(d_out + token * width + c, width - c);
            for (int i = 0; i < 4; i++) sum.data[i] += d.data[i];
        }
        store_vec4(d_row + c, width - c, sum);
    }
}
