// The inputs of Q8_0: int8 in blocks of 32 columns, each with a float32 scale. See format.cuh.
//   slice  [2 halves][4 quad lanes][4 blocks] 8 bytes; [8 blocks] scales; perhaps [8 blocks] sums
// Quad lane t holds columns 8t to 8t + 7 of each block.
//
// Weights that have minimums also need the sum of each block's rounded values. It is kept as two
// bf16 that add up to it, which is how the tensor cores take it.
#pragma once
#include "bytes.cuh"

template <class Round>
__device__ __forceinline__ int2 to_bytes(const Octet& octet, float inverse, Round round) {
  unsigned word[2] = {};
#pragma unroll
  for (int i = 0; i < 8; ++i) word[i / 4] |= (round(octet.value[i] * inverse) & 0xffu) << i % 4 * 8;
  return {static_cast<int>(word[0]), static_cast<int>(word[1])};
}

// A quad's own token gives the values and the sum. The result's two tokens, even and odd, give the
// scales.
struct BlockInputsHalf {
  int4 values[2];
  float4 even_scales;
  float4 odd_scales;
  unsigned sum;  // of block t, in quad lane t

  __device__ __forceinline__ int2 block_values(int block) const {
    const int4 word = values[block / 2];
    return block % 2 ? int2{word.z, word.w} : int2{word.x, word.y};
  }
};

template <bool kHasSums>
struct BlockInputs {
  static constexpr int kValueWords = 16;
  static constexpr int kScaleWords = kHasSums ? 4 : 2;
  static constexpr int kSliceWords = kValueWords + kScaleWords;
  static constexpr int kBlockColumns = 32;
  static constexpr int kSliceBlocks = kSliceColumns / kBlockColumns;

  using Half = BlockInputsHalf;

  static __device__ __forceinline__ Half load_half(const int4* values, const int4* own_scales,
                                                   const int4* even_scales, const int4* odd_scales,
                                                   int half) {
    const int4* own = values + half * 8 + quad_lane() * 2;
    const unsigned* sums = reinterpret_cast<const unsigned*>(own_scales) + kSliceBlocks;
    return {{own[0], own[1]},
            reinterpret_cast<const float4*>(even_scales)[half],
            reinterpret_cast<const float4*>(odd_scales)[half],
            kHasSums ? sums[half * 4 + quad_lane()] : 0};
  }

  // Where the lane's octet of a block lies in a row, in steps of 8 bytes.
  static __device__ __forceinline__ int octet_offset(int block) {
    return block / 4 * 16 + quad_lane() * 4 + block % 4;
  }

  // Where a block's scale lies after the row's values, in floats.
  static __device__ __forceinline__ int scale_offset(int block) {
    return kHasSums ? block + block / kSliceBlocks * kSliceBlocks : block;
  }

  static __device__ __forceinline__ int2 to_levels(const Octet& octet, float scale) {
    const float inverse = scale > 0.f ? fast_reciprocal(scale) : 0.f;
    return to_bytes(octet, inverse, [](float value) { return __float2int_rn(value); });
  }

  // The whole warp calls the functions below, and a quad holds one block.
  static __device__ __forceinline__ unsigned block_sum(int2 levels, float scale) {
    constexpr int kOnes = 0x01010101;
    const float sum =
        scale * reduce_lanes<4>(dp4a(levels.x, kOnes, dp4a(levels.y, kOnes, 0)), Add());
    const float rounded = __uint_as_float(pack_bf16(0.f, sum));
    return pack_bf16(rounded, sum - rounded);
  }

  static __device__ __forceinline__ void store(int4* row, int slices, int column,
                                               const Octet& octet, bool live = true) {
    const float scale = block_range<4>(octet) * (1.f / 127.f);
    const unsigned sum = kHasSums ? block_sum(to_levels(octet, scale), scale) : 0;
    if (!live) return;
    const int2 levels = to_levels(octet, scale);
    const int block = column / kBlockColumns;
    reinterpret_cast<int2*>(row)[octet_offset(block)] = levels;
    if (quad_lane() == 0) {
      float* own = reinterpret_cast<float*>(row + slices * kValueWords) + scale_offset(block);
      own[0] = scale;
      if (kHasSums) reinterpret_cast<unsigned*>(own)[kSliceBlocks] = sum;
    }
  }

  static __device__ __forceinline__ Octet load(const int4* row, int slices, int column) {
    const int block = column / kBlockColumns;
    const float scale =
        reinterpret_cast<const float*>(row + slices * kValueWords)[scale_offset(block)];
    return from_bytes(reinterpret_cast<const int2*>(row)[octet_offset(block)], scale);
  }
};

using Q8Inputs = BlockInputs<false>;
using SummedInputs = BlockInputs<true>;

// A format that needs no sums, for a matrix that shares its inputs with one that does.
template <class Format>
struct BesideMinimums : Format {
  using Inputs = SummedInputs;
};
