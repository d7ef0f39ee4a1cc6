// Tiled causal attention for runs of rows at consecutive positions. Each row is finished, or if
// `inputs` is null gives one partial, with all its chunks already folded; see Destination.
//   queries  [rows, kHeads, kPaddedHead] f16
// A block takes one item and one KV head. Its kWarps x 16 queries are the item's rows times that
// head's query heads. It walks the cache tiles in order, through kStages stages of shared memory.
#include "attention_results.cuh"
#include "attention_staged.cuh"

static_assert(kWarps == 8, "two teams of four");
// Given a stage to spare, the second team runs half a tile behind the first, so that one's softmax
// overlaps the other's matrix products. Either way each team calls publish once for each tile.
constexpr bool kStaggered = kStages > 2;
constexpr int kAhead = kStages - 1 - kStaggered;

struct Item {
  int first_row;
  int rows;  // at most kWarps * 16 / kGroup
  int slot;
  int first_position;
  int first_partial;
};

// The state of a lane's two queries.
struct Attention {
  Softmax softmax[2] = {{kNoMaximum, 0.f}, {kNoMaximum, 0.f}};
  float4 output[kOutputWords] = {};

  // get_words(words, first) gives kWords words of the later output at a time.
  template <int kWords, class GetWords>
  __device__ __forceinline__ void fold_in(const Softmax (&later_softmax)[2], GetWords get_words) {
    const Fold first(softmax[0], later_softmax[0]);
    const Fold second(softmax[1], later_softmax[1]);
#pragma unroll
    for (int word = 0; word < kOutputWords; word += kWords) {
      float4 later[kWords];
      get_words(later, word);
#pragma unroll
      for (int i = 0; i < kWords; ++i) {
        float4& own = output[word + i];
        own = {first(own.x, later[i].x), first(own.y, later[i].y), second(own.z, later[i].z),
               second(own.w, later[i].w)};
      }
    }
  }
};

__device__ __forceinline__ CacheTile* stage_of(unsigned page) {
  return reinterpret_cast<CacheTile*>(dynamic_shared()) + page % kStages;
}

__device__ __forceinline__ void fetch_tile(int page, const CacheTile* tile) {
  constexpr int kWords = sizeof(CacheTile) / 16;
  int4* destination = reinterpret_cast<int4*>(stage_of(page)) + threadIdx.x;
  const int4* source = reinterpret_cast<const int4*>(tile) + threadIdx.x;
#pragma unroll
  for (int word = 0; word < kWords; word += kWarps * 32) {
    copy_async(destination + word, source + word,
               word + kWarps * 32 <= kWords || word + threadIdx.x < kWords);
  }
}

// Which row of the item, and which of the KV head's query heads, one of the warp's 16 queries is.
__device__ __forceinline__ int row_of(int query) { return (warp_index() * 16 + query) / kGroup; }
__device__ __forceinline__ int head_of(int query) {
  return blockIdx.x % kKvHeads * kGroup + (warp_index() * 16 + query) % kGroup;
}

__device__ __forceinline__ void stage_queries(QueryTile& tile, const Bits16* queries,
                                              const Item& item) {
  int4 words[2][kKeyGroups];
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int query = half * 8 + quad_index();
    const int row = item.first_row + min(row_of(query), item.rows - 1);
#pragma unroll
    for (int group = 0; group < kKeyGroups; ++group) {
      words[half][group] =
          load_query_word(queries + (row * kHeads + head_of(query)) * kPaddedHead, group);
    }
  }
#pragma unroll
  for (int i = 0; i < 2 * kKeyGroups; ++i) {
    Staged::store(tile.runs[i / 2][warp_index() % 4 * 2 + i % 2], words[i % 2][i / 2]);
  }
}

