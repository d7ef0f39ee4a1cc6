// int8 weights: blocks of 128 columns, each rotated (see inputs_int8.cuh) and rounded to signed
// bytes with a bf16 scale. The scale includes the rotation's 1 / 128. See format.cuh.
//   unit   [2 blocks][even rows, odd rows][2] runs, then [2 blocks][8 quads] scale pairs
//   run    [8 rows][4 words], swizzled as wgmma reads rows of 64 bytes; see Operand
// The first run of each two has the block's first 64 columns.
//
// A block's dot product is an exact integer, whether dp4a, mma.sync or wgmma works it out, and
//   total = fma(float(dot) * weight_scale, input_scale, total), block by block.
#pragma once
#include "inputs_int8.cuh"

struct Int8Weights {
  using Inputs = Int8Inputs;
  static constexpr int kBlockWords = 4 * 32;
  static constexpr int kUnitWords = 2 * kBlockWords + 4;
  static constexpr int kTerms = 2;  // one for each block
  using Unit = TwoHalves<Int8Weights>;

  struct Half {
    int4 even[2];
    int4 odd[2];
    int4 scales;  // of four quads

    __device__ __forceinline__ unsigned own_scales() const {
      return element(scales, quad_index() % 4);
    }
  };

  static __device__ __forceinline__ int word_in_run(int row, int word) {
    return row * 4 + (word ^ row / 2);
  }

  template <class Load>
  static __device__ __forceinline__ Half load_half(const int4* unit, int half, Load load) {
    const int4* own = unit + word_in_run(quad_index(), quad_lane());
    const int first = half * kBlockWords;
    return {{load(own, first), load(own, first + 32)},
            {load(own, first + 64), load(own, first + 96)},
            load(unit + quad_index() / 4, 2 * kBlockWords + half * 2)};
  }

  // `dots` is {row 2g even token, row 2g odd token, row 2g + 1 even token, row 2g + 1 odd token}.
  static __device__ __forceinline__ float4 to_term(const int4& dots, unsigned scales) {
    const float even = __uint_as_float(scales << 16);
    const float odd = __uint_as_float(scales & 0xffff0000u);
    return {static_cast<float>(dots.x) * even, static_cast<float>(dots.y) * even,
            static_cast<float>(dots.z) * odd, static_cast<float>(dots.w) * odd};
  }

  static __device__ __forceinline__ void add_term(float4& total, const float4& term,
                                                  float even_scale, float odd_scale) {
    total = {fmaf(term.x, even_scale, total.x), fmaf(term.y, odd_scale, total.y),
             fmaf(term.z, even_scale, total.z), fmaf(term.w, odd_scale, total.w)};
  }

  static __device__ __forceinline__ void add_terms(float4& total, const float4 (&terms)[2],
                                                   const int4* even_scales,
                                                   const int4* odd_scales) {
    const float2 even = *reinterpret_cast<const float2*>(even_scales);
    const float2 odd = *reinterpret_cast<const float2*>(odd_scales);
    add_term(total, terms[0], even.x, odd.x);
    add_term(total, terms[1], even.y, odd.y);
  }

  static __device__ __forceinline__ void multiply(float4& term, const Half& weights,
                                                  const Inputs::Half& inputs) {
    int4 dots = {};
#pragma unroll
    for (int run = 0; run < 2; ++run) {
      const int4 even = weights.even[run];
      const int4 odd = weights.odd[run];
      const int4 values = inputs.values[run];
      dots = mma_int8({even.x, odd.x, even.y, odd.y}, values.x, values.y, dots);
      dots = mma_int8({even.z, odd.z, even.w, odd.w}, values.z, values.w, dots);
    }
    term = to_term(dots, weights.own_scales());
  }

  // For one token, which every quad holds. Only the first lane of a quad ends with its terms.
  static __device__ __forceinline__ void multiply_dp4a(float4& term, const Half& weights,
                                                       const Inputs::Half& inputs) {
    int even = 0;
    int odd = 0;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int values = element(inputs.values[i / 4], i % 4);
      even = dp4a(element(weights.even[i / 4], i % 4), values, even);
      odd = dp4a(element(weights.odd[i / 4], i % 4), values, odd);
    }
    const int4 dots = {reduce_lanes<4>(even, Add()), 0, reduce_lanes<4>(odd, Add()), 0};
    term = to_term(dots, weights.own_scales());
  }

  // Where the lane's octet of a row lies in a unit, in steps of 8 bytes; and its scale, in steps
  // of 2.
  static __device__ __forceinline__ int octet_offset(int row) {
    const int word = lane_index() % kRotatedLanes / 2;
    const int run = lane_index() / kRotatedLanes * 4 + row % 2 * 2 + word / 4;
    return (run * 32 + word_in_run(row / 2, word % 4)) * 2 + lane_index() % 2;
  }

  static __device__ __forceinline__ int scale_offset(int row) {
    return 2 * kBlockWords * 8 + lane_index() / kRotatedLanes * kTileRows + row;
  }

  // These two move one row of a unit; lane i holds octet i.
  static __device__ __forceinline__ void store(int4* unit, int row, const Octet& octet) {
    const Octet rotated = rotate(octet);
    const float exact = block_range<kRotatedLanes>(rotated) / (127.f * kRotatedColumns);
    // Rounding the scale up keeps every value within 127 steps. A NaN stays one.
    const unsigned bits = exact == exact ? (__float_as_uint(exact) + 0xffffu) >> 16 : 0x7fffu;
    const float step = __uint_as_float(bits << 16) * kRotatedColumns;
    reinterpret_cast<int2*>(unit)[octet_offset(row)] =
        nearest_bytes(rotated, step > 0.f ? 1.f / step : 0.f);
    if (lane_index() % kRotatedLanes == 0)
      reinterpret_cast<Bits16*>(unit)[scale_offset(row)] = bits;
  }

  static __device__ __forceinline__ Octet load(const int4* unit, int row) {
    const unsigned bits = reinterpret_cast<const Bits16*>(unit)[scale_offset(row)];
    return rotate(from_bytes(reinterpret_cast<const int2*>(unit)[octet_offset(row)],
                             __uint_as_float(bits << 16)));
  }
};
