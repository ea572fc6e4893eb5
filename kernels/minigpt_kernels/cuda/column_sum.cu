// Column sums of a tall matrix are memory-bound, and one thread per column would leave most of the GPU idle. So the
// reduction has two stages: another kernel writes partial sums over groups of rows, and this one adds them in a fixed
// order.
#include "common.cuh"

constexpr int WARPS = 8;

// A block reduces 32 columns, and each of its warps every eighth row of `partial_sums`.
__global__ void accumulate_partial_sums(float* total, const float* partial_sums, int row_count, int width) {
    __shared__ float warp_sums[WARPS][32];
    int column = blockIdx.x * 32 + get_lane_id();
    float sum = 0.0f;
    if (column < width) {
#pragma unroll 8
        for (i64 row = get_warp_id(); row < row_count; row += WARPS) sum += partial_sums[row * width + column];
    }
    warp_sums[get_warp_id()][get_lane_id()] = sum;
    __syncthreads();
    if (get_warp_id() == 0 && column < width) {
        for (int warp = 1; warp < WARPS; warp++) sum += warp_sums[warp][get_lane_id()];
        total[column] += sum;
    }
}
