// The dosage product on tensor cores: sums[row, variant] += words[row, :] . plane(levels[variant, :]).
//
// A block of 128 threads owns 128 variants (grid x), 8 * TILES rows of words (grid y) and `span` chunks of samples
// (grid z). A warp owns 32 of the variants. Both factors are split in registers into their last seven bits and the
// rest, so that four byte products make one of 16 bits. `span` is at most 256, so that 32-bit sums cannot overflow.
#include "common.cuh"

enum { LEVEL, SQUARE_LOW, SQUARE_HIGH, MISSING, SQUARE_BITS = 13 };

// `plane` of the two levels in `pair`.
__device__ __forceinline__ u32 plane_of(u32 pair, int plane) {
    if (plane == LEVEL) return pair;
    if (plane == MISSING) return pair >> 15 & 0x10001;
    const int first = (short)pair, second = (int)pair >> 16, shift = plane == SQUARE_HIGH ? SQUARE_BITS : 0;
    const u32 mask = (1 << SQUARE_BITS) - 1;
    return ((u32)(first * first) >> shift & mask) | ((u32)(second * second) >> shift & mask) << 16;
}

// Four values of at most 14 bits and a sign, as bytes: each is low + 128 * high.
__device__ __forceinline__ void split(u32 first, u32 second, u32& low, u32& high) {
    low = __byte_perm(first, second, 0x6420) & 0x7f7f7f7f;
    high = __byte_perm(first << 1, second << 1, 0x7531);
}

template <int TILES>
__device__ __forceinline__ void dot_words(const u32* __restrict__ levels, const u32* __restrict__ words, i64* sums,
                                          int n_variants, int n_rows, int n_chunks, int span, int plane) {
    const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
    const int first_variant = blockIdx.x * 128 + threadIdx.x / 32 * 32 + g, first_row = blockIdx.y * 8 * TILES;
    const int row_length = n_chunks * (CHUNK / 8), stop = min(n_chunks, (int)(blockIdx.z + 1) * span) * (CHUNK / 8);

    // A step takes 32 samples, eight a thread. Past the last row or variant, the last is read again and dropped.
    int total[2][TILES][3][4] = {};
    for (int at = blockIdx.z * span * (CHUNK / 8) + t; at < stop; at += 4) {
        u32 a[2][2][4];
#pragma unroll
        for (int v = 0; v < 4; ++v) {
            const i64 variant = min(first_variant + 8 * v, n_variants - 1);
            const uint4 x = reinterpret_cast<const uint4*>(levels)[variant * row_length + at];
            split(plane_of(x.x, plane), plane_of(x.y, plane), a[v / 2][0][v % 2], a[v / 2][1][v % 2]);
            split(plane_of(x.z, plane), plane_of(x.w, plane), a[v / 2][0][2 + v % 2], a[v / 2][1][2 + v % 2]);
        }
#pragma unroll
        for (int tile = 0; tile < TILES; ++tile) {
            const i64 row = min(first_row + 8 * tile + g, n_rows - 1);
            const uint4 w = reinterpret_cast<const uint4*>(words)[row * row_length + at];
            u32 b[2][2];
            split(w.x, w.y, b[0][0], b[1][0]);
            split(w.z, w.w, b[0][1], b[1][1]);
#pragma unroll
            for (int m = 0; m < 2; ++m)
#pragma unroll
                for (int part = 0; part < 4; ++part)
                    mma(total[m][tile][part / 2 + part % 2], a[m][part / 2], b[part % 2]);
        }
    }
#pragma unroll
    for (int m = 0; m < 2; ++m)
#pragma unroll
        for (int tile = 0; tile < TILES; ++tile)
#pragma unroll
            for (int c = 0; c < 4; ++c) {
                const int variant = first_variant + 16 * m + 8 * (c / 2), row = first_row + 8 * tile + 2 * t + c % 2;
                const i64 sum = total[m][tile][0][c] + 128ll * total[m][tile][1][c] + 16384ll * total[m][tile][2][c];
                if (variant < n_variants && row < n_rows) atomic_add(&sums[(i64)row * n_variants + variant], sum);
            }
}

#define INSTANCE(ROWS)                                                                                          \
    extern "C" __global__ void __launch_bounds__(128) dot_words_##ROWS(                                         \
        const u32* levels, const u32* words, i64* sums, int n_variants, int n_rows, int n_chunks, int span,     \
        int plane) {                                                                                            \
        dot_words<ROWS / 8>(levels, words, sums, n_variants, n_rows, n_chunks, span, plane);                    \
    }
INSTANCE(8)
INSTANCE(32)
