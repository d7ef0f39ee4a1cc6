// The two matrix products of a cache tile that lies in shared memory. On Hopper they use wgmma,
// where four warps share each read. Each of its steps multiplies the same 16 values as mma.sync
// does in attention.cuh, and gives the same bits.
#pragma once
#include "attention.cuh"

#if defined(HAS_WGMMA) && !INT8_CACHE && HEAD_SIZE % 64 == 0
struct StagedTile {
  static constexpr int kWarpsTogether = 4;
  static constexpr int kWordsAtOnce = 8;

  // Turns a tile in shared memory from mma.sync's order into wgmma's. Each thread takes the words
  // that it has copied, so no barrier is needed before; one is needed after.
  template <int kThreads>
  static __device__ __forceinline__ void arrange(CacheTile& tile) {
    constexpr int kRounds = sizeof(CacheTile) / 16 / kThreads;
    int4* words = reinterpret_cast<int4*>(&tile);
    int4 own[kRounds];
#pragma unroll
    for (int round = 0; round < kRounds; ++round)
      own[round] = words[round * kThreads + threadIdx.x];
    __syncwarp();
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      int* pairs =
          reinterpret_cast<int*>(words + round * kThreads + warp_index() * 32) + lane_index();
      pairs[0] = own[round].x;
      pairs[32] = own[round].y;
      pairs[64] = own[round].z;
      pairs[96] = own[round].w;
    }
    publish_to_wgmma();
  }

  static __device__ __forceinline__ void score(float4 (&scores)[8], const Queries& queries,
                                               const CacheTile& tile) {
    begin_wgmma();
#pragma unroll
    for (int step = 0; step < 2 * kKeyGroups; ++step) {
      wgmma_f16(scores, queries.fragment[step / 2][step % 2], tile.keys[step / 2][step % 2 * 4],
                step > 0);
    }
    end_wgmma(scores);
  }

  static __device__ __forceinline__ void weigh_values(float4 (&output)[8],
                                                      const TileWeights& weights,
                                                      const CacheTile& tile, int word) {
    begin_wgmma();
#pragma unroll
    for (int step = 0; step < 4; ++step) {
      wgmma_f16(output, weights.fragment[step], tile.values[step / 2][word * 8 + step % 2 * 4],
                step > 0);
    }
    end_wgmma(output);
  }
};

#else
struct StagedTile {
  static constexpr int kWarpsTogether = 1;
  static constexpr int kWordsAtOnce = 1;

  template <int kThreads>
  static __device__ __forceinline__ void arrange(CacheTile&) {}

  static __device__ __forceinline__ void score(float4 (&scores)[8], const Queries& queries,
                                               const CacheTile& tile) {
    multiply_keys(scores, queries, [&](int index) { return load_word(tile.keys, index); });
  }

  static __device__ __forceinline__ void weigh_values(float4 (&output)[1],
                                                      const TileWeights& weights,
                                                      const CacheTile& tile, int word) {
    output[0] =
        multiply_values(weights, word, [&](int index) { return load_word(tile.values, index); });
  }
};
#endif
