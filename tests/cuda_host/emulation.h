// Runs CUDA source on the host, for tests. Each thread of a block is a fiber, which runs until it must wait at a
// barrier or a warp exchange. Blocks run one after another, so `static` serves as shared memory.
#include <setjmp.h>
#include <ucontext.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <functional>
#include <string>
#include <type_traits>
#include <utility>
#include <vector>

#define __global__
#define __device__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __shared__ static

struct Index { unsigned x, y, z; };
struct alignas(8) uint2 { unsigned x, y; };
struct alignas(16) uint4 { unsigned x, y, z, w; };
struct alignas(16) int4 { int x, y, z, w; };
struct alignas(8) float2 { float x, y; };
struct alignas(16) float4 { float x, y, z, w; };
static Index threadIdx, blockIdx, blockDim, gridDim;
using std::max;
using std::min;
using std::rint;

namespace host {
struct Fiber { jmp_buf resume; bool started, done; std::vector<char> stack; };
struct Barrier { unsigned arrived, round; };
static Fiber fibers[1024];
static jmp_buf scheduler;
static Barrier block_barrier, warp_barriers[32];
static std::function<void()> body;
static unsigned long progress;
static bool misaligned;

static void wait(Barrier& barrier, unsigned count) {
    const unsigned round = barrier.round;
    ++progress;
    if (++barrier.arrived == count) barrier.arrived = 0, ++barrier.round;
    while (barrier.round == round)
        if (!_setjmp(fibers[threadIdx.x].resume)) _longjmp(scheduler, 1);
}

// Every lane's value. Rounds alternate between two buffers, so one barrier is enough.
template <typename T>
const T* exchange(const T& value) {
    static T slots[32][2][32];
    Barrier& barrier = warp_barriers[threadIdx.x / 32];
    T* lanes = slots[threadIdx.x / 32][barrier.round % 2];
    lanes[threadIdx.x % 32] = value;
    wait(barrier, 32);
    return lanes;
}

static void enter() {
    body();
    fibers[threadIdx.x].done = true, ++progress;
    _longjmp(scheduler, 1);
}

__attribute__((noinline)) static void resume(Fiber& fiber) {
    if (_setjmp(scheduler)) return;
    if (fiber.started) _longjmp(fiber.resume, 1);
    static ucontext_t context;
    getcontext(&context);
    fiber.started = true;
    fiber.stack.resize(1 << 16);
    context.uc_stack.ss_sp = fiber.stack.data(), context.uc_stack.ss_size = fiber.stack.size();
    makecontext(&context, enter, 0);
    setcontext(&context);
}

// False on a deadlock. Odd blocks run their threads backwards, so that a missing barrier shows in either direction.
static bool run_block(bool backwards) {
    block_barrier = {};
    for (Barrier& barrier : warp_barriers) barrier = {};
    for (unsigned t = 0; t < blockDim.x; ++t) fibers[t].started = fibers[t].done = false;
    for (bool running = true; running;) {
        const unsigned long before = progress;
        running = false;
        // A warp runs as far as it can before the next one starts, as it may on a card.
        for (unsigned w = 0; w < blockDim.x / 32; ++w)
            for (unsigned long last = ~progress; last != progress;) {
                last = progress;
                for (unsigned t = 32 * w; t < 32 * w + 32; ++t) {
                    threadIdx = {backwards ? blockDim.x - 1 - t : t, 0, 0};
                    if (!fibers[threadIdx.x].done) running = true, resume(fibers[threadIdx.x]);
                }
            }
        if (running && progress == before) return false;
    }
    return true;
}

template <typename T>
constexpr char code_of() {
    using Target = std::remove_cv_t<std::remove_pointer_t<T>>;
    if (!std::is_pointer_v<T>) return std::is_same_v<T, int> ? 'i' : std::is_same_v<T, float> ? 'f' : std::is_same_v<T, double> ? 'd' : '?';
    if (std::is_same_v<Target, float> || std::is_same_v<Target, float4>) return 'F';
    if (std::is_same_v<Target, double>) return 'D';
    return std::is_same_v<Target, int> ? 'I' : std::is_same_v<Target, long long> ? 'L' : 'U';
}

template <typename... A, size_t... I>
void call(void (*kernel)(A...), void** arguments, std::index_sequence<I...>) { kernel(*static_cast<A*>(arguments[I])...); }

// 0 if the kernel ran, 1 if `types` do not match its parameters, 2 if it deadlocked, 3 if it misaligned an access.
template <typename... A>
int launch(void (*kernel)(A...), const unsigned* shape, void** arguments, const char* types) {
    if (std::string{code_of<A>()...} != types) return 1;
    gridDim = {shape[0], shape[1], shape[2]}, blockDim = {shape[3], 1, 1};
    misaligned = false;
    body = [=] { call(kernel, arguments, std::index_sequence_for<A...>{}); };
    for (unsigned z = 0; z < gridDim.z; ++z)
        for (unsigned y = 0; y < gridDim.y; ++y)
            for (unsigned x = 0; x < gridDim.x; ++x)
                if (blockIdx = {x, y, z}; !run_block((x + y + z) % 2) || misaligned) return misaligned ? 3 : 2;
    return 0;
}

// Whether parameter `i` points to memory that the kernel may change.
template <typename... A>
int writes(void (*)(A...), unsigned i) {
    const bool found[] = {(std::is_pointer_v<A> && !std::is_const_v<std::remove_pointer_t<A>>)...};
    return i < sizeof...(A) && found[i];
}
}  // namespace host

