// Split-K attention for rows that are their sequence's only one in the step, with RoPE and the
// cache write of rope.cuh. Each item of the work list is one chunk of one row, and gives one
// partial. `inputs` may be given only if no row has a second partial; see Destination.
//
// blockIdx.y is the KV head, whose query heads are the rows of each mma, and thread blocks take the
// items in turn. The cache goes from global memory straight into registers. The four warps share
// the keys by position, a tile each. They share the values by dimension, so that each output is
// summed over the chunk in the same order as in prefill.
#include "attention_results.cuh"
#include "rope.cuh"

constexpr int kWarpWords = (kOutputWords + kChunkTiles - 1) / kChunkTiles;
constexpr int kRowPadding = 16;  // spreads the query heads over the banks

struct __align__(16) Item {
  int row;
  int slot;
  int position;
  int chunk;

  // The row's position, counted from the start of the chunk.
  __device__ __forceinline__ int last() const {
    return position - chunk * kChunkTiles * kPageTokens;
  }
  __device__ __forceinline__ int tiles() const {
    return min(last() / kPageTokens + 1, kChunkTiles);
  }
};

struct __align__(16) Shared {
  Bits16 queries[kGroup][kPaddedHead + kRowPadding];
  Bits16 weights[kGroup][kChunkTiles * kPageTokens + kRowPadding];
  float2 maxima[kChunkTiles][8];
  float2 lane_sums[kChunkTiles][32];
  Results<kGroup> results;
};

using KeyWords = CacheWord[kScoreWords][kKeyGroups];
using ValueWords = CacheWord[kChunkTiles][2][kWarpWords];

// The query head of a lane's first or second query.
__device__ __forceinline__ int own_head(int query) { return quad_index() + query * 8; }

// The lane's word of one of its queries' rows, from element `first` on. Spare queries are zero.
template <int kStride>
__device__ __forceinline__ int4 load_head_word(const Bits16 (&rows)[kGroup][kStride], int query,
                                               int first) {
  if (query * 8 >= kGroup) return {};
  return load_eight<int4>(rows[min(own_head(query), kGroup - 1)] + first, [](int k) { return k; });
}

// The tiles of an item's chunk. Those past the row's position repeat the last one.
struct ChunkTiles {
  CacheTile* of_lane;

  __device__ __forceinline__ ChunkTiles(const Cache& cache, const Item& item) {
    const int tile = min(lane_index() % kChunkTiles, item.tiles() - 1);
    of_lane = cache.tile(item.slot, item.chunk * kChunkTiles + tile, blockIdx.y);
  }

  __device__ __forceinline__ CacheTile* operator[](int tile) const {
    const Bits64 address = __shfl_sync(kAllLanes, reinterpret_cast<Bits64>(of_lane), tile);
    return as_global(reinterpret_cast<CacheTile*>(address));
  }
};

// `keys` were loaded before the key at position `last`, if that is in this tile, was written.
__device__ __forceinline__ void score_tile(float4* scores, const Shared& shared, KeyWords& keys,
                                           const KeyTile& tile, int last) {
#pragma unroll
  for (int i = 0; i < kScoreWords * kKeyGroups; ++i) {
    const int word = i / kKeyGroups;
    if (word * 8 + quad_index() == last)
      keys[word][i % kKeyGroups] = load_word(tile.runs[word][i % kKeyGroups]);
  }
  multiply_keys(
      scores,
      [&](int query, int group) { return load_head_word(shared.queries, query, group * 32); },
      [&](int word, int group) { return keys[word][group]; });
  finish_scores(scores, tile, {last, last});
}

__device__ __forceinline__ void load_values(ValueWords& values, const ChunkTiles& chunk,
                                            int tiles) {
#pragma unroll
  for (int tile = 0; tile < kChunkTiles; ++tile) {
    const ValueTile& own = chunk[tile]->values;
#pragma unroll
    for (int i = 0; i < 2 * kWarpWords; ++i) {
      const int word = min(warp_index() * kWarpWords + i / 2, kOutputWords - 1);
      values[tile][i % 2][i / 2] = tile < tiles ? load_word(own.runs[i % 2][word]) : CacheWord{};
    }
  }
}

__device__ __forceinline__ void share_weights(Shared& shared, const TileWeights& weights) {
#pragma unroll
  for (int i = 0; i < 2 * kScoreWords; ++i) {
    const int word = i % kScoreWords;
    const int query = i / kScoreWords;
    if (own_head(query) >= kGroup) continue;
    const int slot =
        warp_index() * kPageTokens + word / 4 * 32 + value_slot(word * 8 + quad_lane() * 2);
    *reinterpret_cast<int*>(&shared.weights[own_head(query)][slot]) =
        query ? weights.pairs[word].y : weights.pairs[word].x;
  }
}

