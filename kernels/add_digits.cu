// XB on tensor cores: out[row, sample] += offset + the sum over slices of scale * digits[row, :] . X[sample, :].
//
// A block of 128 threads owns one chunk of samples (grid x) and 8 * TILES rows (grid y), over all variants. A warp
// owns 64 of the samples, and a thread writes 8 neighbouring ones. The sum runs over variants, so a thread decodes
// 8 variants x 8 samples and transposes them in registers. Stages of 128 variants pass through two shared buffers.
// `out` covers the chunks of a packed row (of `row_chunks`) from `origin` on.
//
// If `finds_peaks`, it also does what find_peaks in quantize.cu would do for the rows that it has written.
#include "common.cuh"

constexpr int DEPTH = 128;

// Byte j of out[i] is byte i of in[j].
__device__ __forceinline__ void transpose(const u32* in, u32 (&out)[4]) {
    const u32 low01 = __byte_perm(in[0], in[1], 0x5140), high01 = __byte_perm(in[0], in[1], 0x7362);
    const u32 low23 = __byte_perm(in[2], in[3], 0x5140), high23 = __byte_perm(in[2], in[3], 0x7362);
    out[0] = __byte_perm(low01, low23, 0x5410), out[1] = __byte_perm(low01, low23, 0x7632);
    out[2] = __byte_perm(high01, high23, 0x5410), out[3] = __byte_perm(high01, high23, 0x7632);
}

__device__ __forceinline__ void load_eight(const float* from, float4 (&out)[2]) {
    out[0] = reinterpret_cast<const float4*>(from)[0], out[1] = reinterpret_cast<const float4*>(from)[1];
}

// Where each row's weights are, and its largest weighted magnitude so far; null unless peaks are wanted.
struct Peaks {
    const float* weights;
    const int* weight_of_row;
    int* largest;
};

