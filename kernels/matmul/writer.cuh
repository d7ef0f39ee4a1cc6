// How a matmul's results leave a thread block: the epilogues of matmul.cuh.
#pragma once
#include "activation.cuh"
#include "matmul.cuh"

__device__ __forceinline__ unsigned pack_results(float first, float second) {
  return kEpilogue == kStoreF16 ? pack_f16(first, second) : pack_bf16(first, second);
}

// One for each pair of an expert's rows.
__device__ __forceinline__ const float2* biases_of(const Operands& operands, int expert) {
  const int4* after_weights = tile_weights(operands, {max(kExperts, 1)}, 0);
  return reinterpret_cast<const float2*>(after_weights) + expert * (kRows / 2);
}

// Without this, a thread block would end by waiting for memory.
__device__ __forceinline__ void prefetch_biases(const Operands& operands, int expert,
                                                int first_tile, int tiles) {
  if (kBiased && warp_index() == 0) {
    prefetch_to_l2(biases_of(operands, expert) + first_tile * 8, tiles * 8 * sizeof(float2));
  }
}

// Lists the output rows of a group's tokens in shared memory. A barrier must come before their use.
__device__ __forceinline__ const int* share_members(const Operands& operands, const Group& group) {
  constexpr int kPaddedTokens = (kGroupSize + 7) / 8 * 8;
  __shared__ __align__(8) int rows[kPaddedTokens];
  if (kExperts > 0 && threadIdx.x < kPaddedTokens) {
    rows[threadIdx.x] = member(operands, group, threadIdx.x);
  }
  return rows;
}

// The floats between two tokens' staged results. The padding spreads the tokens over the banks.
constexpr __device__ int staged_stride(int tiles) { return tiles * 8 + 4; }

// Writes the results of kBlockTiles adjacent tiles for up to kTokens tokens. Those of kSwiGlu pass
// through shared memory, because the outputs that are rounded together span several tiles.
template <int kBlockTiles, int kTokens, int kBlockThreads>
struct Writer {
  static_assert(kEpilogue != kSwiGlu || kBlockTiles * 8 % Outputs::kBlockColumns == 0,
                "whole blocks of outputs");
  static constexpr int kStagedStride = staged_stride(kBlockTiles);
  static constexpr int kPaddedTokens = (kTokens + 7) / 8 * 8;

  const Operands& operands;
  Group group;
  const int* members;  // in shared memory

  // The output row of token `token + more`. A constant `more` becomes part of the instruction.
  template <class T>
  __device__ __forceinline__ T* output_row(int stride, int token, int more = 0) const {
    T* first = static_cast<T*>(operands.output);
    if (kExperts > 0) return first + static_cast<long long>((members + token)[more]) * stride;
    return first + static_cast<long long>(group.first + token) * stride + more * stride;
  }

  // Takes a lane's sums for one tile and one column of 8 tokens. `tile` counts from the thread
  // block's `first_tile`, and `staged` is [kPaddedTokens, kStagedStride].
  __device__ __forceinline__ void put(float* staged, int first_tile, int tile, int column,
                                      const float4& sum) const {
    const int token = quad_lane() * 2;
    const int pair = (first_tile + tile) * 8 + quad_index();  // of rows
    const bool is_written = kWrittenRows == kRows || 2 * pair < kWrittenRows;
    const float2 bias = kBiased ? biases_of(operands, group.expert)[pair] : float2{};
#pragma unroll
    for (int odd = 0; odd < 2; ++odd) {
      const int more = column * 8 + odd;
      const bool live = is_written && more < group.size - token;
      float2 rows = odd ? float2{sum.y, sum.w} : float2{sum.x, sum.z};
      if (kBiased) rows = {rows.x + bias.x, rows.y + bias.y};
      const float2 scaled = {rows.x * operands.scale, rows.y * operands.scale};
      if (kEpilogue == kStore) {
        store_if(live, output_row<float2>(kOutputWidth / 2, token, more) + pair, scaled);
      } else if (kEpilogue == kStoreCapped) {
        store_if(live, output_row<float2>(kOutputWidth / 2, token, more) + pair,
                 float2{soft_cap(rows.x, operands.scale), soft_cap(rows.y, operands.scale)});
      } else if (kEpilogue == kAccumulate) {
        add_if(live, output_row<float2>(kOutputWidth / 2, token, more) + pair, scaled);
      } else if (kStores16Bits) {
        store_if(live, output_row<unsigned>(kOutputWidth / 2, token, more) + pair,
                 pack_results(scaled.x, scaled.y));
      } else if (kEpilogue == kSwiGluFloats) {
        store_if(live, output_row<unsigned>(kOutputWidth, token, more) + pair,
                 __float_as_uint(activate(rows.x, rows.y)));
      } else {
        staged[(token + more) * kStagedStride + tile * 8 + quad_index()] = activate(rows.x, rows.y);
      }
    }
  }

  // For kSwiGlu, the first kBlockThreads threads call this, after their puts and a barrier.
  __device__ __forceinline__ void round_staged(const float* staged, int first_tile) const {
    constexpr int kOutputSlices = kOutputWidth / kSliceColumns;
#pragma unroll
    for (int first = 0; first < kPaddedTokens * kBlockTiles; first += kBlockThreads) {
      if (first + warp_index() * 32 >= min(group.size, kTokens) * kBlockTiles) break;
      const int token = (first + threadIdx.x) / kBlockTiles;
      const int tile = (first + threadIdx.x) % kBlockTiles;
      int4* row = output_row<int4>(kInputRowWords<Outputs, kOutputSlices>, token);
      Outputs::store(row, kOutputSlices, (first_tile + tile) * 8,
                     load_octet(staged + token * kStagedStride + tile * 8), token < group.size);
    }
  }

  // The whole thread block calls this after its last put.
  __device__ __forceinline__ void finish(const float* staged, int first_tile) const {
    if (kEpilogue != kSwiGlu) return;
    __syncthreads();
    round_staged(staged, first_tile);
  }
};
