// Inline PTX for the instructions that C++ cannot express. They need compute capability 8.0.
// Without a CUDA compiler, tests/cuda/emulator/gpu.h defines these functions.
#ifdef __CUDACC__

// Round two floats to the nearest bfloat16, and pack them into one register.
__device__ inline unsigned pack_bf16x2(float low, float high) {
    unsigned pair;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
}

// Start an asynchronous copy of 16 bytes from global to shared memory. Unless `in_bounds`, it writes zeros.
__device__ inline void start_async_copy(void* destination, const void* source, bool in_bounds) {
    unsigned address = unsigned(__cvta_generic_to_shared(destination));
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
                 :: "r"(address), "l"(__cvta_generic_to_global(source)), "r"(in_bounds ? 16 : 0) : "memory");
}

// Wait until this thread's asynchronous copies are complete.
__device__ inline void wait_for_async_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// Load four 8 x 8 matrices from shared memory into the warp's registers. Lane 8m + r passes the address of row r of
// matrix m. Of each matrix, lane 4g + t receives elements 2t and 2t + 1 of row g, or if TRANSPOSED of column g.
template <bool TRANSPOSED>
__device__ inline void load_fragments(unsigned (&pairs)[4], const bf16* row) {
    unsigned address = unsigned(__cvta_generic_to_shared(row));
    if constexpr (TRANSPOSED)
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(pairs[0]), "=r"(pairs[1]), "=r"(pairs[2]), "=r"(pairs[3]) : "r"(address) : "memory");
    else
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(pairs[0]), "=r"(pairs[1]), "=r"(pairs[2]), "=r"(pairs[3]) : "r"(address) : "memory");
}

// C (16 x 8) += A (16 x 16) B (16 x 8), by one warp on a tensor core. The fragments of lane 4g + t are:
//   of A: (g, 2t), (g + 8, 2t), (g, 2t + 8), (g + 8, 2t + 8), each with the element in the next column
//   of B: (2t, g), (2t + 8, g), each with the element in the next row
//   of C: (g, 2t), (g + 8, 2t), each with the element in the next column
__device__ inline void multiply_fragments(float (&c)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
    asm volatile("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 "
                 "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
                 : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

#endif
