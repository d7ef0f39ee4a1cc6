// Small tools that most kernels use. Constants that no file defines, such as kHidden, are the
// model's dimensions and the launcher's tile sizes, and types such as Weights and Inputs are
// formats. cudarun/cuda/launchers/ puts them in front of the source.
#pragma once
#include "ptx.cuh"

using Bits16 = unsigned short;
using Bits64 = unsigned long long;

constexpr unsigned kAllLanes = 0xffffffffu;
constexpr float kLog2E = 1.44269504f;
constexpr float kLargestF16 = 65504.f;

__device__ __forceinline__ int lane_index() { return threadIdx.x % 32; }
__device__ __forceinline__ int warp_index() { return threadIdx.x / 32; }
// In an mma, four adjacent lanes (a quad) share a row of the first operand and of the result.
__device__ __forceinline__ int quad_index() { return lane_index() / 4; }
__device__ __forceinline__ int quad_lane() { return threadIdx.x % 4; }

// Tells the compiler that the whole warp has this one value.
__device__ __forceinline__ int same_in_warp(int value) { return __shfl_sync(kAllLanes, value, 0); }

__device__ __forceinline__ float minus_infinity() { return __uint_as_float(0xff800000u); }
__device__ __forceinline__ float not_a_number() { return __uint_as_float(0x7fffffffu); }

struct Add {
  template <class T>
  __device__ T operator()(T a, T b) const {
    return a + b;
  }
};

struct Max {
  __device__ float operator()(float a, float b) const { return fmaxf(a, b); }
  template <class T>
  __device__ T operator()(T a, T b) const {
    return a > b ? a : b;
  }
};

// Reduces over each run of kLanes adjacent lanes. Every lane gets the same bits.
template <int kLanes = 32, class T, class Operation>
__device__ __forceinline__ T reduce_lanes(T value, Operation operation) {
#pragma unroll
  for (int distance = kLanes / 2; distance > 0; distance /= 2) {
    value = operation(value, __shfl_xor_sync(kAllLanes, value, distance));
  }
  return value;
}

// Reduces a value from each of some warps, in a fixed order. The whole warp calls this.
template <class T, int kCount, class Operation>
__device__ __forceinline__ T reduce_warps(const T (&of_warp)[kCount], Operation operation) {
  if (kCount == 32) return reduce_lanes(of_warp[lane_index() % kCount], operation);
  T value = of_warp[0];
#pragma unroll
  for (int warp = 1; warp < kCount; ++warp) value = operation(value, of_warp[warp]);
  return value;
}

// Reduces over a block of kBlockWarps warps, in a fixed order. Every thread gets the same bits.
template <int kBlockWarps, class T, class Operation>
__device__ __forceinline__ T reduce_block(T value, Operation operation) {
  __shared__ T of_warp[kBlockWarps];
  value = reduce_lanes(value, operation);
  if (lane_index() == 0) of_warp[warp_index()] = value;
  __syncthreads();
  value = reduce_warps(of_warp, operation);
  __syncthreads();
  return value;
}

// The sum of the values in this lane and the lanes below it.
__device__ __forceinline__ int sum_up_to_lane(int value) {
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    const int below = __shfl_up_sync(kAllLanes, value, distance);
    if (lane_index() >= distance) value += below;
  }
  return value;
}

// Maps floats to integers of the same order, and back. The two zeros are equal.
__device__ __forceinline__ unsigned to_ordered(float value) {
  const unsigned bits = __float_as_uint(value + 0.f);
  return bits >> 31 ? ~bits : bits | 0x80000000u;
}

__device__ __forceinline__ float from_ordered(unsigned ordered) {
  return __uint_as_float(ordered >> 31 ? ordered & 0x7fffffffu : ~ordered);
}

// Element `counter` of the SplitMix64 sequence that starts at `key`.
__device__ __forceinline__ Bits64 hash(Bits64 key, Bits64 counter) {
  Bits64 z = key + 0x9e3779b97f4a7c15ull * (counter + 1);
  z = (z ^ z >> 30) * 0xbf58476d1ce4e5b9ull;
  z = (z ^ z >> 27) * 0x94d049bb133111ebull;
  return z ^ z >> 31;
}

// Eight adjacent columns of a row: what one thread holds in the row-wise kernels.
struct __align__(16) Octet {
  float value[8];
};

__device__ __forceinline__ Octet load_octet(const float* address) {
  const float4 low = reinterpret_cast<const float4*>(address)[0];
  const float4 high = reinterpret_cast<const float4*>(address)[1];
  return {{low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w}};
}

__device__ __forceinline__ void store_octet(float* address, const Octet& octet) {
  const float* value = octet.value;
  reinterpret_cast<float4*>(address)[0] = {value[0], value[1], value[2], value[3]};
  reinterpret_cast<float4*>(address)[1] = {value[4], value[5], value[6], value[7]};
}
