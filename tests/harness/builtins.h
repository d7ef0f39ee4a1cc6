// CUDA's keywords and built-in functions for g++. It is read before every kernel.
#pragma once
#include "runtime.h"

#define __global__
#define __device__
#define __host__
#define __forceinline__ inline
#define __noinline__ __attribute__((noinline))
#define __align__(bytes) __attribute__((aligned(bytes)))
#define __launch_bounds__(...)
#define __shared__ static  // blocks run one at a time

using size_t = decltype(sizeof(0));

#pragma GCC visibility push(default)
extern "C" {
extern const uint3 threadIdx, blockIdx, blockDim, gridDim;  // constant as any one thread sees them
float fmaf(float, float, float), fmaxf(float, float), fminf(float, float);
float fabsf(float), ceilf(float), floorf(float), roundf(float), rintf(float), sqrtf(float);
float logf(float), log2f(float), log1pf(float), expf(float), exp2f(float);
}
#pragma GCC visibility pop

inline void __syncthreads(int line = __builtin_LINE()) { harness::sync_block(line); }
inline void __syncwarp(unsigned = ~0u) { harness::sync_warp(); }

template <class T>
inline T __shfl_sync(unsigned mask, T value, int lane, int width = 32,
                     int line = __builtin_LINE()) {
  static_assert(sizeof(T) == 4 || sizeof(T) == 8);
  const int source = (threadIdx.x & 31 & -width) | (lane & (width - 1));
  return harness::bit_cast<T>(
      harness::shuffle(harness::bit_cast<harness::Word>(value), source, mask, line));
}

template <class T>
inline T __shfl_xor_sync(unsigned mask, T value, int bits, int line = __builtin_LINE()) {
  return __shfl_sync(mask, value, threadIdx.x ^ bits, 32, line);
}

template <class T>
inline T __shfl_up_sync(unsigned mask, T value, unsigned distance, int line = __builtin_LINE()) {
  const unsigned lane = threadIdx.x % 32;
  return __shfl_sync(mask, value, lane < distance ? lane : lane - distance, 32, line);
}

inline unsigned __ballot_sync(unsigned mask, bool vote, int line = __builtin_LINE()) {
  return harness::ballot(vote, mask, line);
}
inline int __any_sync(unsigned mask, bool vote, int line = __builtin_LINE()) {
  return harness::ballot(vote, mask, line) != 0;
}
inline int __all_sync(unsigned mask, bool vote, int line = __builtin_LINE()) {
  return harness::ballot(vote, mask, line) == ~0u;
}

inline int __popc(unsigned x) { return __builtin_popcount(x); }
inline int __ffs(int x) { return __builtin_ffs(x); }
inline int __clz(int x) { return x ? __builtin_clz(x) : 32; }
inline int __float_as_int(float x) { return harness::bit_cast<int>(x); }
inline unsigned __float_as_uint(float x) { return harness::bit_cast<unsigned>(x); }
inline float __int_as_float(int x) { return harness::bit_cast<float>(x); }
inline float __uint_as_float(unsigned x) { return harness::bit_cast<float>(x); }

// As in CUDA, a signed and an unsigned value compare as unsigned.
template <class A, class B>
inline auto min(A a, B b) {
  return a < b ? a : b;
}
template <class A, class B>
inline auto max(A a, B b) {
  return a > b ? a : b;
}
inline float min(float a, float b) { return fminf(a, b); }
inline float max(float a, float b) { return fmaxf(a, b); }

// Threads switch only in collectives, so plain arithmetic is atomic. The `| 0` refuses floats.
template <class T>
inline T atomicAdd(T* address, decltype(T() | 0) value) {
  const T old = *address;
  *address = old + value;
  return old;
}

inline unsigned atomicInc(unsigned* address, unsigned greatest) {
  const unsigned old = *address;
  *address = old >= greatest ? 0 : old + 1;
  return old;
}

template <class T>
inline T atomicMax(T* address, decltype(T() | 0) value) {
  const T old = *address;
  *address = max(old, value);
  return old;
}

template <class T>
inline T atomicOr(T* address, decltype(T() | 0) value) {
  const T old = *address;
  *address = old | value;
  return old;
}

namespace harness {

// The linker's names for the uninitialised statics, which are the `__shared__` variables.
extern "C" __attribute__((visibility("hidden"))) char __bss_start[], _end[];

template <class T>
constexpr char kind(T*) {
  return 'p';
}
constexpr char kind(int) { return 'i'; }
constexpr char kind(unsigned) { return 'i'; }
constexpr char kind(float) { return 'f'; }

template <class... Parameters>
constexpr char kKinds[] = {kind(Parameters())..., 0};

// Braces around this constructor's arguments make them evaluate from left to right.
struct Call {
  template <class... Parameters>
  Call(void (*entry)(Parameters...), Parameters... arguments) {
    entry(arguments...);
  }
};

template <auto kEntry, class... Parameters>
constexpr Kernel describe(void (*)(Parameters...), int max_threads = 1024, int /*min_blocks*/ = 0) {
  const auto run = [](const Word* next) { Call{kEntry, bit_cast<Parameters>(*next++)...}; };
  return {kKinds<Parameters...>, max_threads, __bss_start, _end, run};
}

}  // namespace harness
