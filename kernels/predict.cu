// Linear predictors, residuals and losses on working sets; DescentKernels.predict has the formulas.
//
// A thread owns the four samples of one packed byte (grid x) in one model (grid y). Each block writes its part of the
// loss, and `add_parts` adds them in a fixed order.
#include "common.cuh"

extern "C" __global__ void __launch_bounds__(128)
    predict(const u8* __restrict__ codes, const int* row, const float* __restrict__ values, const int* edges,
            const int* models, const float* effects, const float4* __restrict__ covariates, const float* coefficients,
            const float4* outcomes, const float4* weights, float4* predictors, float4* residuals, float4* curvatures,
            double* parts, int n_bytes, int n_covariates, int binary) {
    __shared__ float sums[4][2];
    const int model = models[blockIdx.y], byte = blockIdx.x * 128 + threadIdx.x;
    float loss = 0, total_curvature = 0;
    if (byte < n_bytes) {
        float predictor[4] = {}, residual[4], curvature[4];
#pragma unroll 2
        for (int j = edges[model]; j < edges[model + 1]; ++j) {
            const float effect = effects[j];
            if (effect == 0) continue;
            const u32 packed = codes[(i64)row[j] * n_bytes + byte];
#pragma unroll
            for (int i = 0; i < 4; ++i) predictor[i] += effect * values[4ll * j + (packed >> 2 * i & 3)];
        }
#pragma unroll 2
        for (int c = 0; c < n_covariates; ++c) {
            const float4 x = covariates[(i64)c * n_bytes + byte];
            const float coefficient = coefficients[(i64)model * n_covariates + c];
            predictor[0] += coefficient * x.x, predictor[1] += coefficient * x.y;
            predictor[2] += coefficient * x.z, predictor[3] += coefficient * x.w;
        }
        const i64 at = (i64)model * n_bytes + byte;
        const float4 y = outcomes[at], w = weights[at];
        const float outcome[4] = {y.x, y.y, y.z, y.w}, weight[4] = {w.x, w.y, w.z, w.w};
#pragma unroll
        for (int i = 0; i < 4; ++i) {
            float error = outcome[i] - predictor[i], own_loss = error * error / 2, variance = 1;
            if (binary) {
                const float odds = expf(-fabsf(predictor[i])), likelier = 1 / (1 + odds);
                error = outcome[i] - (predictor[i] > 0 ? likelier : odds * likelier);
                own_loss = fmaxf(predictor[i], 0.f) - outcome[i] * predictor[i] + log1pf(odds);
                variance = odds * likelier * likelier;
            }
            residual[i] = weight[i] * error, curvature[i] = weight[i] * variance;
            loss += weight[i] * own_loss, total_curvature += curvature[i];
        }
        predictors[at] = float4{predictor[0], predictor[1], predictor[2], predictor[3]};
        residuals[at] = float4{residual[0], residual[1], residual[2], residual[3]};
        curvatures[at] = float4{curvature[0], curvature[1], curvature[2], curvature[3]};
    }
    loss = warp_sum(loss), total_curvature = warp_sum(total_curvature);
    if (threadIdx.x % 32 == 0) sums[threadIdx.x / 32][0] = loss, sums[threadIdx.x / 32][1] = total_curvature;
    __syncthreads();
    if (const int k = threadIdx.x; k < 2)
        parts[2 * ((i64)blockIdx.y * gridDim.x + blockIdx.x) + k] =
            (double)sums[0][k] + sums[1][k] + sums[2][k] + sums[3][k];
}

// A thread owns one of the totals.
extern "C" __global__ void add_parts(const double* parts, double* totals, int n_models, int n_parts) {
    const i64 cell = blockIdx.x * blockDim.x + threadIdx.x;
    if (cell >= 2 * n_models) return;
    double total = 0;
    for (int part = 0; part < n_parts; ++part) total += parts[2 * (cell / 2 * n_parts + part) + cell % 2];
    totals[cell] = total;
}
