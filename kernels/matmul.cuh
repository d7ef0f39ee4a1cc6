// What the matmul kernels share: finding a block's tokens, and writing its results.
//   weights  [max(kExperts, 1)][kRows / 16][kSlices] units
//   inputs   matmul input rows
//   counts   the tokens of each expert; for a dense matrix (kExperts = 0), the one token count
//   members  [kExperts, capacity]: each token's output row. Its input row is that / kFanOut.
// blockIdx.y is a group: up to a fixed number of tokens that use the same matrix.
#pragma once
#include "format.cuh"

enum Epilogue {
  kStore,       // output [tokens, kOutputWidth] f32 = scale * product
  kAccumulate,  // output += scale * product
  kSwiGlu,      // even rows gate odd rows; output is matmul input rows of kOutputWidth columns
};

// The kernel just before the gate and up matmul writes the routing. The down matmul starts only
// once that one has waited, so it can find its experts, and load them, before its own wait.
constexpr bool kWaitsForRouting = kExperts > 0 && kEpilogue == kSwiGlu;

struct Operands {
  void* output;
  const int4* weights;
  const int4* inputs;
  const int* counts;
  const int* members;
  int capacity;
  float scale;
};

struct Group {
  int expert;
  int first;  // among the expert's tokens
  int size;   // at most 0 if this block has no work
};

// Groups are numbered expert by expert. Every warp works this out for itself.
template <int kGroupSize>
__device__ __forceinline__ Group find_group(const int* counts) {
  const int wanted = blockIdx.y;
  if (kExperts == 0)
    return {0, wanted * kGroupSize, min(*counts - wanted * kGroupSize, kGroupSize)};
  constexpr int kLaneExperts = kExperts > 32 ? (kExperts + 31) / 32 : 1;
  int tokens[kLaneExperts];
  int groups = 0;
#pragma unroll
  for (int i = 0; i < kLaneExperts; ++i) {
    const int expert = lane_index() * kLaneExperts + i;
    tokens[i] = expert < kExperts ? counts[expert] : 0;
    groups += (tokens[i] + kGroupSize - 1u) / kGroupSize;
  }
  int first = (wanted - (sum_up_to_lane(groups) - groups)) * kGroupSize;
  Group own = {0, 0, 0};
#pragma unroll
  for (int i = 0; i < kLaneExperts; ++i) {
    if (first >= 0 && first < tokens[i]) {
      own = {lane_index() * kLaneExperts + i, first, min(tokens[i] - first, kGroupSize)};
    }
    first -= (tokens[i] + kGroupSize - 1u) / kGroupSize * kGroupSize;
  }
  // At most one lane has found it, and the others hold zeros.
  return {static_cast<int>(warp_max_unsigned(own.expert)),
          static_cast<int>(warp_max_unsigned(own.first)),
          static_cast<int>(warp_max_unsigned(own.size))};
}

// The output row of a group's token. Tokens past the end repeat the last one.
__device__ __forceinline__ int member(const Operands& operands, const Group& group, int token) {
  const int index = group.first + min(token, group.size - 1);
  return kExperts > 0 ? operands.members[group.expert * operands.capacity + index] : index;
}

__device__ __forceinline__ int input_offset(int output_row) {
  return static_cast<unsigned>(output_row) / kFanOut * kInputRowWords<kSlices>;
}

__device__ __forceinline__ const int4* tile_weights(const Operands& operands, const Group& group,
                                                    int tile) {
  const size_t index = static_cast<size_t>(group.expert) * (kRows / kTileRows) + tile;
  return operands.weights + index * kSlices * kUnitWords;
}

__device__ __forceinline__ void add_slice(float4& total, const float4& slice) {
  total = {total.x + slice.x, total.y + slice.y, total.z + slice.z, total.w + slice.w};
}

__device__ __forceinline__ float swiglu(float gate, float up) {
  return gate / (1.f + fast_exp2(-gate * kLog2E)) * up;
}

// Writes the results of kBlockTiles adjacent tiles. SwiGLU's pass through shared memory, because a
// block of 32 quantised outputs spans four tiles.
template <int kBlockTiles>
struct Writer {
  static_assert(kEpilogue != kSwiGlu || kBlockTiles % 4 == 0, "whole blocks of outputs");
  static constexpr int kStagedStride = kBlockTiles * 8 + 4;

  const Operands& operands;
  const Group& group;
  int first_tile;
  float* staged;  // [tokens, kStagedStride]

  // Takes a lane's sums for one tile and the 8 tokens from first_token on.
  __device__ __forceinline__ void put(int tile, int first_token, const float4& sum) const {
#pragma unroll
    for (int odd = 0; odd < 2; ++odd) {
      const int token = first_token + quad_lane() * 2 + odd;
      const float2 rows = odd ? float2{sum.y, sum.w} : float2{sum.x, sum.z};
      if (token >= group.size) continue;
      if (kEpilogue == kSwiGlu) {
        staged[token * kStagedStride + tile * 8 + quad_index()] = swiglu(rows.x, rows.y);
        continue;
      }
      const size_t start = static_cast<size_t>(member(operands, group, token)) * kOutputWidth;
      float2* output = static_cast<float2*>(operands.output) + start / 2 + (first_tile + tile) * 8 +
                       quad_index();
      const float2 old = kEpilogue == kAccumulate ? *output : float2{0.f, 0.f};
      *output = {fmaf(rows.x, operands.scale, old.x), fmaf(rows.y, operands.scale, old.y)};
    }
  }

  // The whole block calls this after its last put.
  __device__ __forceinline__ void finish() const {
    if (kEpilogue != kSwiGlu) return;
    constexpr int kOutputSlices = kOutputWidth / kSliceColumns;
    __syncthreads();
    for (int first = warp_index() * 32; first < group.size * kBlockTiles; first += blockDim.x) {
      const int token = (first + lane_index()) / kBlockTiles;
      const int tile = (first + lane_index()) % kBlockTiles;
      const bool live = token < group.size;
      const Octet octet = live ? load_octet(staged + token * kStagedStride + tile * 8) : Octet{};
      int4* row = static_cast<int4*>(operands.output) +
                  member(operands, group, token) * kInputRowWords<kOutputSlices>;
      store_input(row, kOutputSlices, (first_tile + tile) * 8, octet, live);
    }
  }
};
