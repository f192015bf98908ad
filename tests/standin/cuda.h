// Enough of CUDA to run a kernel on one CPU thread: a fiber for each CUDA thread, and one block at a time.
// A fiber runs until it meets a barrier, a warp operation or __nanosleep; a seeded scheduler picks the next.
//
// It cannot show a missing atomic, memory ordering, races between blocks, resource limits or inline PTX.

#include <setjmp.h>
#include <stdio.h>
#include <string.h>
#include <ucontext.h>

#include <type_traits>
#include <utility>

static struct { unsigned x, y, z; } threadIdx, blockIdx, blockDim, gridDim;

// The linker gathers every __shared__ variable between these two, so each block can start with junk in them.
extern char __start_standin_shared[] __attribute__((weak)), __stop_standin_shared[] __attribute__((weak));

namespace standin {

typedef unsigned long long Word;
const int MOST_THREADS = 1024, MOST_IDLE_ROUNDS = 1000;
const int STACK_BYTES = 65536 + 320;  // the odd size keeps the stacks' tops in different cache sets

struct Fiber {
    jmp_buf start, resume, *next;
};

struct Warp {
    unsigned ready, asleep, waiting;  // a bit for each lane
    int line;                         // where those that are `waiting` wait
    Word offered[32], values[32];     // of the warp operation under way, and of the last
};

static Fiber fibers[MOST_THREADS];
static Warp warps[MOST_THREADS / 32];
alignas(64) static char stacks[MOST_THREADS][STACK_BYTES];
static jmp_buf host;
static unsigned built, live, at_barrier, ready_warps, leader;
static int barrier_line, sleeping_line, idle_rounds;
static bool run_ahead;
static Word random_state;
static char failure[200];
static void (*body)(void**);
static void** arguments;

static unsigned random_bits() {
    random_state = random_state * 6364136223846793005ull + 1442695040888963407ull;
    return random_state >> 32;
}

// The first set bit, going round from `from`.
static unsigned next_bit(unsigned bits, unsigned from) {
    return (from + __builtin_ctzll(((Word)bits << 32 | bits) >> from)) % 32;
}

static void wake(unsigned warp, unsigned lanes) {
    warps[warp].ready |= lanes;
    if (lanes) ready_warps |= 1u << warp;
}

static void wake_block() {
    for (unsigned thread = 0; thread < blockDim.x; thread++) wake(thread / 32, 1u << thread % 32);
}

[[noreturn]] static void fail(const char* what, int line) {
    snprintf(failure, sizeof failure, "%s (line %d, block %u)", what, line, blockIdx.x);
    _longjmp(host, 1);
}

// No fiber is ready: wakes the sleepers, or says why the block is stuck.
static void unstick() {
    int waiting_line = 0;
    for (unsigned warp = 0; warp * 32 < blockDim.x; warp++) {
        Warp& w = warps[warp];
        if (w.waiting) waiting_line = w.line;
        wake(warp, std::exchange(w.asleep, 0));
    }
    if (ready_warps && ++idle_rounds > MOST_IDLE_ROUNDS) fail("deadlock: threads spin for ever", sleeping_line);
    if (ready_warps) return;
    if (waiting_line) fail("a warp operation lacks lanes", waiting_line);
    fail("divergent barrier: some threads never reach it", barrier_line);
}

[[noreturn]] __attribute__((noinline)) static void run_next() {
    if (!live) _longjmp(host, 1);
    if (!ready_warps) unstick();
    const unsigned draw = random_bits();
    const unsigned warp = next_bit(ready_warps, run_ahead ? leader : (draw >> 8) % ((blockDim.x + 31) / 32));
    const unsigned lane = next_bit(warps[warp].ready, draw >> 27);
    if (!(warps[warp].ready &= ~(1u << lane))) ready_warps &= ~(1u << warp);
    threadIdx.x = warp * 32 + lane;
    _longjmp(*fibers[threadIdx.x].next, 1);
}

// Unlike swapcontext, _setjmp and _longjmp leave the signal mask alone, and so make no system call.
__attribute__((noinline)) static void yield() {
    Fiber& self = fibers[threadIdx.x];
    self.next = &self.resume;
    if (!_setjmp(self.resume)) run_next();
    asm volatile("" ::: "memory");  // other fibers have run
}

// Never returns, so `start` stays valid for every later block, even after a failure.
static void fiber_main() {
    if (!_setjmp(fibers[built].start)) _longjmp(host, 1);
    body(arguments);
    live--, idle_rounds = 0;
    run_next();
}

__attribute__((noinline)) static void build_fiber() {
    ucontext_t context;
    getcontext(&context);
    context.uc_stack.ss_sp = stacks[built], context.uc_stack.ss_size = STACK_BYTES, context.uc_link = nullptr;
    makecontext(&context, fiber_main, 0);
    if (!_setjmp(host)) setcontext(&context);
    built++;
}

__attribute__((noinline)) static void run_block() {
    for (char* byte = __start_standin_shared; byte != __stop_standin_shared; byte++) *byte = random_bits() >> 24;
    for (unsigned thread = 0; thread < blockDim.x; thread++) fibers[thread].next = &fibers[thread].start;
    for (Warp& warp : warps) warp.ready = warp.asleep = warp.waiting = 0;
    live = blockDim.x, at_barrier = ready_warps = idle_rounds = 0;
    leader = (random_bits() >> 8) % ((blockDim.x + 31) / 32);
    wake_block();
    if (!_setjmp(host)) run_next();
}

static void barrier(int line) {
    if (at_barrier && line != barrier_line) fail("divergent barrier: threads wait at different ones", line);
    barrier_line = line;
    if (++at_barrier == blockDim.x) at_barrier = idle_rounds = 0, wake_block();
    yield();
}

static void sleep(int line) {
    sleeping_line = line;
    warps[threadIdx.x / 32].asleep |= 1u << threadIdx.x % 32;
    yield();
}

// Waits for the whole warp to reach this line, and gives the value of each lane.
static const Word* exchange(int line, unsigned mask, Word value) {
    const unsigned warp = threadIdx.x / 32, lane = threadIdx.x % 32;
    Warp& w = warps[warp];
    if (mask != ~0u) fail("a warp operation lacks lanes: only full masks are supported", line);
    if (w.waiting && line != w.line) fail("a warp operation lacks lanes: some wait at another", line);
    w.line = line, w.offered[lane] = value, w.waiting |= 1u << lane;
    if (w.waiting == ~0u) {
        memcpy(w.values, w.offered, sizeof w.values);
        wake(warp, std::exchange(w.waiting, 0));
    }
    yield();
    return w.values;
}

template <typename To, typename From> To bits(From from) {
    To to = 0;
    memcpy(&to, &from, sizeof to < sizeof from ? sizeof to : sizeof from);
    return to;
}

template <typename T> T shuffle(int line, unsigned mask, T value, int source) {
    if (source < 0 || source > 31) source = threadIdx.x % 32;
    return bits<T>(exchange(line, mask, bits<Word>(value))[source]);
}

static unsigned ballot(int line, unsigned mask, bool vote) {
    const Word* votes = exchange(line, mask, vote);
    unsigned result = 0;
    for (int i = 0; i < 32; i++) result |= (unsigned)(votes[i] & 1) << i;
    return result;
}

// A parameter's type in NumPy's letters: "i8" for a long long, "*f4" for a float pointer, "*V16" for a struct's.
template <typename Parameter> int describe(char* text) {
    using T = std::remove_cv_t<std::remove_pointer_t<Parameter>>;
    const char kind = std::is_same_v<T, bool> ? 'b' : std::is_floating_point_v<T> ? 'f'
                      : std::is_signed_v<T>   ? 'i' : std::is_unsigned_v<T>       ? 'u' : 'V';
    return sprintf(text, "%s%c%zu ", std::is_pointer_v<Parameter> ? "*" : "", kind, sizeof(T));
}

template <typename... Parameters> const char* signature(void (*)(Parameters...)) {
    static char text[16 * sizeof...(Parameters) + 1];
    char* end = text;
    ((end += describe<Parameters>(end)), ...);
    return text;
}

template <typename... Parameters, size_t... I> void call(void (*kernel)(Parameters...), void** values, std::index_sequence<I...>) {
    kernel(*(std::remove_cv_t<Parameters>*)values[I]...);
}

template <typename... Parameters> void call(void (*kernel)(Parameters...), void** values) {
    call(kernel, values, std::index_sequence_for<Parameters...>());
}

}  // namespace standin

