// Split-K attention for decode rows, with RoPE and the cache write of rope.cuh. Where a sequence
// has several, rope.cu has written them all, and this writes the same bits again. Each item of the
// work list is one chunk of one row, and gives one partial. `inputs` may be given only if no row
// has a second partial; see Destination.
//
// blockIdx.y is the KV head, whose query heads are the rows of each mma, and thread blocks take the
// items in turn. The warps have two roles, and all meet once for each item:
//   four attend   They share the keys by position, a tile each. They share the values by dimension,
//                 so that each output is summed in the same order as in prefill.
//   four prepare  They meanwhile work out the next item's queries, and its row's key and value.
// The cache is loaded ahead of that, even before the wait for the previous kernel, so the row's own
// key and value are put in afterwards.
#include "attention_results.cuh"
#include "decode_loads.cuh"
#include "rope.cuh"

constexpr int kPreparingWarps = 4;
constexpr int kAttendingThreads = kChunkTiles * 32;
constexpr int kThreads = kAttendingThreads + kPreparingWarps * 32;
constexpr int kWarpWords = (kOutputWords + kChunkTiles - 1) / kChunkTiles;
constexpr int kRowPadding = WGMMA_ORDER ? 8 : 32;  // spreads the query heads over the banks

enum NamedBarrier { kAllWarps = 1, kAttendingWarps };

// What the preparing warps hand over. The results later take the place of the queries.
struct __align__(16) Prepared {
  union {
    Bits16 queries[kGroup][kPaddedHead + kRowPadding];
    Results<kGroup> results;
  };
  NewEntry new_entry;
  CacheTile* newest;  // the tile of the row's own position
};

struct Shared {
  Stage stages[kStages];
  Prepared prepared[2];
  Bits16 weights[kGroup][kChunkTokens + kRowPadding];
  float2 maxima[kChunkTiles][8];
  float2 lane_sums[kChunkTiles][32];
  Barrier full[kStages];
};

static_assert(sizeof(Shared) <= kSharedBytes, "the size that the host assumes");

// A thread block's share of the work list.
struct Work {
  const Item* items;
  int count;

  __device__ __forceinline__ bool has(int turn) const { return partial(turn) < count; }
  __device__ __forceinline__ int partial(int turn) const { return blockIdx.x + turn * gridDim.x; }
  // Past the end, it gives some item that exists.
  __device__ __forceinline__ Item item(int turn) const {
    return items[min(partial(turn), count - 1)];
  }
};

// The query head of a lane's first or second query.
__device__ __forceinline__ int own_head(int query) { return quad_index() + query * 8; }

// Spares the work on second queries where there are none.
__device__ __forceinline__ float2 of_real_queries(float2 pair) {
  return {pair.x, kGroup > 8 ? pair.y : 0.f};
}

// 32 elements of each query head's row, from `first` on. Spare queries repeat the last head.
template <int kStride>
__device__ __forceinline__ Fragments load_heads(const Bits16 (&rows)[kGroup][kStride], int first) {
#if WGMMA_ORDER
  const Bits16* own = rows[min(lane_index() % 16, kGroup - 1)] + first + lane_index() / 16 * 8;
  return {{load_matrices(own), load_matrices(own + 16)}};
#else
  const auto word = [&](int query) {
    return reinterpret_cast<const int4*>(rows[min(own_head(query), kGroup - 1)] +
                                         first)[quad_lane()];
  };
  return Fragments::of(word(0), word(1));
#endif
}

// These two put one band of the row's own key or value in its tile, at position `last`.
__device__ __forceinline__ void put_key(StagedTile& tile, const NewEntry& entry, int band,
                                        unsigned last) {
#pragma unroll
  for (int group = 0; group < kKeyGroups; ++group) {
    tile.keys[last / 8][group][in_run(last % 8, lane_index())] =
        entry.key[band * kBandSize + group * 32 + lane_index()];
  }
  publish_to_copies();
  __syncwarp();
}

