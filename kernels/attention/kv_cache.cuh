// The KV cache. A page holds 64 positions, and each layer has a range of it: a tile for each KV
// head. Tiles are made of runs, each 8 rows of 32 elements, which is what one warp loads at a time:
//   keys    [8 x 8 positions][kKeyGroups of 32 dimensions] runs; a row is a position
//   ranges  int8 only: the largest magnitude of each key, then of each value; f16, in slot order
//   values  [2 halves of 32 positions][kOutputWords x 8 dimensions] runs; a row is a dimension
// Elements are f16, or bytes biased by 128. Pages start as zeros and values are clamped, so a
// masked position's value is always finite and a weight of zero removes it.
//
// A head of 256 or 512 dimensions is too wide for a warp's registers, so it is cut into bands of
// 128, each laid out as above. A smaller head is one band. Ranges cover the whole head, and lie
// with the last band of keys.
//
// Where prefill can use wgmma, the launcher sets WGMMA_ORDER. Runs are then in its order, and are
// copied to shared memory as they are. Otherwise they are in the order of mma.sync.
#pragma once
#include "common.cuh"
#include "ptx_hopper.cuh"

static_assert(kPageTokens == 64, "the layout of a tile assumes it");
constexpr int kHeadSize = HEAD_SIZE;
constexpr int kGroup = kHeads / kKvHeads;  // query heads per KV head
constexpr int kBandSize = kHeadSize / kBands;
constexpr int kKeyGroups = (kBandSize + 31) / 32;  // of a band, as is the next
constexpr int kOutputWords = kBandSize / 8;        // a lane holds two of every eight dimensions
constexpr int kPaddedHead = kBands * kKeyGroups * 32;
static_assert(kBands == 1 || kBandSize == 128, "as described above");
constexpr int kRunElements = 8 * 32;

#if INT8_CACHE
using CacheElement = unsigned char;
using CacheWord = uint2;
#else
using CacheElement = Bits16;
using CacheWord = int4;
#endif

struct __align__(16) KeyTile {
  CacheElement runs[kPageTokens / 8][kKeyGroups][kRunElements];
#if INT8_CACHE
  Bits16 key_ranges[kPageTokens];
  Bits16 value_ranges[kPageTokens];
#endif
};

struct __align__(16) ValueTile {
  CacheElement runs[2][kOutputWords][kRunElements];
};

struct CacheTile {
  KeyTile keys[kBands];
  ValueTile values[kBands];
};

// page_table is [slots, pages_per_slot] of page addresses.
//
// With kWindow, a row sees only so many positions, its own included. Each 64 positions of such
// layers lie in a stripe of pages, each of which has kPageTiles tiles. Their table is [slots,
// pages_per_slot, kStripePages], and a slot's row is a ring, whose length is a power of 2. It keeps
// stale addresses for the stripes that lie behind the window.
struct Cache {
  char* const* page_table;
  int pages_per_slot;
  int offset;  // of this layer's tiles: in bytes within a page, or in tiles within a stripe

  __device__ __forceinline__ CacheTile* tile(int slot, int page, int kv_head) const {
    if constexpr (kWindow > 0) {
      const int stripe = slot * pages_per_slot + (page & (pages_per_slot - 1));
      const unsigned tile = offset + kv_head;
      char* tiles = as_global(page_table[stripe * kStripePages + tile / kPageTiles]);
      return reinterpret_cast<CacheTile*>(tiles) + tile % kPageTiles;
    }
    char* tiles = as_global(page_table[slot * pages_per_slot + page]) + offset;
    return reinterpret_cast<CacheTile*>(tiles) + kv_head;
  }
};

// The first position that a row sees. Both may be counted from the start of any tile.
__device__ __forceinline__ int window_start(int position) { return position - kWindow + 1; }

// Whether all positions before `end` lie behind a row's window.
__device__ __forceinline__ bool behind_window(int end, int position) {
  return kWindow > 0 && end <= window_start(position);
}

// Where element k of a row lies in its run.
__device__ __forceinline__ int in_run(int row, int k) {
  return row * 32 + (WGMMA_ORDER ? k ^ row / 2 * 8 : k);
}

// A position's element in a row of values. For mma.sync, the eight whose scores a lane holds are
// adjacent.
__device__ __forceinline__ int value_slot(int position) {
  return WGMMA_ORDER ? position % 32 : position % 8 / 2 * 8 + position % 32 / 8 * 2 + position % 2;
}

// The eight elements of the quad's row that a lane multiplies in two steps of mma.sync, from a run
// in shared memory. To give wgmma's bits, a step must take the same 16 elements as there.
template <class Word = CacheWord, class Element>
__device__ __forceinline__ Word load_word(const Element* run) {
#if WGMMA_ORDER
  return load_matrices(run + in_run(lane_index() % 8, lane_index() / 8 * 8));
#else
  return *reinterpret_cast<const Word*>(run + in_run(quad_index(), quad_lane() * 8));
#endif
}

__device__ __forceinline__ int4 to_f16(const CacheWord& word) {
#if INT8_CACHE
  // Under the byte 0x64, a byte b reads as the f16 value 1024 + b.
  const auto widen = [](unsigned bytes, unsigned selector) -> int {
    return subtract_f16(__byte_perm(bytes, 0x64u, selector), 0x64806480u);
  };
  return {widen(word.x, 0x4140), widen(word.x, 0x4342), widen(word.y, 0x4140),
          widen(word.y, 0x4342)};
#else
  return word;
#endif
}
