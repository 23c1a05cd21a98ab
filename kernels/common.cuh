// Shared by all kernels. gwas_mpi/backend/layout.py describes packed rows and tables; base.py, each contract.

typedef unsigned char u8;
typedef unsigned int u32;
typedef long long i64;
typedef unsigned long long u64;

enum {
    CHUNK = 256,  // samples in 64 packed bytes
    BLOCK = 256,  // the most variants in a sweep
    UNIT = 16,    // the table entry for one allele
};
#define WARP 0xffffffffu

// The table entries of samples 0, 2, 4 and 6 of `codes`, one a byte.
__device__ __forceinline__ u32 decode_even(u32 table, u32 codes) { return __byte_perm(table, 0, codes & 0x3333); }

// Sixteen samples in the order of digits: 0 2 4 6, 1 3 5 7, 8 10 12 14, 9 11 13 15.
__device__ __forceinline__ void decode(u32 table, u32 codes, u32 (&out)[4]) {
#pragma unroll
    for (int part = 0; part < 4; ++part) out[part] = decode_even(table, codes >> (16 * (part / 2) + 2 * (part % 2)));
}

// Which of sixteen samples is at `byte` of `part`, in that order.
__device__ __forceinline__ int sample_at(int part, int byte) { return 8 * (part / 2) + 2 * byte + part % 2; }

// Where the sixteen samples of packed word `word` lie in a row of digits, in units of 16 bytes. Within a chunk the
// 4 x 4 words are transposed, so that the four threads of an mma group read neighbouring bytes.
__device__ __forceinline__ i64 digit_slot(i64 word) { return (word & ~15ll) | (word & 3) << 2 | (word >> 2 & 3); }

// As gwas_mpi.streams.hashed.
__device__ __forceinline__ u32 hashed(u32 key, u32 counter) {
    u32 x = counter * 0x9E3779B1u + key;
    x = (x ^ x >> 16) * 0x7FEB352Du;
    x = (x ^ x >> 15) * 0x846CA68Bu;
    return x ^ x >> 16;
}

__device__ __forceinline__ void atomic_add(i64* cell, i64 value) {
    atomicAdd(reinterpret_cast<u64*>(cell), (u64)value);
}

template <typename T>
__device__ __forceinline__ T warp_sum(T value) {
    for (int gap = 16; gap; gap /= 2) value += __shfl_xor_sync(WARP, value, gap);
    return value;
}

__device__ __forceinline__ float warp_max(float value) {
    for (int gap = 16; gap; gap /= 2) value = fmaxf(value, __shfl_xor_sync(WARP, value, gap));
    return value;
}

// Starts a copy of 16 bytes from global to shared memory. It is complete after `await_copies`.
__device__ __forceinline__ void start_copy(uint4* to, const void* from) {
#if __CUDA_ARCH__ >= 800
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"((u32)__cvta_generic_to_shared(to)),
                 "l"(__cvta_generic_to_global(from))
                 : "memory");
#else
    *to = *static_cast<const uint4*>(from);
#endif
}

// Asks for the 128 bytes at `from` to be brought to the second-level cache.
__device__ __forceinline__ void prefetch(const void* from) {
#ifdef __CUDA_ARCH__
    asm volatile("prefetch.global.L2 [%0];" ::"l"(__cvta_generic_to_global(from)));
#endif
}

// Waits for the whole block's copies.
__device__ __forceinline__ void await_copies() {
#if __CUDA_ARCH__ >= 800
    asm volatile("cp.async.wait_all;" ::: "memory");
#endif
    __syncthreads();
}

// One warp's c[16 x 8] += a[16 x 32] b[32 x 8] on signed bytes. With g = lane / 4 and t = lane % 4, a thread holds
//   a[0], a[2]: row g, and a[1], a[3]: row g + 8;    b[0], b[1]: column g;
//   a[0], a[1], b[0]: depths 4t to 4t + 3;           a[2], a[3], b[1]: depths 16 + 4t to 19 + 4t;
//   c[0], c[1]: row g, and c[2], c[3]: row g + 8, of columns 2t and 2t + 1.
#ifndef MMA_PROVIDED
__device__ __forceinline__ void mma(int (&c)[4], const u32 (&a)[4], const u32 (&b)[2]) {
#if __CUDA_ARCH__ >= 800
    asm volatile(
        "mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
        : "+r"(c[0]), "+r"(c[1]), "+r"(c[2]), "+r"(c[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
#elif __CUDA_ARCH__ >= 750
    // Turing's instruction is a quarter of the size, with the same layout.
#pragma unroll
    for (int part = 0; part < 4; ++part)
        asm volatile("mma.sync.aligned.m8n8k16.row.col.s32.s8.s8.s32 {%0,%1}, {%2}, {%3}, {%0,%1};"
                     : "+r"(c[2 * (part % 2)]), "+r"(c[2 * (part % 2) + 1])
                     : "r"(a[part]), "r"(b[part / 2]));
#else
    const int lane = threadIdx.x % 32;
#pragma unroll 1
    for (int t = 0; t < 4; ++t) {
#pragma unroll
        for (int half = 0; half < 2; ++half) {
            const int upper = __shfl_sync(WARP, a[2 * half], lane / 4 * 4 + t);
            const int lower = __shfl_sync(WARP, a[2 * half + 1], lane / 4 * 4 + t);
#pragma unroll
            for (int side = 0; side < 2; ++side) {
                const int column = __shfl_sync(WARP, b[half], 4 * (lane % 4 * 2 + side) + t);
                c[side] = __dp4a(upper, column, c[side]);
                c[2 + side] = __dp4a(lower, column, c[2 + side]);
            }
        }
    }
#endif
}
#endif
