// Split-K attention for decode rows, with RoPE and the cache write of rope.cuh. Where a sequence
// has several, rope.cu has written them all, and this writes the same bits again. Each item of the
// work list is one chunk of one row, and gives one partial. `inputs` may be given only if no row
// has a second partial; see Destination.
//
// blockIdx.y is the KV head, whose query heads are the rows of each mma, and thread blocks take the
// items in turn. The four warps share the keys by position, a tile each, and load them straight
// into registers. They share the values by dimension, so that each output is summed over the chunk
// in the same order as in prefill, and copy them to shared memory. All of that starts before the
// wait for the previous kernel, so the row's own key and value are put in afterwards.
//
// The bands of a wide head take those registers, and that shared memory, one after the other. Only
// the first is loaded early, and the others are brought as far as L2.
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
  __device__ __forceinline__ bool has_passed(int tile) const {
    return behind_window((tile + 1) * kPageTokens, last());
  }
};

struct __align__(16) Shared {
  Bits16 queries[kGroup][kPaddedHead + kRowPadding];
  NewEntry new_entry;
  Bits16 weights[kGroup][kChunkTiles * kPageTokens + kRowPadding];
  float2 maxima[kChunkTiles][8];
  float2 lane_sums[kChunkTiles][32];
  Results<kGroup> results;
};

using KeyWords = CacheWord[kScoreWords][kKeyGroups];
constexpr int kHalves = 2 * kChunkTiles;  // of 32 positions
using WarpValues = CacheElement[kHalves][kWarpWords][kRunElements];

// The query head of a lane's first or second query.
__device__ __forceinline__ int own_head(int query) { return quad_index() + query * 8; }

// The lane's word of one of its queries' rows, from element `first` on. Spare queries are zero.
template <int kStride>
__device__ __forceinline__ int4 load_head_word(const Bits16 (&rows)[kGroup][kStride], int query,
                                               int first) {
  if (query * 8 >= kGroup) return {};
  return load_eight<int4>(rows[min(own_head(query), kGroup - 1)] + first, [](int k) { return k; });
}

// The tiles of an item's chunk. Those that the row does not see repeat the nearest that it does.
struct ChunkTiles {
  CacheTile* of_lane;

  __device__ __forceinline__ ChunkTiles(const Cache& cache, const Item& item) {
    int tile = min(lane_index() % kChunkTiles, item.tiles() - 1);
    if (kWindow > 0) tile = max(tile, window_start(item.last()) / kPageTokens);
    of_lane = cache.tile(item.slot, item.chunk * kChunkTiles + tile, blockIdx.y);
  }

  __device__ __forceinline__ CacheTile* operator[](int tile) const {
    const Bits64 address = __shfl_sync(kAllLanes, reinterpret_cast<Bits64>(of_lane), tile);
    return as_global(reinterpret_cast<CacheTile*>(address));
  }
};

// Runs that the row does not see at all are not read, here or in copy_values.
__device__ __forceinline__ void load_keys(KeyWords& keys, const KeyTile& tile, int last) {
#pragma unroll
  for (int i = 0; i < kScoreWords * kKeyGroups; ++i) {
    const int word = i / kKeyGroups;
    keys[word][i % kKeyGroups] = word * 8 <= last && !behind_window(word * 8 + 8, last)
                                     ? load_word(tile.runs[word][i % kKeyGroups])
                                     : CacheWord{};
  }
}

// Loads the first band of the warp's keys.
__device__ __forceinline__ void start_keys(KeyWords& keys, const ChunkTiles& chunk,
                                           const Item& item) {
  const CacheTile* tile = chunk[warp_index()];
  load_keys(keys, tile->keys[0], item.last() - warp_index() * kPageTokens);
  if (item.has_passed(warp_index())) return;
  for (int band = 1; band < kBands && warp_index() < item.tiles(); ++band) {
    prefetch_to_l2(tile->keys + band, sizeof(KeyTile));
    prefetch_to_l2(tile->values + band, sizeof(ValueTile));
  }
}

