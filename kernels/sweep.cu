// Coordinate ascent within one block of variants; Backend.sweep has the formulas.
//
// A warp owns one model, and lane l holds the state of variants l, 32 + l, ... in registers. Variants are updated in
// turn: the lane that owns one broadcasts its move, and every lane takes that move's share out of its own z. The four
// warps of a block share the rows of `correlation`, which pass through two shared buffers, a tile ahead of their use.
//
// `sums`, `total` and `peak` are left at zero, ready for the kernels that fill them for the next block of variants.
#include "common.cuh"

constexpr int SLOTS = BLOCK / 32, TILE = 16;

extern "C" __global__ void __launch_bounds__(128)
    sweep(i64* sums, const float* scale, i64* total, int* peak, const float* __restrict__ correlation,
          const float* __restrict__ mean, const float* __restrict__ log_variance, const float* __restrict__ norms,
          const float* __restrict__ loadings, float* effects, float* drift, const int* index, const float* prior,
          signed char* digits, float* digit_scale, float* offset, int n_models, int n_slices, int n_block,
          int n_variants, int n_covariates, int start, int segment, int n_sweeps) {
    __shared__ uint4 staged[2][TILE * BLOCK / 4];
    auto stage = [&](int first_row, int buffer) {
#pragma unroll
        for (int piece = threadIdx.x; piece < TILE * BLOCK / 4; piece += 128)
            start_copy(&staged[buffer][piece], correlation + first_row * BLOCK + 4 * piece);
    };
    stage(0, 0);

    // A warp past the last model has no variants, and only helps to stage.
    const int lane = threadIdx.x % 32, warp = blockIdx.x * 4 + threadIdx.x / 32, model = min(warp, n_models - 1);
    const int n_own = warp < n_models ? n_block : 0;
    const i64 design = index[3 * model + 1];
    const float prior_odds = prior[5 * model], exponent = prior[5 * model + 2], noise = prior[5 * model + 3];
    const float slab = index[3 * model + 2] == segment ? 0.f : prior[5 * model + 1], step = prior[5 * model + 4];
    mean += start, log_variance += start, norms += design * n_variants + start;
    loadings += design * n_covariates * n_variants + start;
    effects += (i64)index[3 * model] * n_variants + start, drift += (i64)model * n_covariates;
    sums += (i64)model * n_slices * n_block;

    // Slots are the inner loop, so that their loads are in flight together. One past the block reads the last variant.
    auto variant_of = [&](int slot) { return min(32 * slot + lane, n_block - 1); };
    i64 sum[SLOTS] = {};
    for (int s = n_slices - 1; s >= 0; --s)
#pragma unroll
        for (int slot = 0; slot < SLOTS; ++slot)
            if (32 * slot + lane < n_own) sum[slot] = 256 * sum[slot] + sums[s * n_block + 32 * slot + lane];
    const double own_total = n_own ? total[model] : 0;
    // z[] leaves out each variant's own change, which is added when its turn comes.
    float z[SLOTS], norm[SLOTS], effect[SLOTS], first_u[SLOTS], shrinkage[SLOTS], odds[SLOTS], change[SLOTS] = {};
#pragma unroll
    for (int slot = 0; slot < SLOTS; ++slot) {
        const int j = variant_of(slot);
        const bool owned = 32 * slot + lane < n_own;
        z[slot] = scale[model] * (float)(sum[slot] / (double)UNIT - own_total * mean[j]);
        norm[slot] = owned ? norms[j] : 0.f, effect[slot] = owned ? effects[j] : 0.f;
        shrinkage[slot] = slab * expf(exponent * log_variance[j]);
    }
#pragma unroll 4
    for (int c = 0; c < (n_own ? n_covariates : 0); ++c)
#pragma unroll
        for (int slot = 0; slot < SLOTS; ++slot) z[slot] -= drift[c] * loadings[(i64)c * n_variants + variant_of(slot)];
#pragma unroll
    for (int slot = 0; slot < SLOTS; ++slot) {
        const float ratio = shrinkage[slot] * norm[slot] * norm[slot] / noise;
        first_u[slot] = norm[slot] * effect[slot];
        z[slot] = norm[slot] > 0 ? z[slot] / norm[slot] + first_u[slot] : 0.f;
        shrinkage[slot] = ratio / (ratio + 1), odds[slot] = prior_odds * sqrtf(ratio + 1);
    }

    const float curvature = -0.5f / noise;
    for (int visit = 0; visit < n_sweeps; ++visit) {
#pragma unroll
        for (int slot = 0; slot < SLOTS; ++slot) {
            if (32 * slot >= n_block) continue;
#pragma unroll 1
            for (int half = 0; half < 2; ++half) {
                await_copies();
                const int next = 32 * slot + TILE * (half + 1);
                stage(half == 0 || next < n_block ? next : 0, 1 - half);
                if (!n_own) continue;
#pragma unroll 8
                for (int i = 0; i < TILE; ++i) {
                    const float* row = reinterpret_cast<const float*>(staged[half]) + i * BLOCK + lane;
                    const float own = z[slot] + change[slot], posterior = shrinkage[slot] * own;
                    const float after =
                        __fdividef(posterior, 1 + odds[slot] * __expf(posterior * own * curvature)) - first_u[slot];
                    const int owner = TILE * half + i;
                    const float moved = __shfl_sync(WARP, after - change[slot], owner);
                    if (lane == owner) change[slot] = after;
#pragma unroll
                    for (int other = 0; other < SLOTS; ++other) z[other] -= moved * row[32 * other];
                }
            }
        }
    }
    await_copies();  // also: every lane has read the sums, the total and the drift
    if (!n_own) return;

    float largest = 1e-20f, shift = 0;
#pragma unroll
    for (int slot = 0; slot < SLOTS; ++slot) {
        change[slot] = norm[slot] > 0 ? step * change[slot] / norm[slot] : 0.f;
        largest = fmaxf(largest, fabsf(change[slot]));
    }
    largest = warp_max(largest);
    const float unit = largest / 127, inverse = 127 / largest;
#pragma unroll
    for (int slot = 0; slot < SLOTS; ++slot) {
        const int j = 32 * slot + lane, level = __float2int_rn(change[slot] * inverse);
        digits[(i64)model * BLOCK + j] = (signed char)level;
        change[slot] = level * unit;
        if (j < n_block) effects[j] = effect[slot] + change[slot];
        shift += change[slot] * mean[variant_of(slot)];
    }
    shift = warp_sum(shift);
    if (lane == 0) digit_scale[model] = -unit / (float)UNIT, offset[model] = shift, total[model] = 0, peak[model] = 0;
    for (int cell = lane; cell < n_slices * n_block; cell += 32) sums[cell] = 0;
    for (int first = 0; first < n_covariates; first += 32) {
        float own = 0;  // of covariate first + lane
#pragma unroll 4
        for (int c = first; c < min(first + 32, n_covariates); ++c) {
            float moved = 0;
#pragma unroll
            for (int slot = 0; slot < SLOTS; ++slot)
                moved += change[slot] * loadings[(i64)c * n_variants + variant_of(slot)];
            moved = warp_sum(moved);
            if (c == first + lane) own = moved;
        }
        if (first + lane < n_covariates) drift[first + lane] -= own;
    }
}
