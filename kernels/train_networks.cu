// Samples and trains single-effect networks; NetworkKernels.train_networks has the formulas, and Networks the layout.
//
// A block owns one network through all of its steps, and a thread owns every 128th of that network's variants. The
// thread whose variant is drawn works out the shared parameters' gradient, so no sum depends on the order of threads.
#include "common.cuh"

enum { TILE = 16, MAX_LAYERS = 4, MAX_WIDTH = 16, N_WARPS = 4 };
enum { MAX_SHARED = 2 * MAX_WIDTH + (MAX_LAYERS - 1) * MAX_WIDTH * (MAX_WIDTH + 1), MAX_PAIRS = 32 };
enum { VALUE, GRADIENT, FIRST_MOMENT, SECOND_MOMENT };
enum { MISFIT = 0, MEAN = 1, DIVERGENCE = 3 };

struct Network {
    const int* widths;
    int n_layers, size;
    const float* values;
    float* gradient;
};

struct Adam {
    float rate, unbias, first_decay, second_decay, epsilon;

    // `state` is a parameter's VALUE; its other entries follow at `stride`.
    __device__ void step(float* state, int stride, float factor) const {
        const float gradient = state[GRADIENT * stride];
        float &first = state[FIRST_MOMENT * stride], &second = state[SECOND_MOMENT * stride];
        first = first * first_decay + gradient * (1 - first_decay);
        second = second * second_decay + gradient * gradient * (1 - second_decay);
        *state += factor * rate * first / (sqrtf(second * unbias) + epsilon);
    }
};

__device__ __forceinline__ float uniform(u32 key, u32 counter) { return ((hashed(key, counter) >> 9) + 0.5f) / (1 << 23); }

__device__ __forceinline__ float gumbel(u32 key, int variant) { return -logf(-logf(uniform(key, variant))); }

// The block's largest `value`, or else its sum.
__device__ __forceinline__ float across_block(float value, bool largest) {
    __shared__ float parts[N_WARPS];
    value = largest ? warp_max(value) : warp_sum(value);
    __syncthreads();
    if (threadIdx.x % 32 == 0) parts[threadIdx.x / 32] = value;
    __syncthreads();
    value = parts[0];
    for (int w = 1; w < N_WARPS; ++w) value = largest ? fmaxf(value, parts[w]) : value + parts[w];
    return value;
}

__device__ __forceinline__ float forward(const Network& net, const float* weights, int x, float* units) {
    int at = net.widths[0];
    for (int h = 0; h < net.widths[0]; ++h) units[h] = tanhf((x ? weights[h] * x : 0) + net.values[h]);
    for (int layer = 1; layer < net.n_layers; ++layer, units += MAX_WIDTH) {
        const int n_below = net.widths[layer - 1];
        for (int h = 0; h < net.widths[layer]; ++h, at += n_below + 1) {
            float total = net.values[at + n_below];
            for (int i = 0; i < n_below; ++i) total += units[i] * net.values[at + i];
            units[MAX_WIDTH + h] = tanhf(total);
        }
    }
    float total = 0;
    for (int h = 0; at + h < net.size; ++h) total += units[h] * net.values[at + h];
    return total;
}

// Carries `slope`, the derivative in the output, to each unit's input; and if `chosen`, to the shared parameters.
__device__ __forceinline__ void backward(const Network& net, const float* units, float slope, bool chosen, float* delta) {
    int top = (net.n_layers - 1) * MAX_WIDTH, at = net.size - net.widths[net.n_layers - 1];
    for (int h = 0; at + h < net.size; ++h) {
        delta[top + h] = slope * net.values[at + h] * (1 - units[top + h] * units[top + h]);
        if (chosen) net.gradient[at + h] += slope * units[top + h];
    }
    for (int layer = net.n_layers - 1; layer; --layer) {
        const int n_below = net.widths[layer - 1];
        top -= MAX_WIDTH, at -= net.widths[layer] * (n_below + 1);
        for (int i = 0; i <= n_below; ++i) {
            const float value = i < n_below ? units[top + i] : 1;
            float total = 0;
            for (int h = 0; h < net.widths[layer]; ++h) {
                const int place = at + h * (n_below + 1) + i;
                total += delta[top + MAX_WIDTH + h] * net.values[place];
                if (chosen) net.gradient[place] += delta[top + MAX_WIDTH + h] * value;
            }
            if (i < n_below) delta[top + i] = total * (1 - value * value);
        }
    }
    for (int h = 0; chosen && h < net.widths[0]; ++h) net.gradient[h] += delta[h];
}

