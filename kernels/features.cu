// Products with the two features of dosages; NetworkKernels has the contracts.
#include "common.cuh"

struct Features { float a, d, called; };

__device__ __forceinline__ Features features_of(short level, const float* centre, float step) {
    const float dosage = level * step, called = level >= 0;
    return {called * (dosage - centre[0]), called * (1 - centre[1] - fabsf(dosage - 1)), called};
}

// A warp owns one variant (grid x) and one row (grid y). Runs of samples are summed in float32, and the runs in float64.
extern "C" __global__ void feature_sums(const short* levels, const float* centres, const float* rows, double* sums,
                                        int n_variants, int n_padded, int one_allele) {
    const i64 variant = blockIdx.x * (blockDim.x / 32) + threadIdx.x / 32;
    if (variant >= n_variants) return;
    const short* own = levels + variant * n_padded;
    const float *row = rows + (i64)blockIdx.y * n_padded, centre[2] = {centres[2 * variant], centres[2 * variant + 1]};
    const float step = 1.0f / one_allele;
    double total[6] = {};
    for (int start = 0; start < n_padded; start += 4096) {
        float run[6] = {};
        for (int i = start + threadIdx.x % 32; i < min(start + 4096, n_padded); i += 32) {
            const Features f = features_of(own[i], centre, step);
            const float ra = row[i] * f.a, rd = row[i] * f.d;
            run[0] += ra, run[1] += rd, run[2] += ra * f.a, run[3] += ra * f.d, run[4] += rd * f.d;
            run[5] += row[i] * f.called;
        }
#pragma unroll
        for (int k = 0; k < 6; ++k) total[k] += run[k];
    }
#pragma unroll
    for (int k = 0; k < 6; ++k) {
        const double sum = warp_sum(total[k]);
        if (threadIdx.x % 32 == 0) sums[((i64)k * gridDim.y + blockIdx.y) * n_variants + variant] = sum;
    }
}

// A thread owns one sample.
extern "C" __global__ void combine_features(const short* levels, const float* centres, const int* index,
                                            const float* effects, float* out, int n_chosen, int n_padded,
                                            int one_allele) {
    const int sample = blockIdx.x * blockDim.x + threadIdx.x;
    const float step = 1.0f / one_allele;
    float total = 0;
    for (int k = 0; k < n_chosen; ++k) {
        const i64 variant = index[k];
        const Features f = features_of(levels[variant * n_padded + sample], centres + 2 * variant, step);
        total += effects[2 * k] * f.a + effects[2 * k + 1] * f.d;
    }
    out[sample] = total;
}
