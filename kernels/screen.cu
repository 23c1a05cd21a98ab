// Entry lambdas from a pass over the genotypes; DescentKernels.screen has the formulas.
//
// A thread owns one group (grid x) for one residual (grid y), and appends it to the list if it reaches the floor.
#include "common.cuh"

extern "C" __global__ void __launch_bounds__(128)
    screen(const i64* __restrict__ sums, const i64* __restrict__ missed, const float* scale, const i64* total,
           const double* __restrict__ about, const int* edges, const double* shares, const float* floors, int* cells,
           float* scores, int* n_found, int n_variants, int n_groups, int n_slices, int any_missed) {
    const int group = blockIdx.x * blockDim.x + threadIdx.x, k = blockIdx.y;
    if (group >= n_groups) return;
    const int first = edges[group] - edges[0], stop = edges[group + 1] - edges[0];
    const double l1 = shares[2 * group], l2 = shares[2 * group + 1], unit = scale[k], row_total = total[k];
    sums += (i64)k * n_slices * n_variants, missed += (i64)k * n_variants;

    auto size_of = [&](int j) {
        const i64 sum = sums[j] + (n_slices == 2 ? 256 * sums[n_variants + j] : 0);
        double product = sum / (double)UNIT - about[4ll * j] * row_total;
        if (any_missed) product += 256 * about[4ll * j + 2] * missed[j];
        return unit * about[4ll * j + 1] * (fabs(product) + (n_slices - 1) * about[4ll * j + 3]);
    };
    // Towards the root of |S(a, l1 entry)| - l2 entry, which is convex and falls; 0 at or beyond the root.
    auto newton_step = [&](double entry) {
        double sum = 0, squares = 0;
        for (int j = first; j < stop; ++j) {
            const double excess = fmax(size_of(j) - l1 * entry, 0.0);
            sum += excess, squares += excess * excess;
        }
        const double length = sqrt(squares);
        return length > l2 * entry ? (length - l2 * entry) / (l1 * sum / length + l2) : 0.0;
    };

    double entry = 0;
    if (stop == first + 1)
        entry = size_of(first);
    else if (newton_step(floors[k] * (1 - 1e-6)) > 0)
        for (double step; (step = newton_step(entry)) > 1e-10 * entry;) entry += step;
    if (const float score = (float)entry; score > 0 && score >= floors[k]) {
        const int place = atomicAdd(n_found, 1);
        cells[place] = k * n_groups + group, scores[place] = score;
    }
}