// One variant's fit, and its gradients in m and ln s. Its rows of `evidence`, `local` and `fit` are TILE apart.
__device__ __forceinline__ void differentiate(const Network& net, const float* evidence, float* local, float* fit,
                                              const float* noise, int n_draws, bool chosen) {
    const int width = net.widths[0];
    float units[3][MAX_LAYERS * MAX_WIDTH], delta[MAX_LAYERS * MAX_WIDTH];
    float weights[MAX_WIDTH], moved[MAX_WIDTH], slopes[2 * MAX_WIDTH];
    float divergence = 0, misfit = 0, mean_a = 0, mean_d = 0;
    for (int h = 0; h < width; ++h) {
        const float mean = local[h * TILE], log_spread = local[(width + h) * TILE], variance = expf(2 * log_spread);
        divergence += (variance + mean * mean - 1) / 2 - log_spread;
        slopes[h] = -mean, slopes[width + h] = 1 - variance;
    }
    const float centre = forward(net, weights, 0, units[1]);
    for (int draw = 0; draw < n_draws; ++draw) {
        for (int h = 0; h < width; ++h) {
            moved[h] = expf(local[(width + h) * TILE]) * noise[draw / 2 * width + h] * (draw % 2 ? -1 : 1);
            weights[h] = local[h * TILE] + moved[h];
        }
        const float down = forward(net, weights, -1, units[0]) - centre, up = forward(net, weights, 1, units[2]) - centre;
        const float a = evidence[2 * TILE] * down + evidence[3 * TILE] * up, left_a = evidence[0] - a;
        const float d = evidence[4 * TILE] * down + evidence[5 * TILE] * up, left_d = evidence[TILE] - d;
        misfit += left_a * left_a + left_d * left_d, mean_a += a, mean_d += d;
        const float low = (left_a * evidence[2 * TILE] + left_d * evidence[4 * TILE]) / n_draws;
        const float high = (left_a * evidence[3 * TILE] + left_d * evidence[5 * TILE]) / n_draws;
        for (int x = -1; x < 2; x += chosen ? 1 : 2) {
            backward(net, units[x + 1], x < 0 ? low : x > 0 ? high : -low - high, chosen, delta);
            for (int h = 0; h < width; ++h) slopes[h] += delta[h] * x, slopes[width + h] += delta[h] * x * moved[h];
        }
    }
    for (int row = 0; row < 2 * width; ++row) local[(GRADIENT * (2 * width + 1) + row) * TILE] = slopes[row];
    fit[MISFIT * TILE] = misfit / (2 * n_draws), fit[DIVERGENCE * TILE] = divergence;
    fit[MEAN * TILE] = mean_a / n_draws, fit[(MEAN + 1) * TILE] = mean_d / n_draws;
}

extern "C" __global__ void __launch_bounds__(128, 2)
train_networks(const int* widths, const int* spans, const float* decay, const float* evidence, float* local,
               float* shared, float* fit, int n_layers, int size, int n_steps, int n_pairs, int key, float rate,
               float logit_rate, float first_decay, float second_decay, float epsilon, float temperature) {
    __shared__ float values[MAX_SHARED], gradient[MAX_SHARED], noise[MAX_PAIRS * MAX_WIDTH];
    const int n_variants = spans[2 * blockIdx.x + 1], n_rows = 2 * widths[0] + 1, logit = (n_rows - 1) * TILE;
    const i64 first_tile = spans[2 * blockIdx.x];
    const Network net = {widths, n_layers, size, values, gradient};
    const auto at = [=](int j, int rows) { return (first_tile + j / TILE) * rows * TILE + j % TILE; };
    shared += (i64)blockIdx.x * 4 * size;

    for (int step = 0; step < n_steps; ++step) {
        const u32 noise_key = hashed(key, 2 * step), gumbel_key = hashed(key, 2 * step + 1);
        for (int i = threadIdx.x; i < size; i += blockDim.x) values[i] = shared[i], gradient[i] = 0;
        for (int i = threadIdx.x; i < n_pairs * widths[0]; i += blockDim.x)
            noise[i] = sqrtf(-2 * logf(uniform(noise_key, 2 * i))) * cospif(2 * uniform(noise_key, 2 * i + 1));

        float peak = -3e38f, own_best = -3e38f;
        int own_choice = n_variants;
        for (int j = threadIdx.x; j < n_variants; j += blockDim.x) {
            const float theta = local[at(j, 4 * n_rows) + logit], drawn = theta + gumbel(gumbel_key, j);
            peak = fmaxf(peak, theta);
            if (drawn > own_best) own_best = drawn, own_choice = j;
        }
        peak = across_block(peak, true);
        const float best = across_block(own_best, true);
        const int chosen = -across_block(own_best == best ? -own_choice : -n_variants, true);

        float total = 0, mean_logit = 0, relaxed_total = 0, mean_loss = 0;
        for (int j = threadIdx.x; j < n_variants; j += blockDim.x) {
            float *own = local + at(j, 4 * n_rows), *own_fit = fit + at(j, 4);
            differentiate(net, evidence + at(j, 6), own, own_fit, noise, 2 * n_pairs, j == chosen);
            const float odds = expf(own[logit] - peak);
            const float relaxed = expf((own[logit] + gumbel(gumbel_key, j) - best) / temperature);
            total += odds, mean_logit += odds * own[logit], relaxed_total += relaxed;
            mean_loss += relaxed * (own_fit[MISFIT * TILE] + own_fit[DIVERGENCE * TILE]);
        }
        total = across_block(total, false), mean_logit = across_block(mean_logit, false) / total;
        relaxed_total = across_block(relaxed_total, false), mean_loss = across_block(mean_loss, false) / relaxed_total;

        const Adam adam = {rate * powf(decay[blockIdx.x], step) / (1 - powf(first_decay, step + 1)),
                           1 / (1 - powf(second_decay, step + 1)), first_decay, second_decay, epsilon};
        for (int j = threadIdx.x; j < n_variants; j += blockDim.x) {
            float *own = local + at(j, 4 * n_rows), *own_fit = fit + at(j, 4);
            const float relaxed = expf((own[logit] + gumbel(gumbel_key, j) - best) / temperature) / relaxed_total;
            const float gain = mean_loss - own_fit[MISFIT * TILE] - own_fit[DIVERGENCE * TILE];
            own[GRADIENT * n_rows * TILE + logit] =
                relaxed * gain / temperature + expf(own[logit] - peak) / total * (mean_logit - own[logit]);
            for (int row = 0; row < n_rows; ++row)
                adam.step(own + row * TILE, n_rows * TILE, row == n_rows - 1 ? logit_rate : 1);
        }
        for (int i = threadIdx.x; i < size; i += blockDim.x) {
            shared[GRADIENT * size + i] = gradient[i];
            adam.step(shared + i, size, 1);
        }
    }
}
