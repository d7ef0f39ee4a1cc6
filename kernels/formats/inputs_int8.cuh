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

// Multiplying by H is a fixed butterfly, from the nearest columns to the farthest. These are its
// rounds among a lane's own octets.
template <int kOctets>
__device__ __forceinline__ void rotate_in_lane(Octet* octets) {
#pragma unroll
  for (int distance = 1; distance < kOctets * 8; distance *= 2) {
#pragma unroll
    for (int i = 0; i < kOctets * 8; ++i) {
      if (i & distance) continue;
      float& low = octets[i / 8].value[i % 8];
      float& high = octets[(i + distance) / 8].value[(i + distance) % 8];
      const float difference = low - high;
      low += high;
      high = difference;
    }
  }
}

// One round between the lanes that are `distance` apart. The whole warp calls this.
__device__ __forceinline__ void rotate_across(Octet& octet, int distance) {
  const float sign = lane_index() & distance ? -1.f : 1.f;
#pragma unroll
  for (float& value : octet.value) {
    value = fmaf(sign, value, __shfl_xor_sync(kAllLanes, value, distance));
  }
}

// All the rounds. The whole warp calls this, and 16 lanes hold a block.
__device__ __forceinline__ Octet rotate(Octet octet) {
  rotate_in_lane<1>(&octet);
#pragma unroll
  for (int distance = 1; distance < kRotatedLanes; distance *= 2) rotate_across(octet, distance);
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
  static constexpr int kHalfOctets = kBlockColumns / 16;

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

  static __device__ __forceinline__ float inverse_of(float scale) {
    return scale > 0.f ? fast_reciprocal(scale) : 0.f;
  }

  // The whole warp calls the rest. For store and load, 16 lanes hold one block.
  static __device__ __forceinline__ void store(int4* row, int slices, int column,
                                               const Octet& octet, bool live = true) {
    const Octet rotated = rotate(octet);
    const float scale = block_range<kRotatedLanes>(rotated) * (1.f / 127.f);
    if (!live) return;
    reinterpret_cast<int2*>(row)[column / 8] = nearest_bytes(rotated, inverse_of(scale));
    if (column % kBlockColumns == 0) {
      reinterpret_cast<float*>(row)[scale_offset(slices, column / kBlockColumns)] = scale;
    }
  }

  // As store in half the instructions, where lanes i and i + 16 hold the two halves of a block.
  // `column` is the block's first. A finite block gets the same bits, and any other a scale that is
  // not finite.
  static __device__ __forceinline__ void store_halves(int4* row, int slices, int column,
                                                      Octet (&octets)[kHalfOctets], bool live) {
    rotate_in_lane<kHalfOctets>(octets);
    float range = not_a_number();  // it stays one only if a NaN has spread to the whole block
#pragma unroll
    for (int i = 0; i < kHalfOctets; ++i) {
      rotate_across(octets[i], 16);
      float largest = fabsf(octets[i].value[0]);
#pragma unroll
      for (int j = 1; j < 8; ++j) largest = fmaxf(largest, fabsf(octets[i].value[j]));
      range = fmaxf(range, largest);
    }
    const float scale = fmaxf(range, __shfl_xor_sync(kAllLanes, range, 16)) * (1.f / 127.f);
    if (live) {
      int4* words = row + column / 16 + lane_index() / 16 * (kHalfOctets / 2);
#pragma unroll
      for (int i = 0; i < kHalfOctets / 2; ++i) {
        const int2 first = nearest_bytes(octets[2 * i], inverse_of(scale));
        const int2 second = nearest_bytes(octets[2 * i + 1], inverse_of(scale));
        words[i] = {first.x, first.y, second.x, second.y};
      }
      reinterpret_cast<float*>(row)[scale_offset(slices, column / kBlockColumns)] = scale;
    }
    __syncwarp();
  }

  static __device__ __forceinline__ Octet load(const int4* row, int slices, int column) {
    const float scale =
        reinterpret_cast<const float*>(row)[scale_offset(slices, column / kBlockColumns)];
    return rotate(
        from_bytes(reinterpret_cast<const int2*>(row)[column / 8], scale / kRotatedColumns));
  }
};
