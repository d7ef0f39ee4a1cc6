// bf16 weights and inputs, without scales.
//   weight unit  [16 steps][32 lanes] fragments
//   input slice  256 values in their natural order
// Quad lane t holds columns 16t to 16t + 15 of every 64, four to a step.
#pragma once

constexpr int kUnitWords = 16 * 32;
constexpr int kValueWords = 32;
constexpr int kScaleWords = 0;

struct WeightHalf {
  int4 fragment[8];
};

struct InputHalf {
  int4 values[4];
};

template <class Load>
__device__ __forceinline__ WeightHalf load_weight_half(const int4* unit, int half, Load load) {
  WeightHalf weights;
#pragma unroll
  for (int step = 0; step < 8; ++step) {
    weights.fragment[step] = load(unit + (half * 8 + step) * 32 + lane_index());
  }
  return weights;
}

__device__ __forceinline__ InputHalf load_input_half(const int4* values, const int4*, const int4*,
                                                     int half) {
  const int4* own = values + half * 16 + quad_lane() * 2;
  return {{own[0], own[1], own[8], own[9]}};
}

__device__ __forceinline__ void multiply_half(float4& sum, const WeightHalf& weights,
                                              const InputHalf& inputs) {
#pragma unroll
  for (int word = 0; word < 4; ++word) {
    const int4 values = inputs.values[word];
    mma_bf16(sum, weights.fragment[2 * word], values.x, values.y);
    mma_bf16(sum, weights.fragment[2 * word + 1], values.z, values.w);
  }
}

__device__ __forceinline__ unsigned octet_pair(const Octet& octet, int pair) {
  return pack_bf16(octet.value[2 * pair], octet.value[2 * pair + 1]);
}

__device__ __forceinline__ void store_input(int4* row, int, int column, const Octet& octet,
                                            bool live = true) {
  if (!live) return;
  reinterpret_cast<uint4*>(row)[column / 8] = {octet_pair(octet, 0), octet_pair(octet, 1),
                                               octet_pair(octet, 2), octet_pair(octet, 3)};
}

// Where one of the four pairs of a row's octet lies in a unit.
__device__ __forceinline__ int pair_offset(int row, int octet, int pair) {
  const int step = octet / 8 * 4 + octet % 2 * 2 + pair / 2;
  return (step * 32 + row / 2 * 4 + octet / 2 % 4) * 4 + pair % 2 * 2 + row % 2;
}

// These two move one row of a unit; lane i holds octet i.
__device__ __forceinline__ void store_weights(int4* unit, int row, const Octet& octet) {
#pragma unroll
  for (int pair = 0; pair < 4; ++pair) {
    reinterpret_cast<unsigned*>(unit)[pair_offset(row, lane_index(), pair)] =
        octet_pair(octet, pair);
  }
}

__device__ __forceinline__ Octet load_weights(const int4* unit, int row) {
  Octet octet;
#pragma unroll
  for (int pair = 0; pair < 4; ++pair) {
    const unsigned bits =
        reinterpret_cast<const unsigned*>(unit)[pair_offset(row, lane_index(), pair)];
    octet.value[2 * pair] = __uint_as_float(bits << 16);
    octet.value[2 * pair + 1] = __uint_as_float(bits & 0xffff0000u);
  }
  return octet;
}