// -fsanitize=alignment calls this before an access that a card would fault on. The thread ends there.
extern "C" void __ubsan_handle_type_mismatch_v1(void*, void*) {
    host::misaligned = host::fibers[threadIdx.x].done = true;
    _longjmp(host::scheduler, 1);
}

#define EXPORT(name)                                                                     \
    extern "C" int launch_##name(const unsigned* shape, void** arguments, const char* types) { \
        return host::launch(name, shape, arguments, types);                              \
    }                                                                                    \
    extern "C" int writes_##name(unsigned i) { return host::writes(name, i); }

inline void __syncthreads() { host::wait(host::block_barrier, blockDim.x); }
inline void __syncwarp() { host::exchange(0); }
template <typename T> T __shfl_sync(unsigned, T value, int lane) { return host::exchange(value)[lane]; }
template <typename T> T __shfl_xor_sync(unsigned, T value, int gap) { return host::exchange(value)[(threadIdx.x % 32) ^ gap]; }
template <typename T> T __shfl_down_sync(unsigned, T value, int gap) {
    const int lane = threadIdx.x % 32;
    return host::exchange(value)[lane + gap < 32 ? lane + gap : lane];
}
template <typename T> T __shfl_up_sync(unsigned, T value, int gap) {
    const int lane = threadIdx.x % 32;
    return host::exchange(value)[lane >= gap ? lane - gap : lane];
}
inline unsigned __ballot_sync(unsigned, int vote) {
    const int* votes = host::exchange(vote);
    unsigned bits = 0;
    for (int lane = 0; lane < 32; ++lane) bits |= unsigned(votes[lane] != 0) << lane;
    return bits;
}
inline int __any_sync(unsigned mask, int vote) { return __ballot_sync(mask, vote) != 0; }
inline int __all_sync(unsigned mask, int vote) { return __ballot_sync(mask, !vote) == 0; }
template <typename T> T __ldg(const T* cell) { return *cell; }
template <typename T> T atomicAdd(T* cell, T value) { return std::exchange(*cell, *cell + value); }
template <typename T> T atomicMax(T* cell, T value) { return std::exchange(*cell, max(*cell, value)); }
template <typename T> T atomicMin(T* cell, T value) { return std::exchange(*cell, min(*cell, value)); }
template <typename T> T atomicOr(T* cell, T value) { return std::exchange(*cell, *cell | value); }
inline int __popc(unsigned word) { return __builtin_popcount(word); }
inline int __ffs(int word) { return __builtin_ffs(word); }
inline int __clz(int word) { return word ? __builtin_clz(word) : 32; }
inline int __popcll(unsigned long long word) { return __builtin_popcountll(word); }
inline int __float2int_rn(float value) { return (int)std::nearbyint(value); }
inline int __float_as_int(float value) { int bits; std::memcpy(&bits, &value, 4); return bits; }
inline float __int_as_float(int bits) { float value; std::memcpy(&value, &bits, 4); return value; }
inline float __fdividef(float x, float y) { return x / y; }
inline float cospif(float x) { return (float)std::cos(M_PI * x); }
inline float sinpif(float x) { return (float)std::sin(M_PI * x); }
inline float rsqrtf(float x) { return 1 / std::sqrt(x); }
inline double rsqrt(double x) { return 1 / std::sqrt(x); }
#define __expf expf
#define __logf logf

inline unsigned __byte_perm(unsigned x, unsigned y, unsigned selector) {
    const unsigned long long bytes = (unsigned long long)y << 32 | x;
    unsigned result = 0;
    for (int i = 0; i < 4; ++i) result |= (unsigned)(bytes >> 8 * (selector >> 4 * i & 7) & 255) << 8 * i;
    return result;
}

inline int __dp4a(int x, int y, int sum) {
    for (int i = 0; i < 4; ++i) sum += (signed char)(x >> 8 * i) * (signed char)(y >> 8 * i);
    return sum;
}

// mma.m16n8k32 on signed bytes, element by element, from the fragment layouts in the PTX manual.
#ifndef PLAIN_MMA
#define MMA_PROVIDED
inline void mma(int (&c)[4], const unsigned (&a)[4], const unsigned (&b)[2]) {
    struct Fragments { signed char a[16], b[8]; } mine;
    std::memcpy(mine.a, a, 16), std::memcpy(mine.b, b, 8);
    const Fragments* lanes = host::exchange(mine);
    const int lane = threadIdx.x % 32;
    for (int i = 0; i < 4; ++i) {
        const int row = (lane >> 2) + (i >= 2 ? 8 : 0), column = lane % 4 * 2 + (i & 1);
#pragma GCC unroll 32
        for (int k = 0; k < 32; ++k)
            c[i] += lanes[row % 8 * 4 + k % 16 / 4].a[k % 4 + (row >= 8 ? 4 : 0) + (k >= 16 ? 8 : 0)] *
                    lanes[column * 4 + k % 16 / 4].b[k % 4 + (k >= 16 ? 4 : 0)];
    }
}
#endif
