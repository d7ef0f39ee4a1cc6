// The inputs of Q8_0: int8 in blocks of 32 columns, each with a float32 scale. See format.cuh.
//   slice  [2 halves][4 quad lanes][4 blocks] 8 bytes; [8 blocks] scales
// Quad lane t holds columns 8t to 8t + 7 of each block.
#pragma once
#include "bytes.cuh"

template <class Round>
__device__ __forceinline__ int2 to_bytes(const Octet& octet, float inverse, Round round) {
  unsigned word[2] = {};
#pragma unroll
  for (int i = 0; i < 8; ++i) word[i / 4] |= (round(octet.value[i] * inverse) & 0xffu) << i % 4 * 8;
  return {static_cast<int>(word[0]), static_cast<int>(word[1])};
}

struct Q8Inputs {
  static constexpr int kValueWords = 16;
  static constexpr int kScaleWords = 2;
  static constexpr int kSliceWords = kValueWords + kScaleWords;
  static constexpr int kBlockColumns = 32;

  // A quad's own token gives the values. The result's two tokens, even and odd, give the scales.
  struct Half {
    int4 values[2];
    float4 even_scales;
    float4 odd_scales;

    __device__ __forceinline__ int2 block_values(int block) const {
      const int4 word = values[block / 2];
      return block % 2 ? int2{word.z, word.w} : int2{word.x, word.y};
    }
  };

  static __device__ __forceinline__ Half load_half(const int4* values, const int4* even_scales,
                                                   const int4* odd_scales, int half) {
    const int4* own = values + half * 8 + quad_lane() * 2;
    return {{own[0], own[1]},
            reinterpret_cast<const float4*>(even_scales)[half],
            reinterpret_cast<const float4*>(odd_scales)[half]};
  }

  // Where the lane's octet of a block lies in a row, in steps of 8 bytes.
  static __device__ __forceinline__ int octet_offset(int block) {
    return block / 4 * 16 + quad_lane() * 4 + block % 4;
  }

  // The whole warp calls these two, and a quad holds one block.
  static __device__ __forceinline__ void store(int4* row, int slices, int column,
                                               const Octet& octet, bool live = true) {
    const float scale = block_range<4>(octet) * (1.f / 127.f);
    if (!live) return;
    const float inverse = scale > 0.f ? fast_reciprocal(scale) : 0.f;
    const int block = column / kBlockColumns;
    reinterpret_cast<int2*>(row)[octet_offset(block)] =
        to_bytes(octet, inverse, [](float value) { return __float2int_rn(value); });
    if (quad_lane() == 0) reinterpret_cast<float*>(row + slices * kValueWords)[block] = scale;
  }

  static __device__ __forceinline__ Octet load(const int4* row, int slices, int column) {
    const int block = column / kBlockColumns;
    const float scale = reinterpret_cast<const float*>(row + slices * kValueWords)[block];
    return from_bytes(reinterpret_cast<const int2*>(row)[octet_offset(block)], scale);
  }
};
