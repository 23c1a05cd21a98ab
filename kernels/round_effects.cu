// Rows of effects as the `Update` that adds them; Backend.to_update has the formulas.
//
// A block of 128 threads owns one row. Effects are float32 or float64, as the instance's name says.
#include "common.cuh"

template <typename T>
__device__ __forceinline__ void round_effects(const T* effects, const double* centre, signed char* digits,
                                              float* digit_scale, float* offset, int n_variants, int n_slices,
                                              float limit) {
    __shared__ T peaks[4];
    __shared__ double shifts[4];
    const int warp = threadIdx.x / 32, n_padded = (n_variants + CHUNK - 1) / CHUNK * CHUNK;
    effects += (i64)blockIdx.x * n_variants, digits += (i64)blockIdx.x * n_slices * n_padded;

    T peak = 1e-25;
    for (int j = threadIdx.x; j < n_variants; j += 128) peak = max(peak, max(effects[j], -effects[j]));
    for (int gap = 16; gap; gap /= 2) peak = max(peak, __shfl_xor_sync(WARP, peak, gap));
    if (threadIdx.x % 32 == 0) peaks[warp] = peak;
    __syncthreads();
    const T scale = max(max(peaks[0], peaks[1]), max(peaks[2], peaks[3])) / limit;

    double shift = 0;
    for (int j = threadIdx.x; j < n_padded; j += 128) {
        int rest = j < n_variants ? (int)rint(effects[j] / scale) : 0;
        if (j < n_variants) shift += rest * centre[j];
        for (int slice = 0; slice < n_slices; ++slice, rest = (rest + 128) >> 8)
            digits[slice * n_padded + j] = (signed char)rest;
    }
    shift = warp_sum(shift);
    if (threadIdx.x % 32 == 0) shifts[warp] = shift;
    __syncthreads();
    if (threadIdx.x == 0) offset[blockIdx.x] = -(shifts[0] + shifts[1] + shifts[2] + shifts[3]) * scale;
    if (threadIdx.x < n_slices) digit_scale[blockIdx.x * n_slices + threadIdx.x] = scale * (1 << 8 * threadIdx.x);
}

typedef float float32;
typedef double float64;
#define INSTANCE(BITS)                                                                                              \
    extern "C" __global__ void __launch_bounds__(128) round_effects_##BITS(                                         \
        const float##BITS* effects, const double* centre, signed char* digits, float* digit_scale, float* offset,   \
        int n_variants, int n_slices, float limit) {                                                                \
        round_effects(effects, centre, digits, digit_scale, offset, n_variants, n_slices, limit);                   \
    }
INSTANCE(32)
INSTANCE(64)
