// Sampling's time is the number of passes that one block makes over one row of logits. Only the token id is copied to
// the host.
//
// Nothing is sorted. Top-k finds its threshold by radix selection. A token is drawn with the Gumbel-max trick, and
// top-p is rejection sampling: if the more probable tokens already sum to top_p, then the drawn token and all less
// probable ones are excluded, and the argmax is repeated. Most rows need one iteration.
#include "common.cuh"
#include "randomness.cuh"

// Return an integer that sorts as `score` does. In a tie, the lower token id has the greater key.
__device__ inline u64 make_sort_key(float score, int token) {
    unsigned bits = __float_as_uint(score == 0.0f ? 0.0f : score);  // -0 ties with 0
    return u64(bits >> 31 ? ~bits : bits | 0x80000000u) << 32 | ~unsigned(token);
}

__device__ inline int extract_token(u64 sort_key) { return ~unsigned(sort_key); }

struct LogitRow {
    const float* logits;
    int vocab_size;

    // Reduce term(logit, token) over the tokens whose sort key is at least `threshold`. Every thread gets the result.
    template <typename T, typename Op, typename Term>
    __device__ T reduce_tokens(u64 threshold, Op op, Term term) const {
        T result = 0;
        for (int start = 4 * threadIdx.x; start < vocab_size; start += 4 * blockDim.x) {
            Vec4<float> vec = load_vec4(logits + start, vocab_size - start);
#pragma unroll
            for (int i = 0; i < 4; i++)
                if (start + i < vocab_size && make_sort_key(vec.data[i], start + i) >= threshold)
                    result = op(result, T(term(vec.data[i], start + i)));
        }
        return block_reduce(result, op);
    }

    // Return a threshold that exactly k sort keys reach, determined one bit at a time.
    __device__ u64 find_top_k_threshold(int k) const {
        u64 threshold = 0;
        int count = vocab_size;
        for (u64 bit = u64(1) << 63; count > k; bit /= 2) {
            int new_count = reduce_tokens<int>(threshold | bit, Sum(), [](float, int) { return 1; });
            if (new_count >= k) threshold |= bit, count = new_count;
        }
        return threshold;
    }
};

// The columns of `sampling_params`. A temperature of 0 selects greedy decoding.
enum { TEMPERATURE, TOP_K, TOP_P, KEY_LOW, KEY_HIGH, PARAM_COUNT };

__global__ void __launch_bounds__(1024) sample(int* tokens, const float* logits, i64 logits_stride,
                                               const double* sampling_params, int vocab_size) {
    LogitRow row = {logits + blockIdx.x * logits_stride, vocab_size};
    const double* params = sampling_params + i64(PARAM_COUNT) * blockIdx.x;
    auto logit_key = [](float logit, int token) { return make_sort_key(logit, token); };
    int selected = extract_token(row.reduce_tokens<u64>(0, Max(), logit_key));
    if (params[TEMPERATURE] > 0) {
        float max_logit = row.logits[selected], inverse_temperature = 1 / params[TEMPERATURE];
        u64 threshold = row.find_top_k_threshold(int(params[TOP_K]));
        u64 rng_key = u64(params[KEY_LOW]) | u64(params[KEY_HIGH]) << 32;
        auto weight = [&](float logit, int) { return expf((logit - max_logit) * inverse_temperature); };
        auto gumbel_key = [&](float logit, int token) {  // log(weight / e), where e is an exponential variate
            float uniform = fminf((generate_random_bits(rng_key, token) + 0.5f) * 0x1p-32f, 1.0f - 0x1p-24f);
            return make_sort_key((logit - max_logit) * inverse_temperature - logf(-log1pf(-uniform)), token);
        };
        double nucleus_mass =
            params[TOP_P] < 1 ? params[TOP_P] * row.reduce_tokens<double>(threshold, Sum(), weight) : 0;
        while (true) {
            selected = extract_token(row.reduce_tokens<u64>(threshold, Max(), gumbel_key));
            if (params[TOP_P] >= 1) break;
            threshold = make_sort_key(row.logits[selected], selected) + 1;
            double mass_above = row.reduce_tokens<double>(threshold, Sum(), weight);
            if (!(mass_above > 0 && mass_above >= nucleus_mass)) break;  // negated so that a NaN ends the loop too
        }
    }
    if (threadIdx.x == 0) tokens[blockIdx.x] = selected;
}

__global__ void apply_repetition_penalty(float* logits, const int* seen, int seen_count, float penalty) {
    if (get_global_thread_id() >= seen_count) return;
    float& logit = logits[seen[get_global_thread_id()]];
    logit = logit > 0.0f ? logit / penalty : logit * penalty;
}
