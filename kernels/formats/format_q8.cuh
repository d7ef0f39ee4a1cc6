// Q8_0 weights: int8 in blocks of 32 columns, each with an f16 scale. See format.cuh.
//   unit  [8 blocks][32 lanes] fragments, then [2 halves][8 quads][4 blocks] scale pairs
// Quad lane t holds columns 8t to 8t + 7 of each block.
#pragma once
#include "inputs_q8.cuh"

// Sums the lanes' dot products of two rows over their quad. Even lanes get the even row's sum, and
// odd lanes the odd row's: neighbours swap rows, so two shuffles are enough.
__device__ __forceinline__ int sum_rows_over_quad(int even_row, int odd_row) {
  const bool takes_odd_row = quad_lane() % 2;
  int dot = takes_odd_row ? odd_row : even_row;
  dot += __shfl_xor_sync(kAllLanes, takes_odd_row ? even_row : odd_row, 1);
  return dot + __shfl_xor_sync(kAllLanes, dot, 2);
}

__device__ __forceinline__ int dot_octets(int2 a, int2 b) {
  return dp4a(a.x, b.x, dp4a(a.y, b.y, 0));
}

constexpr int kQ8BlockBytes = 34;  // in a file: an f16 scale, then 32 values

struct Q8Weights : SumsEachSlice {
  using Inputs = Q8Inputs;
  static constexpr int kUnitWords = 8 * 32 + 16;
  using Unit = TwoHalves<Q8Weights>;

  // An integer dot product that starts from the bits of 1.5 * 2^23 ends as the float of that bias
  // plus the product. One fma then removes the bias and applies the weight scale, with one
  // rounding.
  static constexpr float kDotBias = 12582912.f;

  struct Half {
    int4 fragment[4];
    int4 scales;
  };

  template <class Load>
  static __device__ __forceinline__ Half load_half(const int4* unit, int half, Load load) {
    Half weights;
#pragma unroll
    for (int block = 0; block < 4; ++block) {
      weights.fragment[block] = load(unit + lane_index(), (half * 4 + block) * 32);
    }
    weights.scales = load(unit + quad_index(), 8 * 32 + half * 8);
    return weights;
  }

  // float(dot) * weight_scale
  static __device__ __forceinline__ float scale_dot(int biased_dot, float weight_scale) {
    return fmaf(__int_as_float(biased_dot), weight_scale, -kDotBias * weight_scale);
  }

  static __device__ __forceinline__ void add_block(float& sum, int biased_dot, float weight_scale,
                                                   float input_scale) {
    sum = fmaf(scale_dot(biased_dot, weight_scale), input_scale, sum);
  }

  static __device__ __forceinline__ int4 biased_dots(const int4& fragment, int2 values) {
    const int bias = __float_as_int(kDotBias);
    return mma_int8(fragment, values.x, values.y, {bias, bias, bias, bias});
  }

  // sum is {row 2g even token, row 2g odd token, row 2g + 1 even token, row 2g + 1 odd token}.
  static __device__ __forceinline__ void add_blocks(float4& sum, const int4& dots, float2 scales,
                                                    const Inputs::Half& inputs, int block) {
    add_block(sum.x, dots.x, scales.x, element(inputs.even_scales, block));
    add_block(sum.y, dots.y, scales.x, element(inputs.odd_scales, block));
    add_block(sum.z, dots.z, scales.y, element(inputs.even_scales, block));
    add_block(sum.w, dots.w, scales.y, element(inputs.odd_scales, block));
  }

  static __device__ __forceinline__ void multiply(float4& sum, const Half& weights,
                                                  const Inputs::Half& inputs) {
#pragma unroll
    for (int block = 0; block < 4; ++block) {
      const int4 dots = biased_dots(weights.fragment[block], inputs.block_values(block));
      add_blocks(sum, dots, unpack_f16(element(weights.scales, block)), inputs, block);
    }
  }

  // For one token, which every quad holds. Only the first lane of a quad ends with its sums.
  static __device__ __forceinline__ void multiply_dp4a(float4& sum, const Half& weights,
                                                       const Inputs::Half& inputs) {
    float own = sum.x;
#pragma unroll
    for (int block = 0; block < 4; ++block) {
      const int4 fragment = weights.fragment[block];
      const int2 values = inputs.block_values(block);
      const int dot = sum_rows_over_quad(dot_octets({fragment.x, fragment.z}, values),
                                         dot_octets({fragment.y, fragment.w}, values));
      const float2 scale = unpack_f16(element(weights.scales, block));
      add_block(own, dot + __float_as_int(kDotBias), quad_lane() % 2 ? scale.y : scale.x,
                element(inputs.even_scales, block));
    }
    sum.x = own;
    sum.z = __shfl_xor_sync(kAllLanes, own, 1);
  }

  // Where a row's octet lies in a unit: the first of its two ints, and its 16-bit scale.
  static __device__ __forceinline__ int octet_offset(int row, int octet) {
    return (octet / 4 * 32 + row / 2 * 4 + octet % 4) * 4 + row % 2;
  }

  static __device__ __forceinline__ int scale_offset(int row, int octet) {
    return (8 * 32 + octet / 16 * 8 + row / 2) * 8 + octet / 4 % 4 * 2 + row % 2;
  }

  // The functions below move one row of a unit; lane i holds octet i.
  static __device__ __forceinline__ void store_q8(int4* unit, int row, int2 bytes, Bits16 scale) {
    int* destination = reinterpret_cast<int*>(unit) + octet_offset(row, lane_index());
    destination[0] = bytes.x;
    destination[2] = bytes.y;
    if (quad_lane() == 0) reinterpret_cast<Bits16*>(unit)[scale_offset(row, lane_index())] = scale;
  }

  static __device__ __forceinline__ void keep(int4* unit, int row, const SourceSlice& source) {
    if (lane_index() * 8 >= source.width()) return;
    const Byte* bytes = source.blocks<32, kQ8BlockBytes>() + quad_index() * kQ8BlockBytes;
    const Bits16* block = reinterpret_cast<const Bits16*>(bytes);
    const Bits16* pairs = block + 1 + quad_lane() * 4;
    store_q8(unit, row, {pairs[0] | pairs[1] << 16, pairs[2] | pairs[3] << 16}, block[0]);
  }

  // Rounds as llama.cpp does, so that safetensors and their Q8_0 GGUF give the same weights.
  static __device__ __forceinline__ void store(int4* unit, int row, const Octet& octet) {
    const float scale = block_range<4>(octet) / 127.f;
    const float inverse = scale > 0.f ? 1.f / scale : 0.f;
    const int2 bytes = to_bytes(octet, inverse, [](float v) { return __float2int_rn(roundf(v)); });
    store_q8(unit, row, bytes, pack_f16(scale, 0.f));
  }

  static __device__ __forceinline__ Octet load(const int4* unit, int row) {
    const int* source = reinterpret_cast<const int*>(unit) + octet_offset(row, lane_index());
    const Bits16 scale = reinterpret_cast<const Bits16*>(unit)[scale_offset(row, lane_index())];
    return from_bytes({source[0], source[2]}, unpack_f16(scale).x);
  }
};
