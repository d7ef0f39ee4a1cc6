// The two matrix products of queries and a cache tile that both lie in shared memory. On Hopper
// they use wgmma, where four warps share each read. Each of its steps multiplies the same 16 values
// as mma.sync does in attention.cuh, and gives the same bits.
#pragma once
#include "attention.cuh"

// Four warps' queries, in the layout of a tile's f16 keys.
struct QueryTile {
  int4 runs[kKeyGroups][8][32];  // a run is a word from each lane
};

#if defined(HAS_WGMMA) && !INT8_CACHE && HEAD_SIZE % 64 == 0
struct Staged {
  static constexpr int kWordsAtOnce = 8;

  static __device__ __forceinline__ void store(int4* run, int4 word) { store_for_wgmma(run, word); }

  // Turns a tile from mma.sync's order into wgmma's. Each thread takes the words that it has
  // copied, so no barrier is needed before.
  template <int kThreads>
  static __device__ __forceinline__ void arrange(CacheTile& tile) {
    constexpr int kRounds = sizeof(CacheTile) / 16 / kThreads;
    int4* runs = reinterpret_cast<int4*>(&tile) + warp_index() * 32;
    int4 own[kRounds];
#pragma unroll
    for (int round = 0; round < kRounds; ++round)
      own[round] = runs[round * kThreads + lane_index()];
    __syncwarp();
#pragma unroll
    for (int round = 0; round < kRounds; ++round) store(runs + round * kThreads, own[round]);
  }

  // Shows the block what its threads have stored and arranged.
  static __device__ __forceinline__ void publish() {
    publish_to_wgmma();
    meet_other_warps();
  }

  static __device__ __forceinline__ void score(float4 (&scores)[8], const QueryTile& queries,
                                               const CacheTile& tile) {
    const Operand rows(&queries);
    const Operand columns(tile.keys);
    begin_wgmma();
#pragma unroll
    for (int step = 0; step < 2 * kKeyGroups; ++step) {
      const int offset = step / 2 * sizeof(tile.keys[0]) + step % 2 * 256;
      wgmma_f16(scores, rows.at(offset), columns.at(offset), step > 0);
    }
    end_wgmma(scores);
  }

  static __device__ __forceinline__ void weigh_values(float4 (&output)[8],
                                                      const TileWeights& weights,
                                                      const CacheTile& tile, int word) {
    const Operand columns(tile.values);
    begin_wgmma();
#pragma unroll
    for (int step = 0; step < 4; ++step) {
      const int offset = step / 2 * sizeof(tile.values[0]) + word * 512 + step % 2 * 256;
      wgmma_f16(output, weights.fragment[step], columns.at(offset), step > 0);
    }
    end_wgmma(output);
  }
};

#else
struct Staged {
  static constexpr int kWordsAtOnce = 1;

  static __device__ __forceinline__ void store(int4* run, int4 word) { run[lane_index()] = word; }

  template <int kThreads>
  static __device__ __forceinline__ void arrange(CacheTile&) {}

  static __device__ __forceinline__ void publish() { meet_other_warps(); }

  static __device__ __forceinline__ void score(float4 (&scores)[8], const QueryTile& queries,
                                               const CacheTile& tile) {
    const Queries own([&](int query, int group) {
      return queries.runs[group][warp_index() % 4 * 2 + query][lane_index()];
    });
    multiply_keys(scores, own, [&](int index) { return load_word(tile.keys, index); });
  }

  static __device__ __forceinline__ void weigh_values(float4 (&output)[1],
                                                      const TileWeights& weights,
                                                      const CacheTile& tile, int word) {
    output[0] =
        multiply_values(weights, word, [&](int index) { return load_word(tile.values, index); });
  }
};
#endif
