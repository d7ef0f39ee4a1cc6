// The KV cache. A page holds 64 positions, and each layer has a range of it. That
// is a tile for each KV head, in mma fragment order:
//   keys    [kKeyGroups of 32 dimensions][64 positions][32]
//   values  [2 halves of 32 positions][kHeadSize][32, in value_slot order]
//   ranges  int8 only: the largest magnitude of each key, then of each value; f16, in slot order
// Elements are f16, or bytes biased by 128. Pages start as zeros and values are clamped, so a
// masked position's value is always finite and a weight of zero removes it.
#pragma once
#include "common.cuh"

static_assert(kPageTokens == 64, "the layout of a tile assumes it");
constexpr int kHeadSize = HEAD_SIZE;
constexpr int kGroup = kHeads / kKvHeads;  // query heads per KV head
constexpr int kKeyGroups = (kHeadSize + 31) / 32;
constexpr int kPaddedHead = kKeyGroups * 32;

#if INT8_CACHE
using CacheElement = unsigned char;
using CacheWord = uint2;
#else
using CacheElement = Bits16;
using CacheWord = int4;
#endif

struct __align__(16) CacheTile {
  CacheElement keys[kKeyGroups][kPageTokens][32];
  CacheElement values[2][kHeadSize][32];
#if INT8_CACHE
  Bits16 key_ranges[kPageTokens];
  Bits16 value_ranges[kPageTokens];
#endif
};

// page_table is [slots, pages_per_slot] of page addresses.
struct Cache {
  char* const* page_table;
  int pages_per_slot;
  int offset;  // of this layer's tiles in a page

  __device__ __forceinline__ CacheTile* tile(int slot, int page, int kv_head) const {
    char* tiles = as_global(page_table[slot * pages_per_slot + page]) + offset;
    return reinterpret_cast<CacheTile*>(tiles) + kv_head;
  }
};

// Orders 32 positions so that the eight whose scores a lane holds are adjacent.
__device__ __forceinline__ int value_slot(int position) {
  return position % 8 / 2 * 8 + position % 32 / 8 * 2 + position % 2;
}

// Word `index` of those that a lane takes from a tile's keys or values: eight adjacent elements.
__device__ __forceinline__ CacheWord load_word(const void* elements, int index) {
  return (static_cast<const CacheWord*>(elements) + lane_index())[index * 32];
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
