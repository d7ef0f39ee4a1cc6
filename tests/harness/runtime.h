// What a kernel sees of runtime.cpp. No standard header, so that kernels compile quickly.
#pragma once

struct alignas(8) int2 {
  int x, y;
};
struct alignas(8) uint2 {
  unsigned x, y;
};
struct alignas(8) float2 {
  float x, y;
};
struct alignas(16) int4 {
  int x, y, z, w;
};
struct alignas(16) uint4 {
  unsigned x, y, z, w;
};
struct alignas(16) float4 {
  float x, y, z, w;
};
struct uint3 {
  unsigned x, y, z;
};

#pragma GCC visibility push(default)
namespace harness {

using Word = unsigned long long;

// What a compiled kernel exports.
struct Kernel {
  const char* parameters;  // a letter each: pointer, int or float
  int max_threads;
  char* shared_begin;  // its `__shared__` variables
  char* shared_end;
  void (*run)(const Word* arguments);
};

template <class To, class From>
inline To bit_cast(From from) {
  To to{};
  __builtin_memcpy(&to, &from, sizeof(To) < sizeof(From) ? sizeof(To) : sizeof(From));
  return to;
}

// Collectives. The threads that meet must all come from the same source line.
void sync_block(int line);
void sync_warp();
int own_lane();
Word shuffle(Word value, int source_lane, unsigned mask, int line);
unsigned ballot(bool vote, unsigned mask, int line);

}  // namespace harness

// The twins of kernels/common/ptx.cuh.
int4* dynamic_shared();
unsigned shared_address(const void* pointer);
template <class T>
inline T* as_global(T* pointer) {
  return pointer;
}
template <class T>
inline T* as_shared(T* pointer) {
  return pointer;
}
inline float fast_reciprocal(float x) { return 1.f / x; }
inline float fast_rsqrt(float x) { return 1.f / __builtin_sqrtf(x); }
void wait_for_previous_kernel();
inline void let_next_kernel_start() {}
int4 load_streaming(const int4* address);
void prefetch_to_l2(const void* start, int bytes);
inline void store_if(bool wanted, float2* global, float2 pair) {
  if (wanted) *global = pair;
}
inline void store_if(bool wanted, unsigned* global, unsigned pair) {
  if (wanted) *global = pair;
}
inline void add_if(bool wanted, float2* global, float2 pair) {
  if (wanted) *global = {global->x + pair.x, global->y + pair.y};
}
void copy_async(int4* shared, const int4* global, bool wanted = true);
void commit_copies();
void wait_for_copies(int pending);
template <int kPending>
inline void wait_for_copies() {
  wait_for_copies(kPending);
}
int dp4a(int a, int b, int start);
int4 load_matrices(const void* row, int line = __builtin_LINE());
int4 mma_int8(int4 a, int b0, int b1, int4 start, int line = __builtin_LINE());
void mma_f16(float4& sum, int4 a, int b0, int b1, int line = __builtin_LINE());
void mma_tf32(float4& sum, float4 a, float b0, float b1, int line = __builtin_LINE());
void mma_bf16(float4& sum, int4 a, int b0, int b1, int line = __builtin_LINE());
unsigned pack_f16(float first, float second);
unsigned pack_bf16(float first, float second);
float2 unpack_f16(unsigned pair);
unsigned subtract_f16(unsigned a, unsigned b);
float fast_exp2(float x);
unsigned warp_max_unsigned(unsigned value, int line = __builtin_LINE());

// CUDA's own, kept out of line to save compile time.
unsigned __byte_perm(unsigned low, unsigned high, unsigned selector);
int __float2int_rn(float x);
unsigned long long __float2ull_rn(float x);
#pragma GCC visibility pop
