// What the matmul kernels share: finding a block's tokens, and writing its results.
//   weights  [max(kExperts, 1)][kRows / 16][kSlices] units
//   inputs   matmul input rows
//   counts   the tokens of each expert; for a dense matrix (kExperts = 0), the one token count
//   members  [kExperts, capacity]: each token's output row. Its input row is that / kFanOut.
// blockIdx.y is a group: up to a fixed number of tokens that use the same matrix.
#pragma once
#include "format.cuh"

using Inputs = Weights::Inputs;
constexpr int kUnitWords = Weights::kUnitWords;
constexpr int kValueWords = Inputs::kValueWords;
constexpr int kScaleWords = Inputs::kScaleWords;

enum Epilogue {
  kStore,       // output [tokens, kOutputWidth] f32 = scale * product
  kAccumulate,  // output += scale * product
  kSwiGlu,      // even rows gate odd rows; output is input rows in the format Outputs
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
  return static_cast<unsigned>(output_row) / kFanOut * kInputRowWords<Inputs, kSlices>;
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

// Writes the results of kBlockTiles adjacent tiles for a group of up to kTokens tokens. SwiGLU's
// pass through shared memory, because a block of outputs that are rounded together spans several
// tiles.
template <int kBlockTiles, int kTokens, int kBlockThreads>
struct Writer {
  static_assert(kEpilogue != kSwiGlu || kBlockTiles * 8 % Outputs::kBlockColumns == 0,
                "whole blocks of outputs");
  static constexpr int kStagedStride = kBlockTiles * 8 + 4;
  static constexpr int kPaddedTokens = (kTokens + 7) / 8 * 8;

  const Operands& operands;
  const Group& group;
  int* members;  // in shared memory

  // A barrier must come between this and the first put.
  __device__ __forceinline__ Writer(const Operands& operands, const Group& group)
      : operands(operands), group(group) {
    static_assert(kPaddedTokens <= kBlockThreads, "a thread for each token");
    __shared__ __align__(8) int rows[kPaddedTokens];
    members = rows;
    if (kExperts > 0 && threadIdx.x < kPaddedTokens) {
      rows[threadIdx.x] = member(operands, group, threadIdx.x);
    }
  }

  // The output row of token `token + more`. A constant `more` becomes part of the instruction.
  template <class T>
  __device__ __forceinline__ T* output_row(T* first, int stride, int token, int more = 0) const {
    if (kExperts > 0) return first + static_cast<long long>((members + token)[more]) * stride;
    return first + static_cast<long long>(group.first + token) * stride + more * stride;
  }

  // Takes a lane's sums for adjacent tiles, and columns of 8 tokens. `tile` counts from the block's
  // `first_tile`, and `staged` is [kPaddedTokens, kStagedStride]. Every load comes before the
  // first store, or each would have to wait for the store before it.
  template <int kPutTiles, int kColumns>
  __device__ __forceinline__ void put(float* staged, int first_tile, int tile, int first_token,
                                      const float4 (&sums)[kPutTiles][kColumns]) const {
    const int token = first_token + quad_lane() * 2;
    const auto more = [](int i) { return i / 2 * 8 + i % 2; };
    const int left = group.size - token;
    staged += token * kStagedStride + tile * 8 + quad_index();
    float2* own = static_cast<float2*>(operands.output) + (first_tile + tile) * 8 + quad_index();
    float2* outputs[2 * kColumns];
    float2 results[2 * kColumns][kPutTiles];
#pragma unroll
    for (int i = 0; i < 2 * kColumns; ++i) {
      outputs[i] = output_row(own, kOutputWidth / 2, token, more(i));
#pragma unroll
      for (int t = 0; t < kPutTiles; ++t) {
        const float4 sum = sums[t][i / 2];
        float2& result = results[i][t];
        result = i % 2 ? float2{sum.y, sum.w} : float2{sum.x, sum.z};
        if (kEpilogue == kSwiGlu) continue;
        const bool adds = kEpilogue == kAccumulate && more(i) < left;
        const float2 old = adds ? outputs[i][t * 8] : float2{0.f, 0.f};
        result = {fmaf(result.x, operands.scale, old.x), fmaf(result.y, operands.scale, old.y)};
      }
    }
#pragma unroll
    for (int i = 0; i < 2 * kColumns; ++i) {
#pragma unroll
      for (int t = 0; t < kPutTiles; ++t) {
        if (kEpilogue == kSwiGlu) {
          staged[more(i) * kStagedStride + t * 8] = swiglu(results[i][t].x, results[i][t].y);
        } else {
          store_if(more(i) < left, outputs[i] + t * 8, results[i][t]);
        }
      }
    }
  }

  // The whole block calls this after its last put.
  __device__ __forceinline__ void finish(const float* staged, int first_tile) const {
    if (kEpilogue != kSwiGlu) return;
    constexpr int kOutputSlices = kOutputWidth / kSliceColumns;
    __syncthreads();
#pragma unroll
    for (int first = 0; first < kPaddedTokens * kBlockTiles; first += kBlockThreads) {
      if (first + warp_index() * 32 >= group.size * kBlockTiles) break;
      const int token = (first + threadIdx.x) / kBlockTiles;
      const int tile = (first + threadIdx.x) % kBlockTiles;
      int4* row = output_row(static_cast<int4*>(operands.output),
                             kInputRowWords<Outputs, kOutputSlices>, token);
      Outputs::store(row, kOutputSlices, (first_tile + tile) * 8,
                     load_octet(staged + token * kStagedStride + tile * 8), token < group.size);
    }
  }
};
