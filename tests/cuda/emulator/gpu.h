// A minimal CUDA runtime that runs the .cu files on a CPU: one fibre per thread, and one block at a time.
//
// The schedule is as adversarial as CUDA allows. One warp runs to its next barrier before another starts, and the
// order of lanes, warps and blocks reverses with each launch. Shared memory is initialised to NaN. So a kernel with a
// race condition computes a wrong result.
#include <setjmp.h>
#include <stdio.h>
#include <string.h>
#include <ucontext.h>

#include <type_traits>
#include <utility>

#define __global__
#define __device__
#define __launch_bounds__(...)

struct Dimensions {
    unsigned x, y;
};
static Dimensions threadIdx, blockIdx, blockDim, gridDim;

namespace emulator {

enum State { RUNNABLE, AT_WARP_SYNC, AT_BARRIER, FINISHED };

struct Copy {
    void* destination;
    const void* source;
};

struct Fibre {
    Copy copies[32];  // pending asynchronous copies
    int copy_count;
    jmp_buf start, suspended;
    State state;
    int line;  // the source line at which it is suspended
    bool is_created;
};

static Fibre fibres[1024];
static char stacks[1024][1 << 15];
static jmp_buf scheduler;
static void (*kernel_body)();
static long block_counter;
static int round_parity;
static char error_message[200];

static void suspend_fibre(State state, int line) {
    Fibre& fibre = fibres[threadIdx.x];
    fibre.state = state, fibre.line = line;
    if (!_setjmp(fibre.suspended)) _longjmp(scheduler, 1);
}

static void report_error(const char* message, int line) {
    if (!*error_message)
        snprintf(error_message, sizeof error_message, "%s (line %d, block %u)", message, line, blockIdx.x);
}

// Run the kernel. This never returns, so `start` stays valid even after a block is aborted.
static void run_fibre() {
    if (_setjmp(fibres[threadIdx.x].start)) kernel_body();
    suspend_fibre(FINISHED, 0);
}

static void create_fibre(int thread) {
    static ucontext_t context;
    getcontext(&context);
    context.uc_stack = {stacks[thread], 0, sizeof stacks[thread]};
    makecontext(&context, run_fibre, 0);
    threadIdx.x = thread, fibres[thread].is_created = true;
    if (!_setjmp(scheduler)) setcontext(&context);
}

__attribute__((noinline)) static void resume_fibre(int thread) {
    threadIdx.x = thread;
    Fibre& fibre = fibres[thread];
    if (!_setjmp(scheduler)) _longjmp(fibre.state == RUNNABLE ? fibre.start : fibre.suspended, 1);
}

static bool check_converged(int first, int count) {
    for (int t = first; t < first + count; t++)
        if (fibres[t].state != fibres[first].state || fibres[t].line != fibres[first].line)
            report_error("threads diverged at a barrier or a shuffle",
                         fibres[t].line ? fibres[t].line : fibres[first].line);
    return !*error_message;
}

static void run_block(bool reverse_order) {
    int warp_count = blockDim.x / 32;
    block_counter++;
    for (int t = 0; t < blockDim.x; t++) fibres[t].state = RUNNABLE, fibres[t].copy_count = 0;
    do {
        for (int w = 0; w < warp_count; w++) {
            int first = 32 * (reverse_order ? warp_count - 1 - w : w);
            do {
                round_parity ^= 1;
                for (int l = 0; l < 32; l++) resume_fibre(first + (reverse_order ? 31 - l : l));
                if (!check_converged(first, 32)) return;
            } while (fibres[first].state == AT_WARP_SYNC);
        }
    } while (check_converged(0, blockDim.x) && fibres[0].state == AT_BARRIER);
}

// Return the values of all 32 lanes. They are double-buffered, since some lanes write again before all have read.
template <typename T>
static const T* gather_lane_values(const T& value, int line) {
    static T buffers[2][32];
    T* buffer = buffers[round_parity];
    buffer[threadIdx.x % 32] = value;
    suspend_fibre(AT_WARP_SYNC, line);
    return buffer;
}

static void poison_shared_memory(void* shared, size_t size, long& block) {
    if (block != block_counter) memset(shared, 0xFF, size);
    block = block_counter;
}

template <typename T>
constexpr char type_code = std::is_pointer_v<T> ? 'P' : std::is_same_v<T, float> ? 'f' : std::is_same_v<T, double> ? 'd'
                           : std::is_same_v<T, int> ? 'i' : std::is_same_v<T, long long> ? 'q' : 'Q';

template <typename... Parameters, size_t... I>
static void call_kernel(void (*kernel)(Parameters...), const char* slots, std::index_sequence<I...>) {
    kernel(*reinterpret_cast<const Parameters*>(slots + 8 * I)...);
}

// CuPy compiles with -ftz=true, which flushes denormal numbers to 0.
struct FlushToZero {
#ifdef __SSE__
    unsigned saved_mxcsr = __builtin_ia32_stmxcsr();
    FlushToZero() { __builtin_ia32_ldmxcsr(saved_mxcsr | 0x8040); }
    ~FlushToZero() { __builtin_ia32_ldmxcsr(saved_mxcsr); }
#endif
};

// Run a grid, and return an error message or "". Each argument has a slot of 8 bytes, and its type is in `codes`.
template <typename... Parameters>
static const char* launch_grid(void (*kernel)(Parameters...), const char* codes, const char* slots,
                               const unsigned* shape) {
    const char expected[] = {type_code<Parameters>..., 0};
    for (size_t i = 0; i < sizeof expected; i++)
        if (codes[i] != expected[i] && !(codes[i] == '0' && (expected[i] == 'P' || expected[i] == 'Q')))
            return "the arguments do not have the kernel's types";
    static struct { decltype(kernel) function; const char* slots; } current;
    current = {kernel, slots};
    kernel_body = [] { call_kernel(current.function, current.slots, std::index_sequence_for<Parameters...>()); };
    gridDim = {shape[0], shape[1]}, blockDim = {shape[2], 1}, *error_message = 0;
    for (int t = 0; t < blockDim.x; t++)
        if (!fibres[t].is_created) create_fibre(t);
    bool reverse_order = shape[3];
    FlushToZero flush_to_zero;
    for (long n = 0, count = long(gridDim.x) * gridDim.y; n < count && !*error_message; n++) {
        long block = reverse_order ? count - 1 - n : n;
        blockIdx = {unsigned(block % gridDim.x), unsigned(block / gridDim.x)};
        run_block(reverse_order != n % 2);
    }
    return error_message;
}

}  // namespace emulator