// Works out the warp's dimensions of the chunk's output, and leaves them in shared.results.
__device__ __forceinline__ void weigh_values(Shared& shared, const ValueWords& values,
                                             ChunkSoftmax& softmax, float2 second_factor,
                                             int tiles) {
  float4 output[kWarpWords] = {};
#pragma unroll
  for (int tile = 0; tile < kChunkTiles; ++tile) {
    if (tile >= tiles) break;
    if (tile % kSpanTiles == 0) {
      const float2 factor = tile ? second_factor : float2{0.f, 0.f};
      softmax.add(factor, shared.lane_sums[tile][lane_index()],
                  shared.lane_sums[tile + 1][lane_index()]);
      for (int word = 0; tile > 0 && word < kWarpWords; ++word) rescale(output[word], factor);
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int4 first = load_head_word(shared.weights, 0, tile * kPageTokens + half * 32);
      const int4 second = load_head_word(shared.weights, 1, tile * kPageTokens + half * 32);
#pragma unroll
      for (int word = 0; word < kWarpWords; ++word) {
        multiply_words(output[word], first, second, values[tile][half][word]);
      }
    }
  }
#pragma unroll
  for (int query = 0; query * 8 < kGroup; ++query) {
    const Softmax finished = softmax.finish(query);
    if (own_head(query) >= kGroup) continue;
    if (warp_index() == 0 && quad_lane() == 0) shared.results.softmaxes[own_head(query)] = finished;
#pragma unroll
    for (int i = 0; i < kWarpWords; ++i) {
      const int word = warp_index() * kWarpWords + i;
      if (word < kOutputWords) shared.results.store(own_head(query), word, output[i], query);
    }
  }
}

__device__ __forceinline__ void write_results(const Destination& destination,
                                              const Results<kGroup>& results, int row,
                                              int partial) {
  for (int first = warp_index() * 32; first < kGroup * kOutputWords; first += kChunkTiles * 32) {
    const bool live = first + lane_index() < kGroup * kOutputWords;
    const int head = live ? (first + lane_index()) / kOutputWords : 0;
    const int column = (first + lane_index()) % kOutputWords * 8;
    destination.write(row, partial, blockIdx.y * kGroup + head, column,
                      load_octet(&results.outputs[head][column]), results.softmaxes[head], live);
  }
}

extern "C" __global__ void __launch_bounds__(kChunkTiles * 32, kResidentBlocks)
    attention_decode(float* partial_outputs, Softmax* partial_softmaxes, int4* inputs,
                     char* const* page_table, int pages_per_slot, int page_offset, const float* qkv,
                     const float* parameters, const float2* angles, const Item* items,
                     const int* item_count, float epsilon, float scale) {
  static_assert(kGroup <= 16, "the query heads fit one mma");
  __shared__ Shared shared;
  const Cache cache = {page_table, pages_per_slot, page_offset};
  const float to_exponent = exponent_scale(scale);
  const int count = *item_count;
  let_next_kernel_start();
  if (blockIdx.x >= count) return;

  Item item = items[blockIdx.x];
  ChunkTiles chunk(cache, item);
  for (int partial = blockIdx.x; partial < count; partial += gridDim.x) {
    const int tiles = item.tiles();
    const bool has_tile = warp_index() < tiles;
    const CacheTile* tile = chunk[warp_index()];
    CacheTile* newest = chunk[tiles - 1];
    KeyWords keys = {};
    if (has_tile) {
#pragma unroll
      for (int i = 0; i < kScoreWords * kKeyGroups; ++i) {
        keys[i / kKeyGroups][i % kKeyGroups] =
            load_word(tile->keys.runs[i / kKeyGroups][i % kKeyGroups]);
      }
      if (kPrefetch & 1) prefetch_to_l2(&tile->values, sizeof(ValueTile));
    }
    const Rotation rotation(parameters, angles, item.position);
    const Item next = items[min(partial + static_cast<int>(gridDim.x), count - 1)];
    wait_for_previous_kernel();

    prepare_heads<kChunkTiles, kPaddedHead + kRowPadding>(
        shared.queries[0], item.last() < kChunkTiles * kPageTokens ? newest : nullptr,
        qkv + item.row * kQkvWidth, parameters, rotation, blockIdx.y, item.position, warp_index(),
        epsilon);
    const ChunkTiles next_chunk(cache, next);
    __syncthreads();

    float4 scores[kScoreWords] = {};
    float2 maximum = {kNoMaximum, kNoMaximum};
    if (has_tile) {
      score_tile(scores, shared, keys, tile->keys, item.last() - warp_index() * kPageTokens);
    }
    // The barrier keeps these loads after the keys' registers are free.
    __syncwarp();
    ValueWords values;
    load_values(values, chunk, tiles);
    if (has_tile) maximum = tile_maximum(scores, to_exponent);
    if (quad_lane() == 0) shared.maxima[warp_index()][quad_index()] = maximum;
    if (kPrefetch & 2) {
      const CacheTile* upcoming = next_chunk[warp_index()];
      if (partial + gridDim.x < count && warp_index() < next.tiles())
        prefetch_to_l2(&upcoming->keys, sizeof(KeyTile));
    }
    __syncthreads();

    ChunkSoftmax softmax;
    softmax.raise(shared.maxima[0][quad_index()], shared.maxima[1][quad_index()]);
    const float2 first_maximum = softmax.maximum;
    const float2 second_factor =
        softmax.raise(shared.maxima[2][quad_index()], shared.maxima[3][quad_index()]);
    float2 lane_sum = {0.f, 0.f};
    if (has_tile) {
      maximum = warp_index() < kSpanTiles ? first_maximum : softmax.maximum;
      const TileWeights weights = weigh_positions(scores, tile->keys, maximum, to_exponent);
      share_weights(shared, weights);
      lane_sum = weights.lane_sum;
    }
    shared.lane_sums[warp_index()][lane_index()] = lane_sum;
    __syncthreads();

    weigh_values(shared, values, softmax, second_factor, tiles);
    __syncthreads();
    write_results({partial_outputs, partial_softmaxes, inputs}, shared.results, item.row, partial);
    item = next;
    chunk = next_chunk;
  }
}
