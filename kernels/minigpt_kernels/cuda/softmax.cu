// Softmax is memory-bound. One block computes one row: it reads the row once for its maximum and its sum of
// exponentials (online softmax), and once more, from the cache, to write the probabilities.
#include "common.cuh"
#include "softmax.cuh"

__global__ void softmax(float* out, const float* scores, int width) {
    const float* row = scores + i64(blockIdx.x) * width;
    SoftmaxStatistics statistics(row, width);
    for (int c = 4 * threadIdx.x; c < width; c += 4 * blockDim.x) {
        Vec4<float> x = load_vec4(row + c, width - c);
        for (int i = 0; i < 4; i++) x.data[i] = expf(x.data[i] - statistics.row_max) / statistics.row_sum;
        store_vec4(out + i64(blockIdx.x) * width + c, width - c, x);
    }
}
