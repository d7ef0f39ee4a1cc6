// The matmul for few tokens, where reading the weights is all that takes time.
// A block owns kTiles tiles and a group of kGroupSize tokens. Its units lie end to end in memory;
// the kWarps warps take them in turn, straight into registers, kDepth ahead. Each unit's sums go to
// shared memory, and are then added in slice order. With kSharesInputs, the block first copies
// its tokens to shared memory, which pays when several tiles use each.
#pragma once
#include "matmul.cuh"

struct LoadStreaming {
  __device__ int4 operator()(const int4* address) const { return load_streaming(address); }
};

constexpr int kRowWords = kSlices * Inputs::kSliceWords;
constexpr int kSharedRowWords = kRowWords + 1;  // an odd stride spreads the tokens over the banks

// By one warp.
__device__ __forceinline__ void copy_row(int4* shared, const int4* global) {
#pragma unroll
  for (int first = 0; first < kRowWords; first += 32) {
    const int word = first + lane_index();
    copy_async(shared + word, global + word, word < kRowWords);
  }
}

// multiply(sum, weights, inputs) adds half a slice, as Weights::multiply does.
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
  const Group group = find_group<kGroupSize>(operands.counts);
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
  const int own_input = input_offset(member(operands, group, lane_index()));
  const auto global_row = [&](int token) {
    return operands.inputs +
           (kGroupSize == 1 ? own_input : __shfl_sync(kAllLanes, own_input, token));
  };
  const Writer<kTiles, kGroupSize, kWarps * 32> writer(operands, group);
  float4* sums = reinterpret_cast<float4*>(dynamic_shared());  // [kColumns, kUnits, 32]
  int4* shared_rows = dynamic_shared() + kColumns * kUnits * 32;
  const auto token_row = [&](int token) -> const int4* {
    return kSharesInputs ? shared_rows + token * kSharedRowWords : global_row(token);
  };
  wait_for_previous_kernel();

  if (kSharesInputs) {
    for (int token = warp_index(); token < group.size; token += kWarps) {
      copy_row(shared_rows + token * kSharedRowWords, global_row(token));
    }
    commit_copies();
    wait_for_copies<0>();
    __syncthreads();
  }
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
      float4 sum = {};
      multiply(sum, ring[round % kDepth][0], Inputs::load_half(values, even, odd, 0));
      multiply(sum, ring[round % kDepth][1], Inputs::load_half(values, even, odd, 1));
      sums[(column * kUnits + unit) * 32 + lane_index()] = sum;
    }
    fetch(round + kDepth);
  }
  __syncthreads();

  float* staged = reinterpret_cast<float*>(sums + kColumns * kUnits * 32);
  for (int job = warp_index(); job < (group.size + 7) / 8 * kTiles; job += kWarps) {
    float4 total[1][1] = {};
#pragma unroll
    for (int slice = 0; slice < kSlices; ++slice) {
      add_slice(total[0][0], sums[(job * kSlices + slice) * 32 + lane_index()]);
    }
    writer.put(staged, first_tile, job % kTiles, job / kTiles * 8, total);
  }
  writer.finish(staged, first_tile);
}
