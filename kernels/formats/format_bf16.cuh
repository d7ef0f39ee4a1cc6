// bf16 weights, without scales. See format.cuh.
//   unit  [16 steps][32 lanes] fragments
// Quad lane t holds columns 16t to 16t + 15 of every 64, four to a step.
#pragma once
#include "inputs_bf16.cuh"

struct Bf16Weights : SumsEachSlice {
  using Inputs = Bf16Inputs;
  static constexpr int kUnitWords = 16 * 32;
  using Unit = TwoHalves<Bf16Weights>;

  struct Half {
    int4 fragment[8];
  };

  template <class Load>
  static __device__ __forceinline__ Half load_half(const int4* unit, int half, Load load) {
    Half weights;
#pragma unroll
    for (int step = 0; step < 8; ++step) {
      weights.fragment[step] = load(unit + (half * 8 + step) * 32 + lane_index());
    }
    return weights;
  }

  static __device__ __forceinline__ void multiply(float4& sum, const Half& weights,
                                                  const Inputs::Half& inputs) {
#pragma unroll
    for (int word = 0; word < 4; ++word) {
      const int4 values = inputs.values[word];
      mma_bf16(sum, weights.fragment[2 * word], values.x, values.y);
      mma_bf16(sum, weights.fragment[2 * word + 1], values.z, values.w);
    }
  }

  // Where one of the four pairs of the lane's octet of a row lies in a unit.
  static __device__ __forceinline__ int pair_offset(int row, int pair) {
    const int octet = lane_index();
    const int step = octet / 8 * 4 + octet % 2 * 2 + pair / 2;
    return (step * 32 + row / 2 * 4 + octet / 2 % 4) * 4 + pair % 2 * 2 + row % 2;
  }

  // These two move one row of a unit; lane i holds octet i.
  static __device__ __forceinline__ void store(int4* unit, int row, const Octet& octet) {
    const uint4 pairs = to_bf16(octet);
#pragma unroll
    for (int pair = 0; pair < 4; ++pair) {
      reinterpret_cast<unsigned*>(unit)[pair_offset(row, pair)] = element(pairs, pair);
    }
  }

  static __device__ __forceinline__ Octet load(const int4* unit, int row) {
    const unsigned* pairs = reinterpret_cast<const unsigned*>(unit);
    return from_bf16({pairs[pair_offset(row, 0)], pairs[pair_offset(row, 1)],
                      pairs[pair_offset(row, 2)], pairs[pair_offset(row, 3)]});
  }
};
