// Runs scan.cu on the CPU. A block's threads are fibers that each run until they must wait, so a
// missing barrier gives a wrong answer and a divergent one is reported. Not modelled: streams, the
// memory model, and the few functions that scan.cu spells in PTX.
#include <math.h>
#include <setjmp.h>
#include <string.h>
#include <ucontext.h>

#define __device__
#define __global__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __shared__ static  // blocks run one at a time

constexpr unsigned BLOCK = 256, WARP = 32;
static struct { unsigned x; } threadIdx, blockIdx;
static jmp_buf scheduler, fibers[BLOCK];
static unsigned long long progress;

// Not swapcontext, which makes a system call each time.
__attribute__((noinline)) static void jump(jmp_buf from, jmp_buf to) {
  if (!_setjmp(from)) _longjmp(to, 1);
}

struct Barrier {
  unsigned waiting = 0, generation = 0;

  void wait(unsigned members) {
    unsigned mine = generation;
    ++progress;
    if (++waiting == members) waiting = 0, ++generation;
    while (generation == mine) jump(fibers[threadIdx.x], scheduler);
  }
};
static Barrier block_barrier, warp_barriers[BLOCK / WARP];

static void __syncthreads() { block_barrier.wait(BLOCK); }

template <class T> T __shfl_down_sync(unsigned, T value, unsigned distance) {
  static T lanes[2][BLOCK];  // alternating, so that one barrier is enough
  unsigned thread = threadIdx.x;
  Barrier& barrier = warp_barriers[thread / WARP];
  T* shared = lanes[barrier.generation % 2];
  shared[thread] = value;
  barrier.wait(WARP);
  return thread % WARP + distance < WARP ? shared[thread + distance] : value;
}

template <class To, class From> To reinterpret(From from) {
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}
static double __longlong_as_double(long long x) { return reinterpret<double>(x); }
static long long __double_as_longlong(double x) { return reinterpret<long long>(x); }
static float __uint_as_float(unsigned x) { return reinterpret<float>(x); }
static double __dmul_rn(double a, double b) { return a * b; }
static void atomicAdd(unsigned* target, unsigned value) { *target += value; }

#include "scan.cu"

static_assert(BLOCK == THREADS);
static void (*kernel)(Launch);
static const Launch* argument;
static bool finished[BLOCK];

static void fiber() {
  for (;;) {
    jump(fibers[threadIdx.x], scheduler);
    kernel(*argument);
    finished[threadIdx.x] = true;
    ++progress;
  }
}

__attribute__((constructor)) static void start_fibers() {
  static char stacks[BLOCK][1 << 16];
  for (threadIdx.x = 0; threadIdx.x < BLOCK; ++threadIdx.x) {
    ucontext_t context;
    getcontext(&context);
    context.uc_stack.ss_sp = stacks[threadIdx.x];
    context.uc_stack.ss_size = sizeof stacks[0];
    makecontext(&context, fiber, 0);
    if (!_setjmp(scheduler)) setcontext(&context);
  }
}

extern "C" unsigned argument_size() { return sizeof(Launch); }

// Returns false if some threads wait at a barrier that others never reach.
extern "C" bool run(void (*function)(Launch), unsigned blocks, const Launch* launch) {
  kernel = function, argument = launch;
  for (blockIdx.x = 0; blockIdx.x < blocks; ++blockIdx.x) {
    memset(finished, 0, sizeof finished);
    for (unsigned running = BLOCK; running;) {
      unsigned long long before = progress;
      for (unsigned turn = 0; turn < BLOCK; ++turn) {
        threadIdx.x = blockIdx.x % 2 ? BLOCK - 1 - turn : turn;  // no order may be relied on
        if (finished[threadIdx.x]) continue;
        jump(scheduler, fibers[threadIdx.x]);
        running -= finished[threadIdx.x];
      }
      if (progress == before) return false;
    }
  }
  return true;
}
