// FlashAttention-2 for variable-length sequences. The T x T attention weights are never materialised, so the kernels
// are compute-bound. A block owns one tile of one head's tokens, and streams the other tiles through shared memory.
//
// The forward keeps a running maximum and sum for each query (online softmax), and saves only their logsumexp. From
// that the backward recomputes the weights. Scores and logsumexp are in base 2, since exp2 is a single instruction.
// If head_size exceeds TILE_WIDTH, each TILE_WIDTH channels of the output get a block of their own.
#include "common.cuh"
#include "tiles.cuh"

constexpr float LOG2_E = 1.44269504089f;

// The tile that a block computes. The grid is (sequences x heads x row tiles, channel tiles).
struct BlockInfo {
    int first_token;    // within its sequence
    int first_channel;  // within its head
    i64 width;          // C
    i64 qkv_offset;     // of the head's first query; its first key is at +C, and its first value at +2C
    i64 out_offset;     // of the head's first output
    i64 stats_offset;   // of the head's first token in the (H, N) arrays `logsumexp` and `delta`
    int length;         // of its sequence. The grid covers `max_length`, so a short sequence has blocks with no work.

    __device__ BlockInfo(int tile_rows, bool reverse_order, const int* sequence_offsets, int sequence_count,
                         int max_length, int head_count, int head_size) {
        int tile_count = (max_length + tile_rows - 1) / tile_rows, tile = blockIdx.x % tile_count;
        i64 sequence = blockIdx.x / tile_count / head_count, head = blockIdx.x / tile_count % head_count;
        i64 offset = sequence_offsets[sequence];
        length = sequence_offsets[sequence + 1] - offset;
        first_token = tile_rows * (reverse_order ? tile_count - 1 - tile : tile);  // the longest loops start first
        first_channel = TILE_WIDTH * blockIdx.y;
        width = i64(head_count) * head_size;
        qkv_offset = offset * 3 * width + head * head_size;
        out_offset = offset * width + head * head_size;
        stats_offset = head * sequence_offsets[sequence_count] + offset;
    }
};

// Convert the inputs once, since every tile is loaded many times. `size` must be a multiple of 4.
__global__ void convert_to_bf16(bf16* out, const float* x, i64 size) {
    i64 index = 4 * get_global_thread_id();
    if (index < size) store_aligned_vec4(out + index, load_vec4(x + index, 4));
}

// The launch bounds keep 4 blocks resident on a multiprocessor, which hides the latency of the tile loads.
template <typename T>
__global__ void __launch_bounds__(Tile<T>::THREADS, 4) attention(
    float* out, float* logsumexp, const T* qkv, const int* sequence_offsets, int sequence_count, int max_length,
    int head_count, int head_size, float scale) {
    constexpr int ROWS = Tile<T>::ROWS;
    __shared__ Tile<T> q_tile;
    __shared__ Tile<T> k_tile;
    __shared__ Tile<T> v_tile;
    BlockInfo block(ROWS, true, sequence_offsets, sequence_count, max_length, head_count, head_size);
    int length = block.length, q_start = block.first_token;
    if (q_start >= length) return;
    i64 stride = 3 * block.width;
    const T *q = qkv + block.qkv_offset, *k = q + block.width, *v = k + block.width;

    Accumulator<TILE_WIDTH> output;
    float row_max[2] = {LOWEST, LOWEST}, row_sum[2] = {};  // of this thread's two queries
    for (int k_start = 0; k_start <= q_start; k_start += ROWS) {
        Accumulator<ROWS> scores;
        for (int c = 0; c < head_size; c += TILE_WIDTH) {
            __syncthreads();  // all warps have read the previous tiles
            if (k_start == 0 || head_size > TILE_WIDTH)
                q_tile.load_rows(q + q_start * stride + c, stride, length - q_start, head_size - c);
            k_tile.load_rows(k + k_start * stride + c, stride, length - k_start, head_size - c);
            if (c == block.first_channel)
                v_tile.load_rows(v + k_start * stride + c, stride, length - k_start, head_size - c);
            wait_for_tiles();
            gemm_nt(scores, q_tile, k_tile);
        }

        float new_max[2] = {row_max[0], row_max[1]}, rescale[2];
        int diagonal = q_start - k_start;  // of the causal mask in this tile
        scores.for_each([&](int f, int i) {
            bool is_unmasked = scores.get_column(f, i) - scores.get_row(i) <= diagonal;
            scores.data[f][i] = is_unmasked ? scores.data[f][i] * (scale * LOG2_E) : LOWEST;
            new_max[i / 2] = fmaxf(new_max[i / 2], scores.data[f][i]);
        });
        for (int r = 0; r < 2; r++) {  // rescale the running sums from the previous maximum to the new one
            new_max[r] = warp_reduce(new_max[r], Max(), 4);
            rescale[r] = exp2f(row_max[r] - new_max[r]);
            row_max[r] = new_max[r];
            row_sum[r] *= rescale[r];
        }
        output.for_each([&](int f, int i) { output.data[f][i] *= rescale[i / 2]; });
        scores.for_each([&](int f, int i) {
            scores.data[f][i] = exp2f(scores.data[f][i] - row_max[i / 2]);
            row_sum[i / 2] += scores.data[f][i];
        });
        gemm_nn(output, scores, v_tile);
    }

    for (int r = 0; r < 2; r++) {
        row_sum[r] = warp_reduce(row_sum[r], Sum(), 4);
        int token = q_start + output.get_row(2 * r);
        if (token < length && get_lane_id() % 4 == 0 && block.first_channel == 0)
            logsumexp[block.stats_offset + token] = row_max[r] + log2f(row_sum[r]);
    }
    output.for_each([&](int f, int i) { output.data[f][i] /= row_sum[i / 2]; });
    output.store_rows(out + block.out_offset + q_start * block.width + block.first_channel, block.width,
                      length - q_start, head_size - block.first_channel);
}

