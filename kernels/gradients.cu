// Gradients and curvatures on working sets; DescentKernels.gradients has the contract.
//
// Grid y is the model. Its coordinates, and then the covariates, are dealt to the warps of grid x. A lane takes every
// 32nd packed byte, so that the warp reads neighbouring floats, and moves its sums to double precision as it goes.
#include "common.cuh"

constexpr int RUN = 32 * 32;  // packed bytes that a warp sums in single precision

__device__ __forceinline__ float inner(float4 x, float4 y) { return x.x * y.x + x.y * y.y + x.z * y.z + x.w * y.w; }

__device__ __forceinline__ float value_of(float4 table, u32 code) {
    return code & 2 ? (code & 1 ? table.w : table.z) : (code & 1 ? table.y : table.x);
}

extern "C" __global__ void __launch_bounds__(128)
    gradients(const u8* __restrict__ codes, const int* row, const float4* values, const int* edges, const int* models,
              const float4* __restrict__ covariates, const float4* __restrict__ residuals,
              const float4* __restrict__ curvatures, double* out, double* covariates_out, int n_bytes,
              int n_covariates) {
    const int model = models[blockIdx.y], lane = threadIdx.x % 32, count = edges[model + 1] - edges[model];
    residuals += (i64)model * n_bytes, curvatures += (i64)model * n_bytes;
    for (int item = blockIdx.x * 4 + threadIdx.x / 32; item < count + n_covariates; item += gridDim.x * 4) {
        const i64 j = edges[model] + item, c = item - count;
        double slope = 0, bend = 0;
        for (int start = 0; start < n_bytes; start += RUN) {
            const int stop = min(start + RUN, n_bytes);
            float run_slope = 0, run_bend = 0;
            if (c < 0) {
                const float4 table = values[j];
                const u8* own = codes + (i64)row[j] * n_bytes;
                for (int byte = start + lane; byte < stop; byte += 32) {
                    const u32 packed = own[byte];
                    const float4 x = {value_of(table, packed), value_of(table, packed >> 2),
                                      value_of(table, packed >> 4), value_of(table, packed >> 6)};
                    run_slope += inner(x, residuals[byte]);
                    run_bend += inner(float4{x.x * x.x, x.y * x.y, x.z * x.z, x.w * x.w}, curvatures[byte]);
                }
            } else {
                for (int byte = start + lane; byte < stop; byte += 32)
                    run_slope += inner(covariates[c * n_bytes + byte], residuals[byte]);
            }
            slope += run_slope, bend += run_bend;
        }
        slope = warp_sum(slope), bend = warp_sum(bend);
        if (lane == 0 && c < 0) out[2 * j] = slope, out[2 * j + 1] = bend;
        if (lane == 0 && c >= 0) covariates_out[(i64)model * n_covariates + c] = slope;
    }
}