// Runs the blocks in the given order, each with its own choice of schedule. Gives what went wrong, or "".
extern "C" const char* standin_launch(void (*kernel)(void**), void** values, unsigned blocks, unsigned threads,
                                      const long long* order, const bool* runs_ahead, standin::Word seed) {
    using namespace standin;
    body = kernel, arguments = values, random_state = seed, failure[0] = 0;
    gridDim = {blocks, 1, 1}, blockDim = {threads, 1, 1};
    while (built < threads) build_fiber();
    for (unsigned i = 0; i < blocks && !failure[0]; i++) blockIdx.x = order[i], run_ahead = runs_ahead[i], run_block();
    return failure;
}

#define STANDIN_EXPORT(kernel)                                                         \
    extern "C" const char* signature_##kernel() { return standin::signature(kernel); } \
    extern "C" void call_##kernel(void** values) { standin::call(kernel, values); }

#define __global__
#define __device__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __shared__ static __attribute__((used, section("standin_shared")))

#define __syncthreads() standin::barrier(__LINE__)
#define __nanosleep(nanoseconds) standin::sleep(__LINE__)
#define __syncwarp(...) ((void)standin::exchange(__LINE__, (~0u __VA_OPT__(, ) __VA_ARGS__), 0))
#define __ballot_sync(mask, vote) standin::ballot(__LINE__, mask, vote)
#define __any_sync(mask, vote) (__ballot_sync(mask, vote) != 0)
#define __all_sync(mask, vote) (__ballot_sync(mask, !(vote)) == 0)
#define __shfl_sync(mask, value, lane) standin::shuffle(__LINE__, mask, value, (lane) & 31)
#define __shfl_xor_sync(mask, value, step) standin::shuffle(__LINE__, mask, value, threadIdx.x % 32 ^ (step))
#define __shfl_up_sync(mask, value, step) standin::shuffle(__LINE__, mask, value, threadIdx.x % 32 - (step))
#define __shfl_down_sync(mask, value, step) standin::shuffle(__LINE__, mask, value, threadIdx.x % 32 + (step))

