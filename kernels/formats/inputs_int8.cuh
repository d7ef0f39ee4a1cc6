// The inputs of the int8 format: blocks of 128 columns, each rotated and then rounded to signed
// bytes with a float32 scale. See format.cuh.
//   slice  [2 blocks] 128 bytes in their natural order; [2 blocks] scales, padded to a word
// Quad lane t multiplies words t and t + 4 of each block.
//
// The rotation multiplies a block by a Hadamard matrix H, whose entries are 1 and -1. Weights get
// the same, and H H = 128 I, so a dot product only grows by 128. But an outlier is spread over the
// whole block, and no longer takes the precision of its neighbours.
#pragma once
#include "bytes.cuh"

constexpr int kRotatedColumns = 128;
constexpr int kRotatedLanes = kRotatedColumns / 8;

// Multiplies by H, in a fixed butterfly. The whole warp calls this, and 16 lanes hold a block.
__device__ __forceinline__ Octet rotate(Octet octet) {
  float* value = octet.value;
#pragma unroll
  for (int distance = 1; distance < 8; distance *= 2) {
#pragma unroll
    for (int low = 0; low < 8; ++low) {
      if (low & distance) continue;
      const float difference = value[low] - value[low + distance];
      value[low] += value[low + distance];
      value[low + distance] = difference;
    }
  }
#pragma unroll
  for (int distance = 1; distance < kRotatedLanes; distance *= 2) {
    const float sign = lane_index() & distance ? -1.f : 1.f;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      value[i] = fmaf(sign, value[i], __shfl_xor_sync(kAllLanes, value[i], distance));
    }
  }
  return octet;
}

// Rounds octet * inverse to the nearest, ties to even. Adding 1.5 * 2^23 leaves that in the low
// byte.
__device__ __forceinline__ int2 nearest_bytes(const Octet& octet, float inverse) {
  const auto four = [&](int first) -> int {
    const auto bits = [&](int i) {
      return __float_as_uint(fmaf(octet.value[first + i], inverse, 12582912.f));
    };
    return __byte_perm(__byte_perm(bits(0), bits(1), 0x40), __byte_perm(bits(2), bits(3), 0x40),
                       0x5410);
  };
  return {four(0), four(4)};
}

struct Int8Inputs {
  static constexpr int kValueWords = 16;
  static constexpr int kScaleWords = 1;
  static constexpr int kSliceWords = kValueWords + kScaleWords;
  static constexpr int kBlockColumns = kRotatedColumns;

  struct Half {
    int4 values[2];
  };

  static __device__ __forceinline__ Half load_half(const int4* values, const int4*, const int4*,
                                                   const int4*, int half) {
    const int4* own = values + half * 8 + quad_lane();
    return {{own[0], own[4]}};
  }

  // Where a block's scale lies in a row, in floats.
  static __device__ __forceinline__ int scale_offset(int slices, int block) {
    return (slices * kValueWords + block / 2) * 4 + block % 2;
  }

  // The whole warp calls these two, and 16 lanes hold one block.
  static __device__ __forceinline__ void store(int4* row, int slices, int column,
                                               const Octet& octet, bool live = true) {
    const Octet rotated = rotate(octet);
    const float scale = block_range<kRotatedLanes>(rotated) * (1.f / 127.f);
    if (!live) return;
    const float inverse = scale > 0.f ? fast_reciprocal(scale) : 0.f;
    reinterpret_cast<int2*>(row)[column / 8] = nearest_bytes(rotated, inverse);
    if (column % kBlockColumns == 0) {
      reinterpret_cast<float*>(row)[scale_offset(slices, column / kBlockColumns)] = scale;
    }
  }

  static __device__ __forceinline__ Octet load(const int4* row, int slices, int column) {
    const float scale =
        reinterpret_cast<const float*>(row)[scale_offset(slices, column / kBlockColumns)];
    return rotate(
        from_bytes(reinterpret_cast<const int2*>(row)[column / 8], scale / kRotatedColumns));
  }
};
