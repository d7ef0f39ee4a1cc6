// Split-K attention for rows that are their sequence's only one in the step, with RoPE and the
// cache write of rope.cuh. Each item of the work list is one chunk of one row, and gives one part.
//   part_outputs    [parts, kHeads, kHeadSize] f32, not yet divided by the sum
//   part_softmaxes  [parts, kHeads]
// blockIdx.y is the KV head, and blocks take the items in turn. A warp takes one tile, from global
// memory straight into registers; the KV head's query heads are the rows of its mma.
#include "attention.cuh"
#include "rope.cuh"

struct __align__(16) Item {
  int row;
  int slot;
  int position;
  int chunk;
};

extern "C" __global__ void __launch_bounds__(kChunkTiles * 32, 3)
    attention_decode(float* part_outputs, Softmax* part_softmaxes, CacheTile* const* page_table,
                     const float* qkv, const float* parameters, const float2* angles,
                     const Item* items, const int* item_count, int pages_per_slot, int layer,
                     float epsilon, float scale) {
  static_assert(kGroup <= 16, "the query heads fit one mma");
  constexpr int kOutputStride = kHeadSize + 8;  // spreads the heads over the banks
  __shared__ __align__(16) Bits16 queries[kGroup][kPaddedHead];
  __shared__ __align__(16) float tile_outputs[kChunkTiles][kGroup][kOutputStride];
  __shared__ Softmax tile_softmaxes[kChunkTiles][kGroup];
  const Cache cache = {page_table, pages_per_slot, layer};
  const int kv_head = blockIdx.y;
  let_next_kernel_start();

  for (int part = blockIdx.x; part < *item_count; part += gridDim.x) {
    const Item item = items[part];
    const int first_page = item.chunk * kChunkTiles;
    const int last_page = item.position / kPageTokens;
    const int page = first_page + warp_index();
    const CacheTile* tile = cache.tile(item.slot, min(page, last_page), kv_head);
    CacheTile* newest = cache.tile(item.slot, last_page, kv_head);
    const Rotation rotation(parameters, angles, item.position);
    if (page <= last_page) prefetch_to_l2(tile->keys, sizeof(tile->keys));
    wait_for_previous_kernel();

    prepare_heads<kChunkTiles>(queries[0], last_page < first_page + kChunkTiles ? newest : nullptr,
                               qkv + item.row * kQkvWidth, parameters, rotation, kv_head,
                               item.position, warp_index(), epsilon);
    __syncthreads();

    if (page <= last_page) {
      const int heads[2] = {quad_index(), quad_index() + 8};
      const Queries own(queries[min(heads[0], kGroup - 1)], queries[min(heads[1], kGroup - 1)]);
      const int last = item.position - page * kPageTokens;
      const TileWeights weights = weigh_positions<WarpProducts>(own, *tile, {last, last}, scale);
      float4 output[kOutputWords];
#pragma unroll
      for (int word = 0; word < kOutputWords; ++word) {
        float4 product[1];
        WarpProducts::weigh_values(product, weights, *tile, word);
        output[word] = product[0];
      }
#pragma unroll
      for (int query = 0; query < 2; ++query) {
        if (heads[query] >= kGroup) continue;
        store_query(tile_outputs[warp_index()][heads[query]],
                    &tile_softmaxes[warp_index()][heads[query]], output, weights.softmax[query],
                    query);
      }
    }
    __syncthreads();

    const int tiles = min(last_page - first_page + 1, kChunkTiles);
    for (int octet = threadIdx.x; octet < kGroup * kOutputWords; octet += kChunkTiles * 32) {
      const int head = octet / kOutputWords;
      const int column = octet % kOutputWords * 8;
      Softmax softmax = {kNoMaximum, 0.f};
      Octet output = {};
#pragma unroll
      for (int index = 0; index < kChunkTiles; ++index) {
        if (index >= tiles) break;
        const Fold fold(softmax, tile_softmaxes[index][head]);
        const Octet later = load_octet(&tile_outputs[index][head][column]);
#pragma unroll
        for (int i = 0; i < 8; ++i) output.value[i] = fold(output.value[i], later.value[i]);
      }
      const size_t query = static_cast<size_t>(part) * kHeads + kv_head * kGroup + head;
      store_octet(part_outputs + query * kHeadSize + column, output);
      if (column == 0) part_softmaxes[query] = softmax;
    }
  }
}
