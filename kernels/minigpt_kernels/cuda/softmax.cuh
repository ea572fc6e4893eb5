// A row's maximum, and its sum of exp(x - maximum), in one pass. Every thread of the block must construct it.
struct SoftmaxStatistics {
    float row_max, row_sum;

    __device__ SoftmaxStatistics(const float* row, int width) {
        float thread_max = LOWEST, thread_sum = 0.0f;
        for (int c = 4 * threadIdx.x; c < width; c += 4 * blockDim.x) {
            Vec4<float> x = load_vec4(row + c, width - c, LOWEST);
            float new_max = fmaxf(thread_max, fmaxf(fmaxf(x.data[0], x.data[1]), fmaxf(x.data[2], x.data[3])));
            thread_sum *= expf(thread_max - new_max);
            thread_max = new_max;
            for (int i = 0; i < 4; i++) thread_sum += expf(x.data[i] - thread_max);
        }
        row_max = block_reduce(thread_max, Max());
        row_sum = block_reduce(thread_sum * expf(thread_max - row_max), Sum());
    }
};
