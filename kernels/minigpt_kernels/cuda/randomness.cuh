// The counter-based RNG of ops/randomness.py. It has no state, so threads generate their numbers independently.

__device__ inline unsigned mix_bits(unsigned bits) {
    bits = (bits ^ bits >> 16) * 0x85EBCA6Bu;
    bits = (bits ^ bits >> 13) * 0xC2B2AE35u;
    return bits ^ bits >> 16;
}

// Return 32 random bits. The uniform number at `counter` in the stream of `key` is (bits + 0.5) / 2^32.
__device__ inline unsigned generate_random_bits(u64 key, i64 counter) {
    return mix_bits(mix_bits(unsigned(key + counter)) ^ unsigned(key >> 32));
}