// Reuses the block's shared memory, for eight of each warp's queries at a time.
__device__ __forceinline__ void write_results(const Destination& destination,
                                              const Attention& total, const Item& item) {
  static_assert(kWarps * sizeof(Results<8>) <= kStages * sizeof(CacheTile) + 2 * sizeof(QueryTile),
                "they fit");
  Results<8>& results = reinterpret_cast<Results<8>*>(dynamic_shared())[warp_index()];
  __syncthreads();
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    results.store(quad_index(), total.output, total.softmax[half], half);
    __syncwarp();
#pragma unroll
    for (int first = 0; first < 8 * kOutputWords; first += 32) {
      const int index = (first + lane_index()) / kOutputWords;
      const int column = (first + lane_index()) % kOutputWords * 8;
      const int row = row_of(half * 8 + index);
      destination.write(item.first_row + row, item.first_partial + row, head_of(half * 8 + index),
                        column, load_octet(&results.outputs[index % 8][column]),
                        results.softmaxes[index % 8], index < 8 && row < item.rows);
    }
    __syncwarp();
  }
}

extern "C" __global__ void __launch_bounds__(kWarps * 32)
    attention_prefill(float* partial_outputs, Softmax* partial_softmaxes, int4* inputs,
                      char* const* page_table, int pages_per_slot, int page_offset,
                      const Bits16* queries, const Item* items, const int* item_count,
                      float scale) {
  let_next_kernel_start();
  if (blockIdx.x / kKvHeads >= *item_count) return;
  const Cache cache = {page_table, pages_per_slot, page_offset};
  const Item item = items[blockIdx.x / kKvHeads];
  const int pages = (item.first_position + item.rows - 1) / kPageTokens + 1;
  const auto tile_of = [&](int page) {
    return cache.tile(item.slot, min(page, pages - 1), blockIdx.x % kKvHeads);
  };
  const auto receive_tile = [](int page) {
    wait_for_copies<kAhead - 1>();
    Staged::arrange<kWarps * 32>(*stage_of(page));
  };
  // The shuffle tells the compiler that the whole warp has one value.
  const int team = __shfl_sync(kAllLanes, warp_index() / 4, 0);
  const bool lags = kStaggered && team > 0;
  QueryTile& own = reinterpret_cast<QueryTile*>(stage_of(0) + kStages)[team];
  const int2 positions = {item.first_position + row_of(quad_index()),
                          item.first_position + row_of(quad_index() + 8)};
  const CacheTile* upcoming[kAhead + 1];
#pragma unroll
  for (int page = 0; page <= kAhead; ++page) upcoming[page] = tile_of(page);
  wait_for_previous_kernel();

#pragma unroll
  for (int page = 0; page < kAhead; ++page) {
    if (page < pages) fetch_tile(page, upcoming[page]);
    commit_copies();
  }
  stage_queries(own, queries, item);
  receive_tile(0);
  Attention total;
  for (int first_page = 0; first_page < pages; first_page += kChunkTiles) {
    Attention chunk;
#pragma unroll 1
    for (int page = first_page; page < min(first_page + kChunkTiles, pages); ++page) {
      if (!lags || page == 0) Staged::publish();
      if (page + kAhead < pages) fetch_tile(page + kAhead, upcoming[kAhead]);
      commit_copies();
      upcoming[kAhead] = tile_of(page + kAhead + 1);
      const CacheTile& tile = *stage_of(page);
      float4 scores[8];
      Staged::score(scores, own, tile);
      // A tile that lies wholly in a query's future folds in as nothing, exactly.
      const int2 last = {positions.x - page * kPageTokens, positions.y - page * kPageTokens};
      finish_scores(scores, tile, last);
      const TileWeights weights = weigh_positions(scores, tile, scale);
      receive_tile(page + 1);
      if (lags && page + 1 < pages) Staged::publish();
      chunk.fold_in<Staged::kWordsAtOnce>(weights.softmax, [&](auto& words, int first) {
        Staged::weigh_values(words, weights, tile, first);
      });
    }
    total.fold_in<1>(chunk.softmax,
                     [&](auto& words, int first) { words[0] = chunk.output[first]; });
  }
  write_results({partial_outputs, partial_softmaxes, inputs}, total, item);
}
