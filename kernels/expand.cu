// Packed variants as rows of digits, for Gram matrices. Grid x is the variant; a thread owns 16 samples.
#include "common.cuh"

extern "C" __global__ void expand(const u32* codes, const u32* tables, const u8* mask, uint4* digits, int n_words) {
    const i64 variant = blockIdx.x, word = blockIdx.y * blockDim.x + threadIdx.x;
    if (word >= n_words) return;
    u32 parts[4];
    decode(tables[variant], codes[variant * n_words + word], parts);
#pragma unroll
    for (int i = 0; i < 16; ++i) {
        const u32 entry = parts[i / 4] & 255u << 8 * (i % 4);
        parts[i / 4] += entry * mask[16 * word + sample_at(i / 4, i % 4)] - entry;
    }
    digits[variant * n_words + digit_slot(word)] = uint4{parts[0], parts[1], parts[2], parts[3]};
}