// `keys` may have been loaded before the row's own key, at position `last`, was written.
__device__ __forceinline__ void score_band(float4* scores, const Shared& shared, KeyWords& keys,
                                           int band, int last) {
  const int first = band * kBandSize;
#pragma unroll
  for (int i = 0; i < kScoreWords * kKeyGroups; ++i) {
    const int word = i / kKeyGroups;
    if (word * 8 + quad_index() == last)
      keys[word][i % kKeyGroups] = load_eight<CacheWord>(
          shared.new_entry.key + first + i % kKeyGroups * 32, [](int k) { return k; });
  }
  multiply_keys(
      scores, band,
      [&](int query, int group) {
        return load_head_word(shared.queries, query, first + group * 32);
      },
      [&](int word, int group) { return keys[word][group]; });
}

// `keys` hold the tile's first band.
__device__ __forceinline__ void score_tile(float4* scores, const Shared& shared, KeyWords& keys,
                                           const CacheTile& tile, int last) {
#pragma unroll
  for (int band = 0; band < kBands; ++band) {
    if (band > 0) load_keys(keys, tile.keys[band], last);
    score_band(scores, shared, keys, band, last);
  }
  finish_scores(scores, tile.keys[kBands - 1], {last, last});
}

// Where an element of a run lies in WarpValues. In wgmma's order, the loads of rows 0 and 2 would
// meet in the same banks, so every other pair of rows swaps its halves.
__device__ __forceinline__ int spread(int element) {
  return WGMMA_ORDER ? element ^ element / 64 % 2 * 16 : element;
}

__device__ __forceinline__ void copy_values(WarpValues& values, const ChunkTiles& chunk, int band,
                                            int last) {
  constexpr int kWordElements = 16 / sizeof(CacheElement);
  const int first = warp_index() * kWarpWords * kRunElements + lane_index() * kWordElements;
  CacheElement* own = as_shared(&values[0][0][0] + spread(lane_index() * kWordElements));
#pragma unroll
  for (int half = 0; half < kHalves; ++half) {
    const CacheElement* source = &chunk[half / 2]->values[band].runs[half % 2][0][0] + first;
    if (half * 32 > last) break;
    if (behind_window(half * 32 + 32, last)) continue;
#pragma unroll
    for (int done = 0; done < kWarpWords * kRunElements; done += 32 * kWordElements) {
      const bool is_own = done + lane_index() * kWordElements < kWarpWords * kRunElements;
      copy_async(reinterpret_cast<int4*>(own + half * kWarpWords * kRunElements + done),
                 reinterpret_cast<const int4*>(source + done),
                 is_own && first + done < kOutputWords * kRunElements);
    }
  }
  commit_copies();
}

