// Q8_0: int8 in blocks of 32 columns, with an f16 scale for weights and a float32 scale for inputs.
//   weight unit  [8 blocks][32 lanes] fragments, then [2 halves][8 quads][4 blocks] scale pairs
//   input slice  [2 halves][4 quad lanes][4 blocks] 8 bytes; [8 blocks] scales
// Quad lane t holds columns 8t to 8t + 7 of each block.
#pragma once

constexpr int kUnitWords = 8 * 32 + 16;
constexpr int kValueWords = 16;
constexpr int kScaleWords = 2;

// An integer dot product that starts from the bits of 1.5 * 2^23 ends as the float of that bias
// plus the product. One fma then removes the bias and applies the weight scale, with one rounding.
constexpr float kDotBias = 12582912.f;

struct WeightHalf {
  int4 fragment[4];
  int4 scales;
};

// A quad's own token gives the values. The result's two tokens, even and odd, give the scales.
struct InputHalf {
  int4 values[2];
  float4 even_scales;
  float4 odd_scales;
};

template <class Load>
__device__ __forceinline__ WeightHalf load_weight_half(const int4* unit, int half, Load load) {
  WeightHalf weights;
#pragma unroll
  for (int block = 0; block < 4; ++block) {
    weights.fragment[block] = load(unit + (half * 4 + block) * 32 + lane_index());
  }
  weights.scales = load(unit + 8 * 32 + half * 8 + quad_index());
  return weights;
}

__device__ __forceinline__ InputHalf load_input_half(const int4* values, const int4* even_scales,
                                                     const int4* odd_scales, int half) {
  const int4* own = values + half * 8 + quad_lane() * 2;
  return {{own[0], own[1]},
          reinterpret_cast<const float4*>(even_scales)[half],
          reinterpret_cast<const float4*>(odd_scales)[half]};
}

template <class Vector>
__device__ __forceinline__ auto element(const Vector& vector, int index) {
  return index == 0 ? vector.x : index == 1 ? vector.y : index == 2 ? vector.z : vector.w;
}

__device__ __forceinline__ int2 block_values(const InputHalf& inputs, int block) {
  const int4 word = inputs.values[block / 2];
  return block % 2 ? int2{word.z, word.w} : int2{word.x, word.y};
}

// sum = fma(float(dot) * weight_scale, input_scale, sum)
__device__ __forceinline__ void add_block(float& sum, int biased_dot, float weight_scale,
                                          float input_scale) {
  const float scaled = fmaf(__int_as_float(biased_dot), weight_scale, -kDotBias * weight_scale);
  sum = fmaf(scaled, input_scale, sum);
}

// sum is {row 2g even token, row 2g odd token, row 2g + 1 even token, row 2g + 1 odd token}.
__device__ __forceinline__ void multiply_half(float4& sum, const WeightHalf& weights,
                                              const InputHalf& inputs) {
#pragma unroll
  for (int block = 0; block < 4; ++block) {
    const int2 values = block_values(inputs, block);
    const int4 dot =
        mma_int8(weights.fragment[block], values.x, values.y, __float_as_int(kDotBias));
    const float2 scale = unpack_f16(element(weights.scales, block));
    add_block(sum.x, dot.x, scale.x, element(inputs.even_scales, block));
    add_block(sum.y, dot.y, scale.x, element(inputs.odd_scales, block));
    add_block(sum.z, dot.z, scale.y, element(inputs.even_scales, block));
    add_block(sum.w, dot.w, scale.y, element(inputs.odd_scales, block));
  }
}

// A block's largest magnitude, from the four octets of a quad. Comparing bits lets a NaN win.
__device__ __forceinline__ float block_range(const Octet& octet) {
  unsigned largest = 0;
#pragma unroll
  for (int i = 0; i < 8; ++i) largest = Max()(largest, __float_as_uint(fabsf(octet.value[i])));
  return __uint_as_float(reduce_lanes<4>(largest, Max()));
}

template <class Round>
__device__ __forceinline__ int2 to_bytes(const Octet& octet, float inverse, Round round) {
  unsigned word[2] = {};
#pragma unroll
  for (int i = 0; i < 8; ++i) word[i / 4] |= (round(octet.value[i] * inverse) & 0xffu) << i % 4 * 8;
  return {static_cast<int>(word[0]), static_cast<int>(word[1])};
}

// Writes an octet of an input row. The whole warp calls this; a quad holds one block.
__device__ __forceinline__ void store_input(int4* row, int slices, int column, const Octet& octet,
                                            bool live = true) {
  const float scale = block_range(octet) * (1.f / 127.f);
  if (!live) return;
  const float inverse = scale > 0.f ? fast_reciprocal(scale) : 0.f;
  const int block = column / 32;
  reinterpret_cast<int2*>(row)[block / 4 * 16 + quad_lane() * 4 + block % 4] =
      to_bytes(octet, inverse, [](float value) { return __float2int_rn(value); });
  if (quad_lane() == 0) reinterpret_cast<float*>(row + slices * kValueWords)[block] = scale;
}

// Where a row's octet lies in a unit: the first of its two ints, and its 16-bit scale.
__device__ __forceinline__ int octet_offset(int row, int octet) {
  return (octet / 4 * 32 + row / 2 * 4 + octet % 4) * 4 + row % 2;
}

__device__ __forceinline__ int scale_offset(int row, int octet) {
  return (8 * 32 + octet / 16 * 8 + row / 2) * 8 + octet / 4 % 4 * 2 + row % 2;
}

// The three functions below move one row of a unit; lane i holds octet i.
__device__ __forceinline__ void store_quantized(int4* unit, int row, int2 bytes, Bits16 scale) {
  int* destination = reinterpret_cast<int*>(unit) + octet_offset(row, lane_index());
  destination[0] = bytes.x;
  destination[2] = bytes.y;
  if (quad_lane() == 0) reinterpret_cast<Bits16*>(unit)[scale_offset(row, lane_index())] = scale;
}

// Rounds as llama.cpp does, so that safetensors and their Q8_0 GGUF give the same weights.
__device__ __forceinline__ void store_weights(int4* unit, int row, const Octet& octet) {
  const float scale = block_range(octet) / 127.f;
  const float inverse = scale > 0.f ? 1.f / scale : 0.f;
  const int2 bytes = to_bytes(octet, inverse, [](float v) { return __float2int_rn(roundf(v)); });
  store_quantized(unit, row, bytes, pack_f16(scale, 0.f));
}

__device__ __forceinline__ Octet load_weights(const int4* unit, int row) {
  const int* source = reinterpret_cast<const int*>(unit) + octet_offset(row, lane_index());
  const Bits16 scale = reinterpret_cast<const Bits16*>(unit)[scale_offset(row, lane_index())];
  Octet octet;
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    octet.value[i] = static_cast<signed char>(source[i / 4 * 2] >> i % 4 * 8) * unpack_f16(scale).x;
  }
  return octet;
}
