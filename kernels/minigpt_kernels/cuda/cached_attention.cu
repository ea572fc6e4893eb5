// Decode attention reads each cached key and value once, so it is memory-bound, and latency-bound in a short context.
// A block computes one head of one token. A group of 16 threads covers a key, with 4 channels for each thread, and
// issues the loads of 8 keys before it uses any: so the block has 256 keys and values in flight.
// Each group keeps its own online softmax, and the groups' results are merged at the end.
//
// Blocks cannot synchronise with each other, so the tokens of this launch are read from `qkv`, never from the cache.
#include "common.cuh"

constexpr int THREADS = 512, TILE_WIDTH = 64, GROUP_SIZE = TILE_WIDTH / 4, GROUPS = THREADS / GROUP_SIZE;
constexpr int KEYS_PER_GROUP = 8;  // in one iteration

// The grid is (tokens x heads, channel tiles). The cache is (slots, capacity, 2C), with keys before values.
__global__ void __launch_bounds__(THREADS) cached_attention(
    float* out, float* cache, const float* qkv, const int* slots, const int* positions, int capacity, int head_count,
    int head_size, float scale) {
    __shared__ Vec4<float> group_outputs[GROUPS][GROUP_SIZE];
    i64 token = blockIdx.x / head_count, width = i64(head_count) * head_size;
    i64 head_offset = blockIdx.x % head_count * head_size;
    int slot = slots[token], position = positions[token], first_channel = TILE_WIDTH * blockIdx.y;
    int group = threadIdx.x / GROUP_SIZE, group_lane = threadIdx.x % GROUP_SIZE, c = first_channel + 4 * group_lane;
    const float* query = qkv + token * 3 * width + head_offset;
    float* slot_cache = cache + i64(slot) * capacity * 2 * width + head_offset;

    Vec4<float> q = load_vec4(query + c, head_size - c), output = {};
    float row_max = LOWEST, row_sum = 0.0f;
    for (int start = 0; start <= position; start += KEYS_PER_GROUP * GROUPS) {
        const float* key_rows[KEYS_PER_GROUP];
        Vec4<float> keys[KEYS_PER_GROUP], values[KEYS_PER_GROUP];
#pragma unroll
        for (int i = 0; i < KEYS_PER_GROUP; i++) {
            int key_position = min(start + i * GROUPS + group, position), distance = position - key_position;
            bool is_new = distance <= token && slots[token - distance] == slot;
            key_rows[i] = is_new ? query - distance * 3 * width + width : slot_cache + key_position * 2 * width;
        }
#pragma unroll
        for (int i = 0; i < KEYS_PER_GROUP; i++) {
            keys[i] = load_vec4(key_rows[i] + c, head_size - c);
            values[i] = load_vec4(key_rows[i] + width + c, head_size - c);
        }
#pragma unroll
        for (int i = 0; i < KEYS_PER_GROUP; i++) {
            if (start + i * GROUPS + 2 * get_warp_id() > position) break;  // warp-uniform, as the shuffles require
            float score = dot(q, keys[i]);
#pragma unroll 1
            for (int d = 4 * group_lane; d < head_size; d += TILE_WIDTH)  // the other channel tiles, if any
                if (d != c)
                    score += dot(load_vec4(query + d, head_size - d), load_vec4(key_rows[i] + d, head_size - d));
            score = warp_reduce(score, Sum(), GROUP_SIZE) * scale;
            if (start + i * GROUPS + group > position) continue;
            float new_max = fmaxf(row_max, score), rescale = expf(row_max - new_max), weight = expf(score - new_max);
            row_max = new_max;
            row_sum = row_sum * rescale + weight;
            for (int j = 0; j < 4; j++) output.data[j] = output.data[j] * rescale + weight * values[i].data[j];
        }
    }
    if (group < 2) {  // group 0 stores the new key in the cache, and group 1 the new value
        Vec4<float> entry = load_vec4(query + (1 + group) * width + c, head_size - c);
        store_vec4(slot_cache + (2 * i64(position) + group) * width + c, head_size - c, entry);
    }

    float rescale = expf(row_max - block_reduce(row_max, Max()));
    for (int j = 0; j < 4; j++) group_outputs[group][group_lane].data[j] = output.data[j] * rescale;
    row_sum = block_reduce(group_lane == 0 ? row_sum * rescale : 0.0f, Sum());  // its barriers cover `group_outputs`
    if (int channel = first_channel + threadIdx.x; threadIdx.x < TILE_WIDTH && channel < head_size) {
        float sum = 0.0f;
        for (int g = 0; g < GROUPS; g++) sum += group_outputs[g][threadIdx.x / 4].data[threadIdx.x % 4];
        out[token * width + head_offset + channel] = sum / row_sum;
    }
}
