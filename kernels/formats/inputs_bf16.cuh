// bf16 inputs, without scales. See format.cuh.
//   slice  256 values in their natural order
// Quad lane t holds columns 16t to 16t + 15 of every 64.
#pragma once
#include "format.cuh"

__device__ __forceinline__ uint4 to_bf16(const Octet& octet) {
  const float* value = octet.value;
  return {pack_bf16(value[0], value[1]), pack_bf16(value[2], value[3]),
          pack_bf16(value[4], value[5]), pack_bf16(value[6], value[7])};
}

struct Bf16Inputs {
  static constexpr int kValueWords = 32;
  static constexpr int kScaleWords = 0;
  static constexpr int kSliceWords = kValueWords;
  static constexpr int kBlockColumns = 8;

  struct Half {
    int4 values[4];
  };

  static __device__ __forceinline__ Half load_half(const int4* values, const int4*, const int4*,
                                                   const int4*, int half) {
    const int4* own = values + half * 16 + quad_lane() * 2;
    return {{own[0], own[1], own[8], own[9]}};
  }

  static __device__ __forceinline__ void store(int4* row, int, int column, const Octet& octet,
                                               bool live = true) {
    if (live) reinterpret_cast<uint4*>(row)[column / 8] = to_bf16(octet);
  }

  static __device__ __forceinline__ Octet load(const int4* row, int, int column) {
    return from_bf16(reinterpret_cast<const uint4*>(row)[column / 8]);
  }
};