__device__ __forceinline__ void put_value(StagedTile& tile, const NewEntry& entry, int band,
                                          unsigned last) {
#pragma unroll
  for (int first = 0; first < kBandSize; first += 32) {
    const int dimension = first + lane_index();
    if (dimension >= kBandSize) break;
    tile.values[last / 32][dimension / 8][in_run(dimension % 8, value_slot(last))] =
        entry.value[band * kBandSize + dimension];
  }
  publish_to_copies();
}

// Copies that value on to the cache, by all attending warps. Each element takes the whole sector of
// 32 bytes around it, as the memory is slow to write part of one. Its neighbours are up to date:
// any of this step were written by rope.cu, which ended before this kernel began.
__device__ __forceinline__ void store_value(ValueTile& cached, const StagedTile& tile,
                                            unsigned last) {
  constexpr int kSectorElements = 32 / sizeof(CacheElement);
#pragma unroll
  for (int first = 0; first < 2 * kBandSize; first += kAttendingThreads) {
    const int dimension = (first + threadIdx.x) / 2;
    if (dimension >= kBandSize) break;
    const int sector = in_run(dimension % 8, value_slot(last)) / kSectorElements;
    const int word = sector * 2 + threadIdx.x % 2;
    reinterpret_cast<int4*>(cached.runs[last / 32][dimension / 8])[word] =
        reinterpret_cast<const int4*>(tile.values[last / 32][dimension / 8])[word];
  }
}

// Adds one band's share to the scores of a tile. Those of runs that were not loaded are masked
// later.
__device__ __forceinline__ void score_band(float4* scores, const Prepared& prepared,
                                           const StagedTile& tile, int band) {
  multiply_keys(
      scores, band,
      [&](int group) { return load_heads(prepared.queries, band * kBandSize + group * 32); },
      [&](int word, int group) { return load_word(tile.keys[word][group]); });
}

__device__ __forceinline__ void share_weights(Shared& shared, const TileWeights& weights,
                                              int warp) {
#pragma unroll
  for (int i = 0; i < 2 * kScoreWords; ++i) {
    const int word = i % kScoreWords;
    const int query = i / kScoreWords;
    if (own_head(query) >= kGroup) continue;
    const int slot = warp * kPageTokens + word / 4 * 32 + value_slot(word * 8 + quad_lane() * 2);
    *reinterpret_cast<int*>(&shared.weights[own_head(query)][slot]) =
        query ? weights.pairs[word].y : weights.pairs[word].x;
  }
}

// The chunk's softmax before its sums, and the factor for the first span's output.
struct Maxima {
  ChunkSoftmax softmax;
  float2 second_factor;
};

// Turns the warps' scores into weights and their sums, in shared memory.
__device__ __forceinline__ Maxima weigh_chunk(Shared& shared, float4* scores, const WarpTile& tile,
                                              float to_exponent, int warp) {
  float2 maximum = {kNoMaximum, kNoMaximum};
  if (tile.is_seen()) {
    finish_scores(scores, tile.cache->keys[kBands - 1], {tile.last, tile.last});
    maximum = greatest_exponents<1>(scores, to_exponent);
  }
  if (quad_lane() == 0) shared.maxima[warp][quad_index()] = of_real_queries(maximum);
  meet_at(kAttendingWarps, kAttendingThreads);

  ChunkSoftmax softmax;
  softmax.raise(greater(shared.maxima[0][quad_index()], shared.maxima[1][quad_index()]));
  const float2 first_maximum = softmax.maximum;
  const float2 second_factor =
      softmax.raise(greater(shared.maxima[2][quad_index()], shared.maxima[3][quad_index()]));
  float2 lane_sum = {0.f, 0.f};
  if (tile.is_seen()) {
    maximum = warp < kSpanTiles ? first_maximum : softmax.maximum;
    const TileWeights weights =
        weigh_positions(scores, tile.cache->keys[kBands - 1], maximum, to_exponent);
    share_weights(shared, weights, warp);
    lane_sum = weights.lane_sum;
  }
  shared.lane_sums[warp][lane_index()] = of_real_queries(lane_sum);
  return {softmax, second_factor};
}

