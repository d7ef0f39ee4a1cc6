// Split-K attention for rows that are their sequence's only one in the step, with RoPE and the
// cache write of rope.cuh. Each item of the work list is one chunk of one row, and gives one
// partial. `inputs` may be given only if no row has a second partial; see Destination. blockIdx.y
// is the KV head, and blocks take the items in turn. A warp takes one tile, from global memory
// straight into registers; the KV head's query heads are the rows of its mma.
#include "attention_results.cuh"
#include "rope.cuh"

struct __align__(16) Item {
  int row;
  int slot;
  int position;
  int chunk;
};

using TileResult = Results<kGroup>;

// `keys` were loaded before the key at position `last`, if that is in this tile, was written.
__device__ __forceinline__ void attend_tile(TileResult& result,
                                            const Bits16 (&queries)[kGroup][kPaddedHead],
                                            CacheWord (&keys)[kKeyWords], const CacheTile& tile,
                                            int last, float scale) {
#pragma unroll
  for (int word = 0; word < kKeyWords; ++word) {
    if (word % 8 * 8 + quad_index() == last) keys[word] = load_word(tile.keys, word);
  }
  const int heads[2] = {quad_index(), quad_index() + 8};
  const Queries own([&](int query, int group) {
    return load_query_word(queries[min(heads[query], kGroup - 1)], group);
  });
  float4 scores[8];
  multiply_keys(scores, own, [&](int word) { return keys[word]; });
  finish_scores(scores, tile, {last, last});

  // The barriers keep these loads after the keys' registers are free, and ahead of the softmax.
  __syncwarp();
  CacheWord values[2 * kOutputWords];
#pragma unroll
  for (int word = 0; word < 2 * kOutputWords; ++word) values[word] = load_word(tile.values, word);
  __syncwarp();
  const TileWeights weights = weigh_positions(scores, tile, scale);
  float4 output[kOutputWords];
#pragma unroll
  for (int word = 0; word < kOutputWords; ++word) {
    output[word] = multiply_values(weights, word, [&](int index) { return values[index]; });
  }
#pragma unroll
  for (int query = 0; query < 2; ++query) {
    if (heads[query] >= kGroup) continue;
    result.store(heads[query], output, weights.softmax[query], query);
  }
}

__device__ __forceinline__ Octet fold_tiles(Softmax& softmax, const TileResult* results, int tiles,
                                            int head, int column) {
  Octet output = {};
#pragma unroll
  for (int tile = 0; tile < kChunkTiles; ++tile) {
    if (tile >= tiles) break;
    const Fold fold(softmax, results[tile].softmaxes[head]);
    const Octet later = load_octet(&results[tile].outputs[head][column]);
#pragma unroll
    for (int i = 0; i < 8; ++i) output.value[i] = fold(output.value[i], later.value[i]);
  }
  return output;
}

extern "C" __global__ void __launch_bounds__(kChunkTiles * 32, kResidentBlocks)
    attention_decode(float* partial_outputs, Softmax* partial_softmaxes, int4* inputs,
                     char* const* page_table, int pages_per_slot, int page_offset, const float* qkv,
                     const float* parameters, const float2* angles, const Item* items,
                     const int* item_count, float epsilon, float scale) {
  static_assert(kGroup <= 16, "the query heads fit one mma");
  __shared__ __align__(16) Bits16 queries[kGroup][kPaddedHead];
  __shared__ TileResult results[kChunkTiles];
  const Destination destination = {partial_outputs, partial_softmaxes, inputs};
  const Cache cache = {page_table, pages_per_slot, page_offset};
  const int kv_head = blockIdx.y;
  const int partials = *item_count;
  let_next_kernel_start();

  for (int partial = blockIdx.x; partial < partials; partial += gridDim.x) {
    const Item item = items[partial];
    const int first_page = item.chunk * kChunkTiles;
    const int last_page = item.position / kPageTokens;
    const int page = first_page + warp_index();
    const CacheTile* tile = cache.tile(item.slot, min(page, last_page), kv_head);
    CacheTile* newest = cache.tile(item.slot, last_page, kv_head);
    const Rotation rotation(parameters, angles, item.position);
    CacheWord keys[kKeyWords] = {};
    if (page <= last_page) {
#pragma unroll
      for (int word = 0; word < kKeyWords; ++word) keys[word] = load_word(tile->keys, word);
    }
    wait_for_previous_kernel();

    prepare_heads<kChunkTiles>(queries[0], last_page < first_page + kChunkTiles ? newest : nullptr,
                               qkv + item.row * kQkvWidth, parameters, rotation, kv_head,
                               item.position, warp_index(), epsilon);
    __syncthreads();
    if (page <= last_page) {
      attend_tile(results[warp_index()], queries, keys, *tile, item.position - page * kPageTokens,
                  scale);
    }
    __syncthreads();

    for (int first = warp_index() * 32; first < kGroup * kOutputWords; first += kChunkTiles * 32) {
      const bool live = first + lane_index() < kGroup * kOutputWords;
      const int head = live ? (first + lane_index()) / kOutputWords : 0;
      const int column = (first + lane_index()) % kOutputWords * 8;
      Softmax softmax = {kNoMaximum, 0.f};
      const Octet output = fold_tiles(softmax, results, last_page - first_page + 1, head, column);
      destination.write(item.row, partial, kv_head * kGroup + head, column, output, softmax, live);
    }
  }
}