// These handlers replace g++'s UBSan library. Both reports start with a file name and a line number.
struct Report {
    const char* file;
    int line;
};
extern "C" void __ubsan_handle_type_mismatch_v1(Report* report, void*) {
    emulator::report_error("misaligned address", report->line);
    emulator::suspend_fibre(emulator::FINISHED, 0);
}
extern "C" void __ubsan_handle_out_of_bounds(Report* report, void*) {
    emulator::report_error("array index out of bounds", report->line);
    emulator::suspend_fibre(emulator::FINISHED, 0);
}

#define CALLER_LINE int line = __builtin_LINE()

static void __syncthreads(CALLER_LINE) { emulator::suspend_fibre(emulator::AT_BARRIER, line); }

template <typename T>
static T __shfl_sync(unsigned mask, T value, int source_lane, CALLER_LINE) {
    if (mask != 0xFFFFFFFF) emulator::report_error("the shuffle mask must be 0xFFFFFFFF", line);
    return emulator::gather_lane_values(value, line)[source_lane % 32];
}

template <typename T>
static T __shfl_xor_sync(unsigned mask, T value, int lane_mask, CALLER_LINE) {
    return __shfl_sync(mask, value, threadIdx.x % 32 ^ lane_mask, line);
}

static unsigned __ballot_sync(unsigned, bool vote, CALLER_LINE) {
    const bool* votes = emulator::gather_lane_values(vote, line);
    unsigned bits = 0;
    for (int l = 0; l < 32; l++) bits |= unsigned(votes[l]) << l;
    return bits;
}

