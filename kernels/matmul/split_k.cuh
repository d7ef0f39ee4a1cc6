// The matmul for few tokens, where reading the weights is all that takes time.
// A block owns kTiles tiles and a group of kGroupSize tokens. Its units lie end to end in memory;
// the kWarps warps take them in turn, straight into registers, kDepth ahead. Each unit's terms go
// to shared memory, and are then added in slice order. blockIdx.y is the group.
#pragma once
#include "writer.cuh"

enum InputPath {
  kInPlace,  // every warp reads the tokens from global memory
  kCopied,   // the block first copies them to shared memory, which pays when several tiles use each
  kRounded,  // the inputs are float32 rows, which the block first rounds into shared memory
};

constexpr bool kSharesInputs = kInputPath != kInPlace;

struct LoadStreaming {
  __device__ int4 operator()(const int4* address) const { return load_streaming(address); }
};

// With one token, only the first lane of each quad has terms.
constexpr int kTermLanes = kGroupSize == 1 ? 8 : 32;
constexpr int kRowWords = kSlices * Inputs::kSliceWords;
constexpr int kSharedRowWords = kRowWords | 1;  // an odd stride spreads the tokens over the banks

// By one warp.
__device__ __forceinline__ void copy_row(int4* shared, const int4* global) {
#pragma unroll
  for (int first = 0; first < kRowWords; first += 32) {
    const int word = first + lane_index();
    copy_async(shared + word, global + word, word < kRowWords);
  }
}

// By the whole block. Lane i has the number of token i's row.
__device__ __forceinline__ void round_rows(int4* shared, const float* values, int own_row,
                                           int tokens) {
  for (int job = warp_index(); job < tokens * kSlices; job += kWarps) {
    const size_t row = __shfl_sync(kAllLanes, own_row, job / kSlices);
    const int column = job % kSlices * kSliceColumns + lane_index() * 8;
    const Octet octet = load_octet(values + row * kSlices * kSliceColumns + column);
    Inputs::store(shared + job / kSlices * kSharedRowWords, kSlices, column, octet);
  }
}

// multiply(term, weights, inputs) takes half a slice, as Weights::multiply does.
template <class Multiply>
__device__ __forceinline__ void split_k_matmul(const Operands& operands, Multiply multiply) {
  static_assert(kGroupSize <= 32, "a lane keeps one token");
  constexpr int kColumns = (kGroupSize + 7) / 8;  // of 8 tokens
  constexpr int kUnits = kTiles * kSlices;
  constexpr int kRounds = (kUnits + kWarps - 1) / kWarps;
  const auto has_unit = [](int round) {
    return (round + 1) * kWarps <= kUnits || round * kWarps + warp_index() < kUnits;
  };

  if (kWaitsForRouting) wait_for_previous_kernel();
  let_next_kernel_start();
  const Group group = Groups(operands.counts).find(blockIdx.y);
  if (group.size <= 0) return;
  const int first_tile = blockIdx.x * kTiles;
  const int4* own_units = tile_weights(operands, group, first_tile) + warp_index() * kUnitWords;
  Weights::Half ring[kDepth][2];
  const auto fetch = [&](int round) {
    if (round >= kRounds || !has_unit(round)) return;
    const int4* unit = own_units + round * kWarps * kUnitWords;
    ring[round % kDepth][0] = Weights::load_half(unit, 0, LoadStreaming());
    ring[round % kDepth][1] = Weights::load_half(unit, 1, LoadStreaming());
  };
#pragma unroll
  for (int round = 0; round < kDepth; ++round) fetch(round);
  const int own_row = member(operands, group, lane_index());
  const int own_input = input_offset(own_row);
  const auto global_row = [&](int token) {
    return operands.inputs +
           (kGroupSize == 1 ? own_input : __shfl_sync(kAllLanes, own_input, token));
  };
  const Writer<kTiles, kGroupSize, kWarps * 32> writer = {operands, group,
                                                          share_members(operands, group)};
  constexpr int kUnitTerms = Weights::kTerms * kTermLanes;
  // [kColumns, kUnits, kTerms, kTermLanes]
  float4* shared_terms =
      reinterpret_cast<float4*>(dynamic_shared()) + lane_index() * kTermLanes / 32;
  int4* shared_rows = dynamic_shared() + kColumns * kUnits * kUnitTerms;
  const auto token_row = [&](int token) -> const int4* {
    if (!kSharesInputs) return global_row(token);
    return shared_rows + (kGroupSize == 1 ? 0 : token * kSharedRowWords);
  };
  wait_for_previous_kernel();

  if (kInputPath == kRounded) {
    round_rows(shared_rows, reinterpret_cast<const float*>(operands.inputs), own_row / kFanOut,
               group.size);
  } else if (kInputPath == kCopied) {
    for (int token = warp_index(); token < group.size; token += kWarps) {
      copy_row(shared_rows + token * kSharedRowWords, global_row(token));
    }
    commit_copies();
    wait_for_copies<0>();
  }
  if (kSharesInputs) __syncthreads();
#pragma unroll
  for (int round = 0; round < kRounds; ++round) {
    if (!has_unit(round)) break;
    const int unit = round * kWarps + warp_index();
    const int slice = unit % kSlices;
    const int scales = kSlices * kValueWords + slice * kScaleWords;
#pragma unroll
    for (int column = 0; column < kColumns; ++column) {
      if (!kSharesInputs && column > 0 && column * 8 >= group.size) break;
      const int4* values = token_row(column * 8 + quad_index()) + slice * kValueWords;
      const int4* even = token_row(column * 8 + quad_lane() * 2) + scales;
      const int4* odd = token_row(column * 8 + quad_lane() * 2 + 1) + scales;
      float4 terms[Weights::kTerms] = {};
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        multiply(terms[half % Weights::kTerms], ring[round % kDepth][half],
                 Inputs::load_half(values, even, odd, half));
      }
#pragma unroll
      for (int i = 0; i < Weights::kTerms; ++i) {
        if (kTermLanes == 32 || quad_lane() == 0) {
          shared_terms[(column * kUnits + unit) * kUnitTerms + i * kTermLanes] = terms[i];
        }
      }
    }
    fetch(round + kDepth);
  }
  __syncthreads();

  constexpr int kSharedRows = kGroupSize == 1 ? 1 : kColumns * 8;
  float* staged =
      reinterpret_cast<float*>(shared_rows + kSharesInputs * kSharedRows * kSharedRowWords);
  for (int job = warp_index(); job < (group.size + 7) / 8 * kTiles; job += kWarps) {
    const int column = job / kTiles;
    const int4* even = token_row(column * 8 + quad_lane() * 2) + kSlices * kValueWords;
    const int4* odd = token_row(column * 8 + quad_lane() * 2 + 1) + kSlices * kValueWords;
    float4 total = {};
#pragma unroll
    for (int slice = 0; slice < kSlices; ++slice) {
      float4 terms[Weights::kTerms];
#pragma unroll
      for (int i = 0; i < Weights::kTerms; ++i) {
        terms[i] = shared_terms[(job * kSlices + slice) * kUnitTerms + i * kTermLanes];
      }
      Weights::add_terms(total, terms, even + slice * kScaleWords, odd + slice * kScaleWords);
    }
    writer.put(staged, first_tile, job % kTiles, column, total);
  }
  writer.finish(staged, first_tile);
}
