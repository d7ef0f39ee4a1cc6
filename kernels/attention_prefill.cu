// Tiled causal attention for runs of rows at consecutive positions. Each row gives one part, in the
// layout of attention_decode.cu, with all its chunks already folded.
//   queries  [rows, kHeads, kPaddedHead] f16
// A block takes one item and one KV head. Its kWarps x 16 queries are the item's rows times that
// head's query heads. It walks the cache tiles in order, through kStages stages of shared memory.
#include "attention_staged.cuh"

constexpr bool kSkews = kStages > 3;
constexpr int kAhead = kStages - 1 - kSkews;
constexpr bool kEarly = kAhead > 1;

struct Item {
  int first_row;
  int rows;  // at most kWarps * 16 / kGroup
  int slot;
  int first_position;
  int first_part;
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
    copy_async(destination + word, source + word, word + kWarps * 32 <= kWords || word + threadIdx.x < kWords);
  }
}

extern "C" __global__ void __launch_bounds__(kWarps * 32)
    attention_prefill(float* part_outputs, Softmax* part_softmaxes, CacheTile* const* page_table,
                      const Bits16* queries, const Item* items, int pages_per_slot, int layer,
                      float scale) {
  let_next_kernel_start();
  const Cache cache = {page_table, pages_per_slot, layer};
  const Item item = items[blockIdx.x / kKvHeads];
  const int kv_head = blockIdx.x % kKvHeads;
  const int pages = (item.first_position + item.rows - 1) / kPageTokens + 1;
  const auto tile_of = [&](int page) {
    return cache.tile(item.slot, min(page, pages - 1), kv_head);
  };
  wait_for_previous_kernel();
  for (int page = 0; page < kAhead; ++page) {
    if (page < pages) fetch_tile(page, tile_of(page));
    commit_copies();
  }
  const CacheTile* upcoming = tile_of(kAhead);

  const int first_query = warp_index() * 16 + quad_index();
  const auto row_of = [&](int query) { return (first_query + query * 8) / kGroup; };
  const auto head_of = [&](int query) {
    return kv_head * kGroup + (first_query + query * 8) % kGroup;
  };
  const auto source = [&](int query) {
    const int row = item.first_row + min(row_of(query), item.rows - 1);
    return queries + (row * kHeads + head_of(query)) * kPaddedHead;
  };
  // The shuffle tells the compiler that the whole warp has one address.
  const int team = __shfl_sync(kAllLanes, warp_index() / 4, 0);
  const bool lags = kSkews && team > 0;
  QueryTile& own = reinterpret_cast<QueryTile*>(stage_of(0) + kStages)[team];
  int4 words[2 * kKeyGroups];
#pragma unroll
  for (int i = 0; i < 2 * kKeyGroups; ++i) words[i] = load_query_word(source(i % 2), i / 2);
#pragma unroll
  for (int i = 0; i < 2 * kKeyGroups; ++i) {
    Staged::store(own.runs[i / 2][warp_index() % 4 * 2 + i % 2], words[i]);
  }
  const int2 positions = {item.first_position + row_of(0), item.first_position + row_of(1)};
  const auto receive_tile = [](int page) {
    wait_for_copies<kAhead - 1>();
    Staged::arrange<kWarps * 32>(*stage_of(page));
  };
  receive_tile(0);

  Attention total;
  for (int first_page = 0; first_page < pages; first_page += kChunkTiles) {
    Attention chunk;
#pragma unroll 1
    for (int page = first_page; page < min(first_page + kChunkTiles, pages); ++page) {
      if (!lags || page == 0) Staged::publish();
      if (page + kAhead < pages) fetch_tile(page + kAhead, upcoming);
      commit_copies();
      upcoming = tile_of(page + kAhead + 1);
      const CacheTile& tile = *stage_of(page);
      float4 scores[8];
      Staged::score(scores, own, tile);
      // A tile that lies wholly in a query's future folds in as nothing, exactly.
      const int2 last = {positions.x - page * kPageTokens, positions.y - page * kPageTokens};
      finish_scores(scores, tile, last);
      if (kEarly) receive_tile(page + 1);
      const TileWeights weights = weigh_positions(scores, tile, scale);
      if (lags && page + 1 < pages) Staged::publish();
      chunk.fold_in<Staged::kWordsAtOnce>(weights.softmax, [&](auto& words, int first) {
        Staged::weigh_values(words, weights, tile, first);
      });
      if (!kEarly) receive_tile(page + 1);
    }
    total.fold_in<1>(chunk.softmax,
                     [&](auto& words, int first) { words[0] = chunk.output[first]; });
  }

#pragma unroll
  for (int query = 0; query < 2; ++query) {
    if (row_of(query) >= item.rows) continue;
    const size_t index =
        static_cast<size_t>(item.first_part + row_of(query)) * kHeads + head_of(query);
    store_query(part_outputs + index * kHeadSize, part_softmaxes + index, total.output,
                total.softmax[query], query);
  }
}