extern "C" float expf(float), exp2f(float), logf(float), log2f(float), log1pf(float), sqrtf(float), tanhf(float);
extern "C" float fmaxf(float, float), fminf(float, float);  // <math.h> would double the build time

template <typename T>
static T min(T a, T b) { return a < b ? a : b; }
static int __ffs(unsigned bits) { return __builtin_ffs(bits); }
static float __fmul_rn(float a, float b) { return a * b; }
static unsigned __float_as_uint(float x) { return __builtin_bit_cast(unsigned, x); }
static float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }

// instructions.cuh, from the tables in NVIDIA's PTX manual: cvt.rn.bf16x2.f32, cp.async, ldmatrix and mma.m16n8k16.

static unsigned pack_bf16x2(float low, float high) {
    auto round_to_bfloat16 = [](float x) {
        unsigned bits = __float_as_uint(x);
        return x != x ? 0x7FFF : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
    };
    return round_to_bfloat16(low) | round_to_bfloat16(high) << 16;
}

// Overwrite the destination with NaN now, and defer the copy until it is waited for: the worst case on a GPU.
static void start_async_copy(void* destination, const void* source, bool in_bounds, CALLER_LINE) {
    emulator::Fibre& fibre = emulator::fibres[threadIdx.x];
    if (size_t(destination) % 16 || size_t(source) % 16)
        return emulator::report_error("misaligned asynchronous copy", line);
    if (fibre.copy_count == 32) return emulator::report_error("more than 32 pending asynchronous copies", line);
    memset(destination, 0xFF, 16);
    fibre.copies[fibre.copy_count++] = {destination, in_bounds ? source : nullptr};
}

static void wait_for_async_copies() {
    for (emulator::Fibre& fibre = emulator::fibres[threadIdx.x]; fibre.copy_count;) {
        auto [destination, source] = fibre.copies[--fibre.copy_count];
        source ? memcpy(destination, source, 16) : memset(destination, 0, 16);
    }
}

template <bool TRANSPOSED>
static void load_fragments(unsigned (&pairs)[4], const unsigned short* row, CALLER_LINE) {
    if (size_t(row) % 16) emulator::report_error("misaligned ldmatrix row", line);
    const unsigned short* const* rows = emulator::gather_lane_values(row, line);
    int group = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
    for (int m = 0; m < 4; m++) {
        auto get_element = [&](int i) {
            return unsigned(TRANSPOSED ? rows[8 * m + i][group] : rows[8 * m + group][i]);
        };
        pairs[m] = get_element(2 * t) | get_element(2 * t + 1) << 16;
    }
}

static void multiply_fragments(float (&c)[4], const unsigned (&a)[4], unsigned b0, unsigned b1, CALLER_LINE) {
    struct Fragments { unsigned a[4], b[2]; };
    const Fragments* lanes = emulator::gather_lane_values(Fragments{{a[0], a[1], a[2], a[3]}, {b0, b1}}, line);
    for (int i = 0; i < 4; i++) {
        int row = threadIdx.x % 32 / 4 + 8 * (i / 2), column = 2 * (threadIdx.x % 4) + i % 2;
        for (int k = 0; k < 16; k += 2) {
            unsigned left = lanes[row % 8 * 4 + k % 8 / 2].a[row / 8 + k / 8 * 2];
            unsigned right = lanes[column * 4 + k % 8 / 2].b[k / 8];
            c[i] += __uint_as_float(left << 16) * __uint_as_float(right << 16);
            c[i] += __uint_as_float(left & 0xFFFF0000) * __uint_as_float(right & 0xFFFF0000);
        }
    }
}

#line 1
