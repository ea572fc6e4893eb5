// Cross-entropy is memory-bound: the logits are the model's largest array. The forward reads them once, with online
// softmax. The backward overwrites them with their gradient. The probabilities are never materialised.
#include "common.cuh"
#include "softmax.cuh"

// One block computes one row.
__global__ void log_probs(float* out, float* logsumexp, const float* logits, i64 logits_stride, const int* targets,
                          int vocab_size) {
    const float* row = logits + blockIdx.x * logits_stride;
    SoftmaxStatistics statistics(row, vocab_size);
    float row_logsumexp = statistics.row_max + logf(statistics.row_sum);
    if (threadIdx.x == 0) {
        out[blockIdx.x] = row[targets[blockIdx.x]] - row_logsumexp;
        logsumexp[blockIdx.x] = row_logsumexp;
    }
}

__global__ void log_probs_backward(float* logits, i64 logits_stride, const float* d_out, const int* targets,
                                   const float* logsumexp, int vocab_size) {
    float* row = logits + blockIdx.x * logits_stride;
    float d = d_out[blockIdx.x], row_logsumexp = logsumexp[blockIdx.x];
    int target = targets[blockIdx.x];
    for (int v = 4 * threadIdx.x; v < vocab_size; v += 4 * blockDim.x) {
        Vec4<float> x = load_vec4(row + v, vocab_size - v);
        for (int i = 0; i < 4; i++) x.data[i] = d * (float(v + i == target) - expf(x.data[i] - row_logsumexp));
        store_vec4(row + v, vocab_size - v, x);
    }
}