// Waits for the warp's copies, and puts the row's own value among them if it is in this chunk.
__device__ __forceinline__ void complete_values(WarpValues& values, const NewEntry& entry, int band,
                                                int last) {
  static_assert(kWarpWords * 8 <= 32, "a lane for each of the warp's dimensions");
  wait_for_copies<0>();
  __syncwarp();
  const int dimension = warp_index() * kWarpWords * 8 + lane_index();
  if (last < kHalves * 32 && lane_index() < kWarpWords * 8 && dimension < kBandSize) {
    values[last / 32][lane_index() / 8][spread(in_run(lane_index() % 8, value_slot(last)))] =
        entry.value[band * kBandSize + dimension];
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

// Works out the warp's dimensions of a band of the output, and leaves them in shared.results.
__device__ __forceinline__ void weigh_values(Shared& shared, const WarpValues& values,
                                             ChunkSoftmax softmax, float2 second_factor, int last) {
  float4 output[kWarpWords] = {};
#pragma unroll
  for (int half = 0; half < kHalves; ++half) {
    if (half * 32 > last) break;
    if (half % (2 * kSpanTiles) == 0) {
      const float2 factor = half ? second_factor : float2{0.f, 0.f};
      softmax.add(factor, shared.lane_sums[half / 2][lane_index()],
                  shared.lane_sums[half / 2 + 1][lane_index()]);
      for (int word = 0; half > 0 && word < kWarpWords; ++word) rescale(output[word], factor);
    }
    if (behind_window(half * 32 + 32, last)) continue;
    const int4 first = load_head_word(shared.weights, 0, half * 32);
    const int4 second = load_head_word(shared.weights, 1, half * 32);
#pragma unroll
    for (int word = 0; word < kWarpWords; ++word) {
      const auto place = [](int k) { return spread(in_run(quad_index(), k)); };
      multiply_words(output[word], first, second, load_eight<CacheWord>(values[half][word], place));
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
                                              const Results<kGroup>& results, int row, int partial,
                                              int band) {
  for (int first = warp_index() * 32; first < kGroup * kOutputWords; first += kChunkTiles * 32) {
    const bool live = first + lane_index() < kGroup * kOutputWords;
    const int head = live ? (first + lane_index()) / kOutputWords : 0;
    const int column = (first + lane_index()) % kOutputWords * 8;
    destination.write(row, partial, blockIdx.y * kGroup + head, band * kBandSize + column,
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
  WarpValues& values = reinterpret_cast<WarpValues*>(dynamic_shared())[warp_index()];
  const Cache cache = {page_table, pages_per_slot, page_offset};
  const float to_exponent = exponent_scale(scale);
  const int count = *item_count;
  let_next_kernel_start();
  if (blockIdx.x >= count) return;

  Item item = items[blockIdx.x];
  ChunkTiles chunk(cache, item);
  KeyWords keys;
  start_keys(keys, chunk, item);
  copy_values(values, chunk, 0, item.last());
  // These and the biases are read only after the wait.
  if (kSinks && blockIdx.x + blockIdx.y + warp_index() == 0) {
    prefetch_to_l2(parameters + kFirstSink,
                   (kSinkCount + kQkvBias * (kColumns + 2 * kKvHeads * kHeadSize)) / 4 * 16);
  }
  for (int partial = blockIdx.x; partial < count; partial += gridDim.x) {
    const bool has_tile = warp_index() < item.tiles() && !item.has_passed(warp_index());
    const CacheTile& tile = *chunk[warp_index()];
    CacheTile* newest = chunk[item.tiles() - 1];
    const Rotation rotation(parameters, angles, item.position);
    const bool has_next = partial + gridDim.x < count;
    const Item next = items[has_next ? partial + gridDim.x : partial];
    wait_for_previous_kernel();

    prepare_heads<kChunkTiles, kPaddedHead + kRowPadding>(
        shared.queries[0], &shared.new_entry, item.last() < kHalves * 32 ? newest : nullptr,
        qkv + item.row * kQkvWidth, parameters, rotation, blockIdx.y, item.position, warp_index(),
        epsilon);
    const ChunkTiles next_chunk(cache, next);
    __syncthreads();

    float4 scores[kScoreWords] = {};
    float2 maximum = {kNoMaximum, kNoMaximum};
    if (has_tile) {
      score_tile(scores, shared, keys, tile, item.last() - warp_index() * kPageTokens);
      maximum = tile_maximum(scores, to_exponent);
    }
    if (quad_lane() == 0) shared.maxima[warp_index()][quad_index()] = maximum;
    // The next item's keys and values start to load as soon as there is room for them.
    if (has_next) start_keys(keys, next_chunk, next);
    __syncthreads();

    ChunkSoftmax softmax;
    softmax.raise(shared.maxima[0][quad_index()], shared.maxima[1][quad_index()]);
    const float2 first_maximum = softmax.maximum;
    const float2 second_factor =
        softmax.raise(shared.maxima[2][quad_index()], shared.maxima[3][quad_index()]);
    float2 lane_sum = {0.f, 0.f};
    if (has_tile) {
      maximum = warp_index() < kSpanTiles ? first_maximum : softmax.maximum;
      const TileWeights weights =
          weigh_positions(scores, tile.keys[kBands - 1], maximum, to_exponent);
      share_weights(shared, weights);
      lane_sum = weights.lane_sum;
    }
    shared.lane_sums[warp_index()][lane_index()] = lane_sum;

#pragma unroll
    for (int band = 0; band < kBands; ++band) {
      complete_values(values, shared.new_entry, band, item.last());
      __syncthreads();
      weigh_values(shared, values, softmax, second_factor, item.last());
      __syncthreads();
      if (band + 1 < kBands) {
        copy_values(values, chunk, band + 1, item.last());
      } else if (has_next) {
        copy_values(values, next_chunk, 0, next.last());
      }
      write_results({partial_outputs, partial_softmaxes, inputs, qkv, parameters}, shared.results,
                    item.row, partial, band);
    }
    item = next;
    chunk = next_chunk;
  }
}
