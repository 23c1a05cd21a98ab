// Reparameterised sampling of an antithetic pair; Backend.draw_gradients has the formulas.
//
// A thread owns one sample of the batch (grid y) in one model (grid x). A draw is a hash of (key, stream, sample), so
// it is the same on any device and for any batch.
#include "common.cuh"

extern "C" __global__ void draw_gradients(const float* mean, const float* variance, const float* values,
                                          const float* masks, const int* index, float* residuals, float* curvatures,
                                          int n_batch, int n_padded, int first, int key, int binary) {
    const int i = blockIdx.y * blockDim.x + threadIdx.x, sample = first + i;
    if (i >= n_batch) return;
    const i64 model = blockIdx.x, at = model * n_batch + i;
    const u32 bits = hashed(hashed(key, index[3 * model + 2]), sample);
    const float radius = sqrtf(-2 * logf(((bits >> 16) + 0.5f) / 65536));
    const float draw = radius * cospif(((bits & 65535) + 0.5f) / 32768);
    const float gap = draw * sqrtf(fmaxf(variance[at], 0));
    float above = mean[at] + gap, below = mean[at] - gap, curvature = 1;
    if (binary) {
        above = 1 / (1 + expf(-above)), below = 1 / (1 + expf(-below));
        curvature = (above * (1 - above) + below * (1 - below)) / 2;
    }
    const float mask = masks[(i64)index[3 * model + 1] * n_padded + sample];
    residuals[at] = mask * (values[(i64)index[3 * model] * n_padded + sample] - (above + below) / 2);
    curvatures[at] = mask * curvature;
}
