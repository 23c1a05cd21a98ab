// Greedy coordinate descent on working sets; DescentKernels.descend has the formulas.
//
// A block owns one model, and runs all of its updates in one launch. In each, the threads score every coordinate and
// group, reduce to the best through shuffles and shared memory, and take that step out of every gradient. Thread t
// owns coordinates t, t + 128, ..., and the groups that begin there.
#include "common.cuh"

constexpr i64 WHOLE = 1 << 16, PLACES = WHOLE - 1;  // WHOLE marks the key of a whole group's step
constexpr double NEWCOMER = 0.99;

struct Step { double effect, gain; };
struct Lengths { double radius, pull; };

// Orders as positive gains do, and then by the lowest place.
__device__ __forceinline__ i64 key_of(double gain, int place) {
    i64 bits;
    memcpy(&bits, &gain, 8);
    return (bits & ~(WHOLE | PLACES)) | (PLACES - place);
}

template <typename T>
__device__ __forceinline__ T block_max(T value) {
    __shared__ T of_warp[4];
    for (int gap = 16; gap; gap /= 2) value = max(value, __shfl_xor_sync(WARP, value, gap));
    if (threadIdx.x % 32 == 0) of_warp[threadIdx.x / 32] = value;
    __syncthreads();
    return max(max(of_warp[0], of_warp[1]), max(of_warp[2], of_warp[3]));
}

__device__ __forceinline__ double soft(double value, double threshold) {
    return value - fmin(fmax(value, -threshold), threshold);
}

// The fall in all of the objective but the group's length.
__device__ __forceinline__ double gain_of(double effect, double b, double g, double h, double l1) {
    return (effect - b) * (g - h * (effect - b) / 2) - l1 * (fabs(effect) - fabs(b));
}

__device__ __forceinline__ Step lone_step(double b, double g, double h, double l1) {
    const double effect = soft(h * b + g, l1) / h;
    return {effect, gain_of(effect, b, g, h, l1) * (b == 0 ? NEWCOMER : 1.0)};
}

__device__ __forceinline__ Step member_step(double b, double g, double h, double l1, double l2, double radius) {
    const double share = b / radius, pull = b == 0 ? soft(g, l1) : g - copysign(l1, b) - l2 * share;
    double effect = b + pull / (h + l2 / radius * fmax(1 - share * share, 0.0));
    if (effect * b < 0) effect = 0;
    const double growth = (effect - b) * (effect + b), new_radius = sqrt(fmax(radius * radius + growth, 0.0));
    return {effect, gain_of(effect, b, g, h, l1) - l2 * growth / (new_radius + radius)};
}

extern "C" __global__ void __launch_bounds__(128, 4)
    descend(const float* __restrict__ hessian, const i64* offsets, const int* edges, const int* __restrict__ size,
            const double* __restrict__ shares, const int* models, const double* settings, double* state, double* work,
            int* first_of, int n_coordinates, int max_updates) {
    const int model = models[blockIdx.x], n = edges[model + 1] - edges[model], thread = threadIdx.x;
    const i64 low = edges[model], stride = n_coordinates;
    const double lambda = settings[2 * model], tolerance = settings[2 * model + 1];
    hessian += offsets[model], size += low, shares += 2 * low, first_of += low;
    double *b = state + low, *g = b + stride, *stretch = g + stride;
    // `bounds` and `radii` are kept at a group's first coordinate. `moves` first holds the row sums.
    double *h = work + low, *bounds = h + stride, *radii = bounds + stride, *moves = radii + stride;

    auto measure = [&](int first) {
        double squares = 0, pull = 0;
        for (int j = first; j < first + size[first]; ++j) {
            const double u = soft(bounds[first] * b[j] + g[j], lambda * shares[2 * first]);
            squares += b[j] * b[j], pull += u * u;
        }
        return Lengths{sqrt(squares), sqrt(pull)};
    };
    auto step_of = [&](int j) {
        const double l1 = lambda * shares[2 * j], l2 = lambda * shares[2 * j + 1];
        if (h[j] > 0 && size[j] == 1) return lone_step(b[j], g[j], h[j], l1);
        if (h[j] > 0 && radii[first_of[j]] > 0) return member_step(b[j], g[j], h[j], l1, l2, radii[first_of[j]]);
        return Step{b[j], 0};
    };

    for (int first = thread; first < n; first += 128)
        for (int j = first; j < first + size[first]; ++j) first_of[j] = first;
    __syncthreads();
    double largest = 1e-300;
    for (int j = thread; j < n; j += 128) {
        double row_sum = 0;
        for (int k = first_of[j]; k < first_of[j] + size[first_of[j]]; ++k)
            row_sum += fabsf(hessian[(i64)k * n + j]) * stretch[k] * stretch[j];
        h[j] = hessian[(i64)j * n + j] * stretch[j] * stretch[j], moves[j] = row_sum, largest = fmax(largest, row_sum);
    }
    const i64 least = key_of(tolerance * tolerance / (2 * block_max(largest)), 0) | WHOLE;
    for (int first = thread; first < n; first += 128) {
        bounds[first] = radii[first] = 0;
        for (int j = first; j < first + size[first]; ++j) bounds[first] = fmax(bounds[first], moves[j]);
    }

    for (int update = 0; update < max_updates; ++update) {
        i64 best = 0;
        for (int first = thread; first < n; first += 128) {
            if (size[first] < 2 || bounds[first] == 0) continue;
            const double l1 = lambda * shares[2 * first], l2 = lambda * shares[2 * first + 1], bound = bounds[first];
            const Lengths lengths = measure(first);
            const double excess = fmax(lengths.pull - l2, 0.0);
            double gain = excess * excess / (2 * bound);
            if ((radii[first] = lengths.radius) > 0) {
                const double factor = excess > 0 ? excess / lengths.pull / bound : 0;
                gain = l2 * (lengths.radius - excess / bound);
                for (int j = first; j < first + size[first]; ++j)
                    gain += gain_of(factor * soft(bound * b[j] + g[j], l1), b[j], g[j], bound, l1);
            }
            best = max(best, key_of(gain, first) | WHOLE);
        }
        __syncthreads();
        for (int j = thread; j < n; j += 128) best = max(best, key_of(step_of(j).gain, j));
        best = block_max(best);
        if (best <= least) break;

        const int first = (int)(PLACES - (best & PLACES)), stop = first + (best & WHOLE ? size[first] : 1);
        if (thread == 0) {
            const double l1 = lambda * shares[2 * first], l2 = lambda * shares[2 * first + 1], bound = bounds[first];
            const double pull = best & WHOLE ? measure(first).pull : 0, factor = pull > l2 ? (1 - l2 / pull) / bound : 0;
            for (int j = first; j < stop; ++j) {
                const double effect = best & WHOLE ? factor * soft(bound * b[j] + g[j], l1) : step_of(j).effect;
                moves[j] = (effect - b[j]) * stretch[j], b[j] = effect;
            }
        }
        __syncthreads();
        for (int k = thread; k < n; k += 128) {
            double change = 0;
            for (int j = first; j < stop; ++j)
                if (moves[j] != 0) change += moves[j] * hessian[(i64)j * n + k];
            g[k] -= change * stretch[k];
        }
        __syncthreads();
    }
}
