// Decode's way to the cache. A chunk comes in loads: each band of its keys, then each band of its
// values. They take kStages stages of shared memory in turn, and go on from one chunk to the
// next without a pause. Each of four warps copies one of the chunk's tiles, and only the runs of it
// that the row sees. The rest of a stage keeps whatever it held.
#pragma once
#include "attention.cuh"

constexpr int kChunkLoads = 2 * kBands;
constexpr int kChunkTokens = kChunkTiles * kPageTokens;
static_assert(kStages <= kChunkLoads, "the loads run at most one chunk ahead");

// One chunk of one row.
struct __align__(16) Item {
  int row;
  int slot;
  int position;
  int chunk;

  // The row's position, counted from the start of the chunk.
  __device__ __forceinline__ int last() const { return position - chunk * kChunkTokens; }
};

// A warp's tile of an item.
struct WarpTile {
  int row;
  int last;                // the row's position, counted from the start of the tile
  const CacheTile* cache;  // null if the row sees none of it

  // Past the end of the work there is nothing to see.
  __device__ __forceinline__ WarpTile(const Cache& pages, const Item& item, int tile, bool exists)
      : row(item.row),
        last(exists ? item.last() - tile * kPageTokens : -1),
        cache(is_seen() ? pages.tile(item.slot, item.chunk * kChunkTiles + tile, blockIdx.y)
                        : nullptr) {}

  __device__ __forceinline__ bool is_seen() const {
    return last >= 0 && !behind_window(kPageTokens, last);
  }
  __device__ __forceinline__ bool holds_row() const { return last >= 0 && last < kPageTokens; }
};

// One band of a tile.
union StagedTile {
  decltype(KeyTile::runs) keys;
  decltype(ValueTile::runs) values;
};

using Stage = StagedTile[kChunkTiles];

// All four warps wait for every load, and release it, in order.
class Loads {
 public:
  // The whole thread block makes it, and a __syncthreads must follow.
  __device__ __forceinline__ Loads(Stage* stages, Barrier* full, int warp)
      : stages_(stages), full_(full), warp_(warp) {
    if (threadIdx.x < kStages) init_barrier(full + threadIdx.x, kChunkTiles * kCopyingLanes);
  }

  // The loads of a wide head that have no stage yet are brought as far as L2.
  __device__ __forceinline__ void start(const WarpTile& tile) const {
#pragma unroll
    for (int load = 0; load < kStages; ++load) fetch(load, tile, load);
    if (kBands == 1 || !tile.is_seen()) return;
#pragma unroll
    for (int load = kStages; load < kChunkLoads; ++load) {
      const Runs runs(tile, load);
      prefetch_to_l2(runs.source, runs.bytes);
    }
  }

  __device__ __forceinline__ Stage& wait() const {
    wait_for_phase(full_ + done_ % kStages, done_ / kStages);
    return stages_[done_ % kStages];
  }

  // Starts a later load in the warp's place in the stage, which no warp may still be reading.
  // `load` counts within the chunk.
  __device__ __forceinline__ void release(int load, WarpTile tile, const WarpTile& next) {
    const unsigned later = load + kStages;
    if (later >= kChunkLoads) tile = next;
    fetch(done_++ % kStages, tile, later % kChunkLoads);
  }

 private:
#ifdef HAS_WGMMA
  static constexpr int kCopyingLanes = 1;
#else
  static constexpr int kCopyingLanes = 32;
#endif

  // What the row sees of a tile in one load.
  struct Runs {
    const char* source;
    int offset;  // within the band
    int bytes;

    __device__ __forceinline__ Runs(const WarpTile& tile, int load) {
      const bool of_keys = load < kBands;
      const unsigned step = of_keys ? 8 : 32;  // the positions of a run
      const int step_bytes = of_keys ? sizeof(KeyTile::runs[0]) : sizeof(ValueTile::runs[0]);
      const int first = kWindow > 0 ? max(window_start(tile.last), 0) / step : 0;
      const int end = min(tile.last, kPageTokens - 1) / step + 1;
      const int band_offset = of_keys
                                  ? load * sizeof(KeyTile)
                                  : kBands * sizeof(KeyTile) + (load - kBands) * sizeof(ValueTile);
      offset = first * step_bytes;
      source = reinterpret_cast<const char*>(tile.cache) + band_offset + offset;
      bytes = tile.is_seen() ? (end - first) * step_bytes : 0;
    }
  };

  __device__ __forceinline__ void fetch(int stage, const WarpTile& tile, int load) const {
    const Runs runs(tile, load);
    char* destination = reinterpret_cast<char*>(&stages_[stage][warp_]) + runs.offset;
#ifdef HAS_WGMMA
    if (!is_chosen_lane()) return;
    arrive_expecting(full_ + stage, runs.bytes);
    if (runs.bytes > 0)
      copy_bulk(destination, runs.source, runs.bytes, full_ + stage, kCacheIsUsedOnce);
#else
    for (int word = lane_index(); word < runs.bytes / 16; word += 32) {
      copy_async(reinterpret_cast<int4*>(destination) + word,
                 reinterpret_cast<const int4*>(runs.source) + word);
    }
    arrive_after_copies(full_ + stage);
#endif
  }

  Stage* stages_;
  Barrier* full_;
  int warp_;
  unsigned done_ = 0;  // loads, over all chunks
};