// delta = sum_j p_j dp_j = d_out . out for each query, for softmax's backward. Eight threads reduce one of the
// `row_count` = token_count x head_count rows.
template <typename T>
__global__ void compute_delta(float* delta, const T* d_out, const float* out, i64 row_count, int token_count,
                              int head_count, int head_size) {
    i64 row = get_global_thread_id() / 8, token = row / head_count;
    float sum = 0.0f;
    for (int c = threadIdx.x % 8; c < head_size && row < row_count; c += 8)
        sum += to_float(d_out[row * head_size + c]) * out[row * head_size + c];
    sum = warp_reduce(sum, Sum(), 8);
    if (threadIdx.x % 8 == 0 && row < row_count) delta[row % head_count * token_count + token] = sum;
}

// Two launches avoid atomic additions. With KV_PASS false, a block owns a tile of queries, iterates over the earlier
// keys, and writes d_q. With KV_PASS true, it owns a tile of keys, iterates over the later queries, and writes d_k
// and d_v.
template <typename T, bool KV_PASS>
__global__ void __launch_bounds__(Tile<T>::THREADS, 3) attention_backward(
    float* d_qkv, const T* d_out, const T* qkv, const float* logsumexp, const float* delta,
    const int* sequence_offsets, int sequence_count, int max_length, int head_count, int head_size, float scale) {
    constexpr int ROWS = Tile<T>::ROWS;
    __shared__ Tile<T> q_tile;
    __shared__ Tile<T> k_tile;
    __shared__ Tile<T> v_tile;
    __shared__ Tile<T> d_out_tile;
    __shared__ float logsumexp_tile[ROWS];
    __shared__ float delta_tile[ROWS];
    BlockInfo block(ROWS, !KV_PASS, sequence_offsets, sequence_count, max_length, head_count, head_size);
    int length = block.length;
    if (block.first_token >= length) return;
    i64 stride = 3 * block.width;
    const T *q = qkv + block.qkv_offset, *k = q + block.width, *v = k + block.width, *d_o = d_out + block.out_offset;

    Accumulator<TILE_WIDTH> d_q_or_k, d_v;
    int begin = KV_PASS ? block.first_token : 0, end = KV_PASS ? length : block.first_token + 1;
    for (int start = begin; start < end; start += ROWS) {
        int q_start = KV_PASS ? start : block.first_token, k_start = KV_PASS ? block.first_token : start;
        bool load_all = start == begin || head_size > TILE_WIDTH;
        Accumulator<ROWS> probs, d_scores;
        for (int step = 1; step <= gridDim.y; step++) {
            int c = (blockIdx.y + step) % gridDim.y * TILE_WIDTH;  // the block's own channels come last, for gemm_nn
            __syncthreads();  // no warp still reads the previous tiles
            if (load_all || KV_PASS) {
                q_tile.load_rows(q + q_start * stride + c, stride, length - q_start, head_size - c);
                d_out_tile.load_rows(d_o + q_start * block.width + c, block.width, length - q_start, head_size - c);
                if (int t = threadIdx.x; t < ROWS) {
                    i64 index = block.stats_offset + min(q_start + t, length - 1);
                    float row_logsumexp = logsumexp[index], row_delta = delta[index];
                    logsumexp_tile[t] = q_start + t < length ? row_logsumexp : -LOWEST;  // p = 0 for padding rows
                    delta_tile[t] = row_delta;
                }
            }
            if (load_all || !KV_PASS) {
                k_tile.load_rows(k + k_start * stride + c, stride, length - k_start, head_size - c);
                v_tile.load_rows(v + k_start * stride + c, stride, length - k_start, head_size - c);
            }
            wait_for_tiles();
            gemm_nt(probs, KV_PASS ? k_tile : q_tile, KV_PASS ? q_tile : k_tile);
            gemm_nt(d_scores, KV_PASS ? v_tile : d_out_tile, KV_PASS ? d_out_tile : v_tile);
        }

        probs.for_each([&](int f, int i) {
            int row = probs.get_row(i), column = probs.get_column(f, i);
            int q_index = KV_PASS ? column : row, k_index = KV_PASS ? row : column;
            float p = exp2f(probs.data[f][i] * (scale * LOG2_E) - logsumexp_tile[q_index]);
            probs.data[f][i] = k_start + k_index <= q_start + q_index ? p : 0.0f;
            d_scores.data[f][i] = probs.data[f][i] * (d_scores.data[f][i] - delta_tile[q_index]) * scale;
        });
        gemm_nn(d_q_or_k, d_scores, KV_PASS ? q_tile : k_tile);
        if (KV_PASS) gemm_nn(d_v, probs, d_out_tile);
    }

    float* d_q = d_qkv + block.qkv_offset + block.first_token * stride + block.first_channel;
    int row_count = length - block.first_token, channel_count = head_size - block.first_channel;
    d_q_or_k.store_rows(KV_PASS ? d_q + block.width : d_q, stride, row_count, channel_count);
    if (KV_PASS) d_v.store_rows(d_q + 2 * block.width, stride, row_count, channel_count);
}