template <int TILES>
__device__ __forceinline__ void add_slice(const u8* __restrict__ codes, const u32* __restrict__ tables,
                                          const u8* __restrict__ digits, const float* __restrict__ scale,
                                          const float* __restrict__ offset, float* out, Peaks peaks, int n_variants,
                                          int n_rows, int row_chunks, int origin, int n_slices, int slice) {
    constexpr int ROWS = 8 * TILES;
    __shared__ uint4 staged_codes[2][DEPTH][4];  // pieces are swizzled by variant / 8, against bank conflicts
    __shared__ uint4 staged_digits[2][ROWS][DEPTH / 16 + 2];
    __shared__ uint4 staged_tables[2][DEPTH / 4];
    __shared__ float warp_peaks[ROWS][4];
    const int warp = threadIdx.x / 32, g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
    const int first_row = blockIdx.y * ROWS, n_stages = (n_variants + DEPTH - 1) / DEPTH;
    const i64 n_chunks = gridDim.x, digit_stride = (n_variants + CHUNK - 1) / CHUNK * CHUNK;

    // Past the last variant the digits are zero, so the last one's codes can stand in.
    auto stage = [&](int s) {
        for (int piece = threadIdx.x; piece < 4 * DEPTH; piece += 128) {
            const i64 variant = min(s * DEPTH + piece / 4, n_variants - 1);
            start_copy(&staged_codes[s % 2][piece / 4][(piece ^ piece / 32) % 4],
                       codes + (variant * row_chunks + origin + blockIdx.x) * 64 + piece % 4 * 16);
        }
        for (int piece = threadIdx.x; piece < 8 * ROWS; piece += 128) {
            const i64 row = min(first_row + piece / 8, n_rows - 1) * n_slices + slice;
            start_copy(&staged_digits[s % 2][piece / 8][piece % 8],
                       digits + row * digit_stride + s * DEPTH + piece % 8 * 16);
        }
        const int variant = min(s * DEPTH + (int)threadIdx.x, n_variants - 1);
        reinterpret_cast<u32*>(staged_tables[s % 2])[threadIdx.x] = tables[variant];
    };

    int total[4][TILES][4] = {};
    stage(0);
    // Memory bounds a sweep's update, so the rows travel to the cache while their change is computed.
    for (int line = threadIdx.x; line < 8 * min(ROWS, n_rows - first_row); line += 128)
        prefetch(out + ((first_row + line / 8) * n_chunks + blockIdx.x) * CHUNK + line % 8 * 32);
    for (int s = 0; s < n_stages; ++s) {
        await_copies();
        if (s + 1 < n_stages) stage(s + 1);
#pragma unroll
        for (int step = 0; step < DEPTH / 32; ++step) {
            const int first = 32 * step + 8 * t;
            const uint4 low = staged_tables[s % 2][first / 4], high = staged_tables[s % 2][first / 4 + 1];
            const u32 table[8] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
            u32 decoded[2][8], x[2][2][4];  // x[even or odd sample][low or high variants][pair of samples]
#pragma unroll
            for (int v = 0; v < 8; ++v) {
                const uint4* piece = &staged_codes[s % 2][first + v][warp ^ t];
                const u32 packed = reinterpret_cast<const unsigned short*>(piece)[g];
                decoded[0][v] = decode_even(table[v], packed), decoded[1][v] = decode_even(table[v], packed >> 2);
            }
#pragma unroll
            for (int part = 0; part < 4; ++part) transpose(&decoded[part / 2][4 * (part % 2)], x[part / 2][part % 2]);
#pragma unroll
            for (int tile = 0; tile < TILES; ++tile) {
                const uint2 d = reinterpret_cast<const uint2*>(staged_digits[s % 2][8 * tile + g])[first / 8];
                const u32 b[2] = {d.x, d.y};
#pragma unroll
                for (int m = 0; m < 4; ++m) {
                    const u32 a[4] = {x[0][0][m], x[1][0][m], x[0][1][m], x[1][1][m]};
                    mma(total[m][tile], a, b);
                }
            }
        }
    }

    // A thread writes two rows of each tile. Past the last row, the last is read again and the result is dropped.
    const int first_sample = blockIdx.x * CHUNK + 64 * warp + 8 * g;
#pragma unroll
    for (int tile = 0; tile < TILES; ++tile) {
        float4 values[2][2], weights[2][2] = {};
        float factor[2], shift[2];
#pragma unroll
        for (int side = 0; side < 2; ++side) {
            const int row = min(first_row + 8 * tile + 2 * t + side, n_rows - 1);
            factor[side] = scale[row * n_slices + slice], shift[side] = slice == n_slices - 1 ? offset[row] : 0.f;
            load_eight(out + row * n_chunks * CHUNK + first_sample, values[side]);
            if (peaks.largest)
                load_eight(peaks.weights + peaks.weight_of_row[row] * n_chunks * CHUNK + first_sample, weights[side]);
        }
#pragma unroll
        for (int side = 0; side < 2; ++side) {
            const int row = first_row + 8 * tile + 2 * t + side;
            float largest = 0;
#pragma unroll
            for (int half = 0; half < 2; ++half) {
                float4 v = values[side][half];
                const float4 w = weights[side][half];
                v.x += factor[side] * total[2 * half][tile][side] + shift[side];
                v.y += factor[side] * total[2 * half][tile][2 + side] + shift[side];
                v.z += factor[side] * total[2 * half + 1][tile][side] + shift[side];
                v.w += factor[side] * total[2 * half + 1][tile][2 + side] + shift[side];
                if (row < n_rows) reinterpret_cast<float4*>(out + row * n_chunks * CHUNK + first_sample)[half] = v;
                largest = fmaxf(largest, fmaxf(fabsf(v.x * w.x), fabsf(v.y * w.y)));
                largest = fmaxf(largest, fmaxf(fabsf(v.z * w.z), fabsf(v.w * w.w)));
            }
            if (!peaks.largest) continue;
#pragma unroll
            for (int gap = 4; gap < 32; gap *= 2) largest = fmaxf(largest, __shfl_xor_sync(WARP, largest, gap));
            if (g == 0) warp_peaks[8 * tile + 2 * t + side][warp] = largest;
        }
    }
    __syncthreads();  // the next slice also stages into the same buffers
    if (peaks.largest && threadIdx.x < min(ROWS, n_rows - first_row)) {
        const float* own = warp_peaks[threadIdx.x];
        const float largest = fmaxf(fmaxf(own[0], own[1]), fmaxf(own[2], own[3]));
        atomicMax(&peaks.largest[first_row + threadIdx.x], __float_as_int(largest));  // magnitudes order as their bits
    }
}

#define INSTANCE(ROWS)                                                                                              \
    extern "C" __global__ void __launch_bounds__(128) add_digits_##ROWS(                                            \
        const u8* codes, const u32* tables, const u8* digits, const float* scale, const float* offset, float* out,  \
        const float* weights, const int* weight_of_row, int* peak, int finds_peaks, int n_variants, int n_rows,     \
        int row_chunks, int origin, int n_slices) {                                                                 \
        for (int slice = 0; slice < n_slices; ++slice) {                                                            \
            const Peaks peaks = {weights, weight_of_row, finds_peaks && slice == n_slices - 1 ? peak : nullptr};    \
            add_slice<ROWS / 8>(codes, tables, digits, scale, offset, out, peaks, n_variants, n_rows, row_chunks,   \
                                origin, n_slices, slice);                                                           \
        }                                                                                                           \
    }
INSTANCE(8)
INSTANCE(16)
INSTANCE(32)
INSTANCE(64)