// The weights of 32 positions, and the warp's dimensions of their values.
struct HalfTile {
  Fragments weights;
  CacheWord values[kWarpWords];

  __device__ __forceinline__ HalfTile(const Shared& shared, const Stage& stage, int half, int warp)
      : weights(load_heads(shared.weights, half * 32)) {
#pragma unroll
    for (int i = 0; i < kWarpWords; ++i) {
      const int word = min(warp * kWarpWords + i, kOutputWords - 1);
      values[i] = load_word(stage[half / 2].values[half % 2][word]);
    }
  }
};

// Works out the warp's dimensions of a band of the output. Each half tile is read a step early,
// whether it will be needed or not.
__device__ __forceinline__ void weigh_values(Results<kGroup>& results, const Shared& shared,
                                             const Stage& stage, Maxima maxima, int last,
                                             int warp) {
  constexpr int kHalves = kChunkTokens / 32;
  float4 output[kWarpWords] = {};
  HalfTile next(shared, stage, 0, warp);
#pragma unroll
  for (int half = 0; half < kHalves; ++half) {
    if (half * 32 > last) break;
    const HalfTile own = next;
    if (half + 1 < kHalves) next = HalfTile(shared, stage, half + 1, warp);
    if (half % (2 * kSpanTiles) == 0) {
      const float2 factor = half ? maxima.second_factor : float2{0.f, 0.f};
      maxima.softmax.add(factor, shared.lane_sums[half / 2][lane_index()],
                         shared.lane_sums[half / 2 + 1][lane_index()]);
      for (int word = 0; half > 0 && word < kWarpWords; ++word) rescale(output[word], factor);
    }
    if (behind_window(half * 32 + 32, last)) continue;
#pragma unroll
    for (int i = 0; i < kWarpWords; ++i) multiply_word(output[i], own.weights, own.values[i]);
  }
#pragma unroll
  for (int query = 0; query * 8 < kGroup; ++query) {
    const Softmax finished = maxima.softmax.finish(query);
    if (own_head(query) >= kGroup) continue;
    if (warp == 0 && quad_lane() == 0) results.softmaxes[own_head(query)] = finished;
#pragma unroll
    for (int i = 0; i < kWarpWords; ++i) {
      const int word = warp * kWarpWords + i;
      if (word < kOutputWords) results.store(own_head(query), word, output[i], query);
    }
  }
}

__device__ __forceinline__ void write_results(const Destination& destination,
                                              const Results<kGroup>& results, int row, int partial,
                                              int band, int warp) {
#pragma unroll 1
  for (int first = warp * 32; first < kGroup * kOutputWords; first += kAttendingThreads) {
    const bool live = first + lane_index() < kGroup * kOutputWords;
    const int head = live ? (first + lane_index()) / kOutputWords : 0;
    const int column = (first + lane_index()) % kOutputWords * 8;
    destination.write(row, partial, blockIdx.y * kGroup + head, band * kBandSize + column,
                      load_octet(&results.outputs[head][column]), results.softmaxes[head], live);
  }
}