inline void __threadfence() {}
inline int __popc(unsigned bits) { return __builtin_popcount(bits); }
inline int __ffs(unsigned bits) { return __builtin_ffs(bits); }
inline int __clz(unsigned bits) { return bits ? __builtin_clz(bits) : 32; }
inline int __float_as_int(float value) { return standin::bits<int>(value); }
inline unsigned __float_as_uint(float value) { return standin::bits<unsigned>(value); }
inline float __int_as_float(int value) { return standin::bits<float>(value); }
inline float __uint_as_float(unsigned value) { return standin::bits<float>(value); }
inline long long __double_as_longlong(double value) { return standin::bits<long long>(value); }
inline double __longlong_as_double(long long value) { return standin::bits<double>(value); }
template <typename T> T __ldg(const T* place) { return *place; }
template <typename A, typename B> std::common_type_t<A, B> min(A a, B b) { return b < a ? b : a; }
template <typename A, typename B> std::common_type_t<A, B> max(A a, B b) { return a < b ? b : a; }

#define STANDIN_ATOMIC(name, result) \
    template <typename T> T name(T* place, std::common_type_t<T> value) { return std::exchange(*place, result); }
STANDIN_ATOMIC(atomicAdd, *place + value)
STANDIN_ATOMIC(atomicSub, *place - value)
STANDIN_ATOMIC(atomicMin, min(*place, value))
STANDIN_ATOMIC(atomicMax, max(*place, value))
STANDIN_ATOMIC(atomicAnd, *place & value)
STANDIN_ATOMIC(atomicOr, *place | value)
STANDIN_ATOMIC(atomicExch, value)
template <typename T> T atomicCAS(T* place, std::common_type_t<T> expected, std::common_type_t<T> value) {
    return atomicExch(place, *place == expected ? value : *place);
}
