// Attention's two tile GEMMs, each in two versions: tensor-core MMA for bfloat16 tiles, and scalar FMA for float32
// tiles. Both use the MMA's accumulator layout, so one attention.cu serves both precisions.

constexpr int TILE_WIDTH = 64;  // channels: GPT-2's head size

// TILE_WIDTH channels of ROWS tokens, in shared memory. A block has one warp for every 16 rows.
template <typename T>
struct alignas(16) Tile {
    static constexpr int ROWS = 128 / sizeof(T), THREADS = 2 * ROWS;
    T data[ROWS][TILE_WIDTH + 16 / sizeof(T)];  // the padding avoids bank conflicts between rows

    // Load the tile, with zeros beyond `row_count` and `channel_count`. Call `wait_for_tiles` before reading it.
    __device__ void load_rows(const bf16* source, i64 stride, int row_count, int channel_count) {
        int c = threadIdx.x % 8 * 8;
#pragma unroll
        for (int i = 0; i < 4; i++) {
            int row = threadIdx.x / 8 + i * ROWS / 4;
            bool in_bounds = row < row_count && c < channel_count;
            start_async_copy(&data[row][c], in_bounds ? source + row * stride + c : source, in_bounds);
        }
    }

    __device__ void load_rows(const float* source, i64 stride, int row_count, int channel_count) {
        int first_row = threadIdx.x / 16, c = threadIdx.x % 16 * 4;
        Vec4<float> vecs[8];
#pragma unroll
        for (int i = 0; i < 8; i++) {
            int row = first_row + i * ROWS / 8;
            vecs[i] = load_vec4(source + row * stride + c, row < row_count ? channel_count - c : 0);
        }
#pragma unroll
        for (int i = 0; i < 8; i++) store_aligned_vec4(&data[first_row + i * ROWS / 8][c], vecs[i]);
    }
};

__device__ inline void wait_for_tiles() {
    wait_for_async_copies();
    __syncthreads();
}

// A warp's 16 rows of a GEMM's result, in registers, as MMA fragments of 8 columns. Four adjacent lanes hold the same
// two rows, and each lane holds two columns of every fragment.
template <int COLUMNS>
struct Accumulator {
    static constexpr int FRAGMENTS = COLUMNS / 8;
    float data[FRAGMENTS][4] = {};

    __device__ static int get_row(int i) { return 16 * get_warp_id() + get_lane_id() / 4 + 8 * (i / 2); }
    __device__ static int get_column(int fragment, int i) { return 8 * fragment + 2 * (get_lane_id() % 4) + i % 2; }

    // Call function(fragment, i) for each element of this thread.
    template <typename Function>
    __device__ static void for_each(Function function) {
#pragma unroll
        for (int fragment = 0; fragment < FRAGMENTS; fragment++)
#pragma unroll
            for (int i = 0; i < 4; i++) function(fragment, i);
    }

    __device__ void store_rows(float* destination, i64 stride, int row_count, int column_count) const {
        for_each([&](int f, int i) {
            if (get_row(i) < row_count && get_column(f, i) < column_count)
                destination[get_row(i) * stride + get_column(f, i)] = data[f][i];
        });
    }
};

// out += a b^T, for this warp's rows of `a`. Attention uses it for Q K^T.
__device__ inline void gemm_nt(Accumulator<32>& out, const Tile<float>& a, const Tile<float>& b) {
#pragma unroll 2
    for (int c = 0; c < TILE_WIDTH; c += 4)
        out.for_each([&](int f, int i) {
            Vec4<float> a_vec = reinterpret_cast<const Vec4<float>&>(a.data[out.get_row(i)][c]);
            Vec4<float> b_vec = reinterpret_cast<const Vec4<float>&>(b.data[out.get_column(f, i)][c]);
            out.data[f][i] += dot(a_vec, b_vec);
        });
}

__device__ inline void gemm_nt(Accumulator<64>& out, const Tile<bf16>& a, const Tile<bf16>& b) {
    int row = get_lane_id() % 16, column = get_lane_id() / 16 * 8;  // the four 8 x 8 matrices of a 16 x 16 one
#pragma unroll
    for (int c = 0; c < TILE_WIDTH; c += 16) {
        unsigned a_fragment[4], b_fragment[4];
        load_fragments<false>(a_fragment, &a.data[16 * get_warp_id() + row][c + column]);
#pragma unroll
        for (int f = 0; f < 8; f += 2) {
            load_fragments<false>(b_fragment, &b.data[8 * f + row][c + column]);
            multiply_fragments(out.data[f], a_fragment, b_fragment[0], b_fragment[2]);
            multiply_fragments(out.data[f + 1], a_fragment, b_fragment[1], b_fragment[3]);
        }
    }
}

// out += a b, with `a` in registers. Attention uses it for P V.
__device__ inline void gemm_nn(Accumulator<TILE_WIDTH>& out, const Accumulator<32>& a, const Tile<float>& b) {
#pragma unroll 1
    for (int source_lane = 0; source_lane < 4; source_lane++)  // the four lanes of a row broadcast their elements
        a.for_each([&](int f, int i) {
            float a_element = __shfl_sync(FULL_MASK, a.data[f][i], get_lane_id() / 4 * 4 + source_lane);
            const float* b_row = b.data[8 * f + 2 * source_lane + i % 2];
#pragma unroll
            for (int g = 0; g < out.FRAGMENTS; g++) {
                out.data[g][i / 2 * 2] += a_element * b_row[out.get_column(g, 0)];
                out.data[g][i / 2 * 2 + 1] += a_element * b_row[out.get_column(g, 1)];
            }
        });
}

__device__ inline void gemm_nn(Accumulator<TILE_WIDTH>& out, const Accumulator<64>& a, const Tile<bf16>& b) {
    int row = get_lane_id() % 16, column = get_lane_id() / 16 * 8;
#pragma unroll
    for (int f = 0; f < 8; f += 2) {
        const float *left = a.data[f], *right = a.data[f + 1];  // two C fragments have the layout of one A fragment
        unsigned b_fragment[4], a_fragment[4] = {pack_bf16x2(left[0], left[1]), pack_bf16x2(left[2], left[3]),
                                                 pack_bf16x2(right[0], right[1]), pack_bf16x2(right[2], right[3])};
#pragma unroll
        for (int g = 0; g < out.FRAGMENTS; g += 2) {
            load_fragments<true>(b_fragment, &b.data[8 * f + row][8 * g + column]);
            multiply_fragments(out.data[g], a_fragment, b_fragment[0], b_fragment[1]);
            multiply_fragments(out.data[g + 1], a_fragment, b_fragment[2], b_fragment[3]);
        }
    }
}