// So that nothing waits for them, items are read two turns early, and the page table one.
__device__ __forceinline__ void attend_items(Shared& shared, Loads& loads, const Work& work,
                                             const Cache& cache, const Destination& destination,
                                             float to_exponent, int warp) {
  Item next_item = work.item(1);
  WarpTile tile(cache, work.item(0), warp, true);
  loads.start(tile);
#pragma unroll 1
  for (int turn = 0; work.has(turn); ++turn) {
    const WarpTile next(cache, next_item, warp, work.has(turn + 1));
    next_item = work.item(turn + 2);
    Prepared& prepared = shared.prepared[turn % 2];
    wait_for_previous_kernel();
    meet_at(kAllWarps, kThreads);

    float4 scores[kScoreWords] = {};
#pragma unroll 1
    for (int band = 0; band < kBands; ++band) {
      StagedTile& keys = loads.wait()[warp];
      if (tile.holds_row()) put_key(keys, prepared.new_entry, band, tile.last);
      if (tile.is_seen()) score_band(scores, prepared, keys, band);
      __syncwarp();
      loads.release(band, tile, next);
    }
    const Maxima maxima = weigh_chunk(shared, scores, tile, to_exponent, warp);
#pragma unroll 1
    for (int band = 0; band < kBands; ++band) {
      Stage& values = loads.wait();
      if (tile.holds_row()) put_value(values[warp], prepared.new_entry, band, tile.last);
      meet_at(kAttendingWarps, kAttendingThreads);
      const unsigned last = tile.last + warp * kPageTokens;
      if (last < kChunkTokens) {
        store_value(as_global(prepared.newest)->values[band], values[last / kPageTokens],
                    last % kPageTokens);
      }
      weigh_values(prepared.results, shared, values, maxima, last, warp);
      meet_at(kAttendingWarps, kAttendingThreads);
      loads.release(kBands + band, tile, next);
      write_results(destination, prepared.results, tile.row, work.partial(turn), band, warp);
    }
    tile = next;
  }
}

__device__ __forceinline__ void prepare_items(Shared& shared, const Work& work, const Cache& cache,
                                              const QkvValue* qkv, const float* parameters,
                                              const float2* angles, float epsilon, int warp) {
  // The sinks and the biases are read only after the wait.
  if (kSinks && blockIdx.x + blockIdx.y + warp == 0) {
    prefetch_to_l2(parameters + kFirstSink,
                   (kSinkCount + kQkvBias * (kColumns + 2 * kKvHeads * kHeadSize)) / 4 * 16);
  }
  Item item = work.item(0);
#pragma unroll 1
  for (int turn = 0; work.has(turn); ++turn) {
    const Item next = work.item(turn + 1);
    CacheTile* newest = cache.tile(item.slot, item.position / kPageTokens, blockIdx.y);
    const Rotation rotation(parameters, angles, item.position);
    Prepared& prepared = shared.prepared[turn % 2];
    if (warp + lane_index() == 0) prepared.newest = newest;
    wait_for_previous_kernel();
    prepare_heads<kPreparingWarps, kPaddedHead + kRowPadding>(
        prepared.queries[0], &prepared.new_entry, item.last() < kChunkTokens ? newest : nullptr,
        qkv + item.row * kQkvWidth, parameters, rotation, blockIdx.y, item.position, warp, epsilon);
    meet_at(kAllWarps, kThreads);
    item = next;
  }
}

extern "C" __global__ void __launch_bounds__(kThreads, kResidentBlocks)
    attention_decode(float* partial_outputs, Softmax* partial_softmaxes, int4* inputs,
                     char* const* page_table, int pages_per_slot, int page_offset,
                     const QkvValue* qkv, const float* parameters, const float2* angles,
                     const Item* items, const int* item_count, float epsilon, float scale) {
  static_assert(kGroup <= 16, "the query heads fit one mma");
  Shared& shared = *reinterpret_cast<Shared*>(aligned_shared());
  const Cache cache = {page_table, pages_per_slot, page_offset};
  const Work work = {items, *item_count};
  let_next_kernel_start();
  if (!work.has(0)) return;
  const unsigned warp = same_in_warp(warp_index());
  Loads loads(shared.stages, shared.full, warp % kChunkTiles);
  __syncthreads();
  if (warp < kChunkTiles) {
    const Destination destination = {partial_outputs, partial_softmaxes, inputs, qkv, parameters};
    attend_items(shared, loads, work, cache, destination, exponent_scale(scale), warp);
  } else {
    prepare_items(shared, work, cache, qkv, parameters, angles, epsilon,
                  (warp - kChunkTiles) % kPreparingWarps);
  }
}
