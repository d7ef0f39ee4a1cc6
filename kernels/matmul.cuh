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
  return gate * fast_reciprocal(1.f + fast_exp2(-gate * kLog2E)) * up;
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

  // Takes a lane's sums for adjacent tiles, and columns of 8 tokens. Every load comes before the
  // first store, or each would have to wait for the store before it.
  template <int kPutTiles, int kColumns>
  __device__ __forceinline__ void put(int tile, int first_token,
                                      const float4 (&sums)[kPutTiles][kColumns]) const {
    const auto token_of = [&](int i) { return first_token + i / 2 * 8 + quad_lane() * 2 + i % 2; };
    float2* outputs[2 * kColumns];
    float2 results[2 * kColumns][kPutTiles];
#pragma unroll
    for (int i = 0; i < 2 * kColumns; ++i) {
      const size_t row = member(operands, group, token_of(i));
      outputs[i] = static_cast<float2*>(operands.output) + row * (kOutputWidth / 2) +
                   (first_tile + tile) * 8 + quad_index();
#pragma unroll
      for (int t = 0; t < kPutTiles; ++t) {
        const float4 sum = sums[t][i / 2];
        float2& result = results[i][t];
        result = i % 2 ? float2{sum.y, sum.w} : float2{sum.x, sum.z};
        if (kEpilogue == kSwiGlu) continue;
        const bool adds = kEpilogue == kAccumulate && token_of(i) < group.size;
        const float2 old = adds ? outputs[i][t * 8] : float2{0.f, 0.f};
        result = {fmaf(result.x, operands.scale, old.x), fmaf(result.y, operands.scale, old.y)};
      }
    }
#pragma unroll
    for (int i = 0; i < 2 * kColumns; ++i) {
      if (token_of(i) >= group.size) continue;
#pragma unroll
      for (int t = 0; t < kPutTiles; ++t) {
        if (kEpilogue == kSwiGlu) {
          staged[token_of(i) * kStagedStride + (tile + t) * 8 + quad_index()] =
              swiglu(results[i][t].x, results[i][t].y);
        } else {
          outputs[i][t * 8] = results[i][t];
        }
      }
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
