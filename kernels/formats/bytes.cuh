// What the 8-bit formats share: rounding octets to signed bytes, and dot products without mma.
#pragma once
#include "format.cuh"

// The largest magnitude in the octets of kLanes adjacent lanes. Comparing bits lets a NaN win.
template <int kLanes>
__device__ __forceinline__ float block_range(const Octet& octet) {
  unsigned largest = 0;
#pragma unroll
  for (int i = 0; i < 8; ++i) largest = Max()(largest, __float_as_uint(fabsf(octet.value[i])));
  return __uint_as_float(reduce_lanes<kLanes>(largest, Max()));
}

template <class Round>
__device__ __forceinline__ int2 to_bytes(const Octet& octet, float inverse, Round round) {
  unsigned word[2] = {};
#pragma unroll
  for (int i = 0; i < 8; ++i) word[i / 4] |= (round(octet.value[i] * inverse) & 0xffu) << i % 4 * 8;
  return {static_cast<int>(word[0]), static_cast<int>(word[1])};
}

__device__ __forceinline__ Octet from_bytes(int2 bytes, float scale) {
  Octet octet;
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    octet.value[i] = static_cast<signed char>((i < 4 ? bytes.x : bytes.y) >> i % 4 * 8) * scale;
  }
  return octet;
}

// Sums the lanes' dot products of two rows over their quad. Even lanes get the even row's sum, and
// odd lanes the odd row's: neighbours swap rows, so two shuffles are enough.
__device__ __forceinline__ int sum_rows_over_quad(int even_row, int odd_row) {
  const bool takes_odd_row = quad_lane() % 2;
  int dot = takes_odd_row ? odd_row : even_row;
  dot += __shfl_xor_sync(kAllLanes, takes_odd_row ? even_row : odd_row, 1);
  return dot + __shfl_xor_sync(kAllLanes, dot, 2);
}
