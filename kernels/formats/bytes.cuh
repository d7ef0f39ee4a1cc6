// What the 8-bit formats share: a block's range, and the values of its bytes.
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

__device__ __forceinline__ Octet from_bytes(int2 bytes, float scale) {
  Octet octet;
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    octet.value[i] = static_cast<signed char>((i < 4 ? bytes.x : bytes.y) >> i % 4 * 8) * scale;
  }
  return octet;
}
