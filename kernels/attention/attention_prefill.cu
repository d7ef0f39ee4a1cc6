// Tiled causal attention for runs of rows at consecutive positions. Each row is finished, or if
// `inputs` is null gives one partial, with all its chunks already folded; see Destination.
//   queries  [rows, kHeads, kPaddedHead] f16
// A thread block takes one item and one KV head. Its kWarps x 16 queries are the item's rows times
// that head's query heads. Every warp walks the spans that any row sees, in order. The two teams
// take turns at starting the exponentials, so that one's softmax overlaps the other's matrix
// products.
//
// There are registers for the outputs of one band only. So a wide head has a thread block for each
// band, blockIdx.y, and they all work out the same scores.
#include "attention_results.cuh"
#include "attention_staged.cuh"

constexpr int kFirstTurn = 1;  // a named barrier for each team

struct Item {
  int first_row;
  int rows;  // at most kWarps * 16 / kGroup
  int slot;
  int first_position;
  int first_partial;
};

struct Shared {
  QueryTile queries;
  Stage stages[kStages];
};

// The folded chunks of a lane's two queries.
struct Total {
  Softmax softmax[2] = {{kNoMaximum, 0.f}, {kNoMaximum, 0.f}};
  Output output = {};

  struct Folds {
    Fold first;
    Fold second;
  };

  // Folding a chunk in takes these two steps.
  __device__ __forceinline__ Folds fold_softmax(const ChunkSoftmax& chunk) {
    return {Fold(softmax[0], chunk.finish(0)), Fold(softmax[1], chunk.finish(1))};
  }

  __device__ __forceinline__ void fold_output(const Folds& folds, const Output& later) {
#pragma unroll
    for (int word = 0; word < kOutputWords; ++word) {
      float4& own = output[word];
      own = {folds.first(own.x, later[word].x), folds.first(own.y, later[word].y),
             folds.second(own.z, later[word].z), folds.second(own.w, later[word].w)};
#if WGMMA_ORDER
      pin(own);  // or the compiler puts this off until the tensor cores are idle
#endif
    }
  }
};

// Which row of the item, and which of the KV head's query heads, one of the warp's 16 queries is.
__device__ __forceinline__ int row_of(int query) { return (warp_index() * 16 + query) / kGroup; }
__device__ __forceinline__ int head_of(int query) {
  return blockIdx.x % kKvHeads * kGroup + (warp_index() * 16 + query) % kGroup;
}

__device__ __forceinline__ void copy_queries(QueryTile& tile, const Bits16* queries,
                                             const Item& item) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int query = half * 8 + quad_index();
    const size_t row = item.first_row + min(row_of(query), item.rows - 1);
    const int4* own =
        reinterpret_cast<const int4*>(queries + (row * kHeads + head_of(query)) * kPaddedHead);
#pragma unroll
    for (int group = 0; group < kBands * kKeyGroups; ++group) {
      Bits16* run = tile.runs[warp_index() * 2 + half][group];
      copy_async(reinterpret_cast<int4*>(run + in_run(quad_index(), quad_lane() * 8)),
                 own + group * 4 + quad_lane());
    }
  }
  commit_copies();
}

// Adds the bands from kBand on, and returns the stage of the last. It works on a copy of the
// scores: with one array for all bands, NVRTC keeps it in local memory.
template <int kBand>
__device__ __forceinline__ const Stage* add_bands(SpanScores& scores, Loads& loads,
                                                  const QueryTile& queries, int first_load,
                                                  int team) {
  loads.release(first_load + kBand - 1);
  const Stage* keys = &loads.wait(first_load + kBand);
  SpanScores sums;
#pragma unroll
  for (int word = 0; word < kSpanTiles * kScoreWords; ++word) sums[word] = scores[word];
  start_scores(sums, queries, *keys, kBand, team);
  loads.refill(first_load + kBand);
  finish_product(sums);
#pragma unroll
  for (int word = 0; word < kSpanTiles * kScoreWords; ++word) scores[word] = sums[word];
  if constexpr (kBand + 1 < kBands)
    keys = add_bands<kBand + 1>(scores, loads, queries, first_load, team);
  return keys;
}

// Adds a span to the chunk that `softmax` and `output` hold or, with kStartsChunk, first folds that
// chunk into the total. Whatever else there is to do is done while a product runs. A span that lies
// wholly in a query's future, or behind its window, adds nothing, exactly.
template <bool kStartsChunk>
__device__ __forceinline__ void attend_span(Total& total, ChunkSoftmax& softmax, Output& output,
                                            Loads& loads, const QueryTile& queries, int span,
                                            int2 positions, float to_exponent, int team) {
  const int first_load = kSpanLoads * span;
  const int value_load = first_load + kBands;
  const Stage* keys = &loads.wait(first_load);
  SpanScores scores;
  if constexpr (kStartsChunk) {
    const Total::Folds folds = total.fold_softmax(softmax);
    softmax = {};
    start_scores(scores, queries, *keys, 0, team);
    total.fold_output(folds, output);
  } else {
    start_scores(scores, queries, *keys, 0, team);
  }
  loads.refill(first_load);
  finish_product(scores);
  if constexpr (kBands > 1) keys = add_bands<1>(scores, loads, queries, first_load, team);

  float2 maxima[kSpanTiles];
#pragma unroll
  for (int tile = 0; tile < kSpanTiles; ++tile) {
    const int first = (span * kSpanTiles + tile) * kPageTokens;
    finish_scores(scores + tile * kScoreWords, keys->keys[tile],
                  {positions.x - first, positions.y - first});
  }
#pragma unroll
  for (int tile = 0; tile < kSpanTiles; ++tile) {
    maxima[tile] = tile_maximum(scores + tile * kScoreWords, to_exponent);
  }
  const float2 factor = softmax.raise(maxima[0], maxima[1]);
#pragma unroll
  for (int word = 0; !kStartsChunk && word < kOutputWords; ++word) rescale(output[word], factor);

  meet_at(kFirstTurn + team, kThreads);
  const Stage& values = loads.wait(value_load);
  TileWeights weights[kSpanTiles];
#pragma unroll
  for (int tile = 0; tile < kSpanTiles; ++tile) {
    weights[tile] = weigh_positions(scores + tile * kScoreWords, keys->keys[tile], softmax.maximum,
                                    to_exponent);
    start_values(output, weights[tile], values, tile, !kStartsChunk);
    if (tile == 0) pass_by(kFirstTurn + (team ^ 1), kThreads);
  }
  loads.release(value_load - 1);  // an int8 cache's ranges lie with the keys
  loads.refill(value_load);
  softmax.add(factor, weights[0].lane_sum, weights[1].lane_sum);
  finish_product(output);
  loads.release(value_load);
}

// Reuses the block's shared memory, for eight of each warp's queries at a time.
__device__ __forceinline__ void write_results(const Destination& destination, const Total& total,
                                              const Item& item) {
  static_assert(kWarps * sizeof(Results<8>) <= sizeof(Shared), "they fit");
  Results<8>& results = reinterpret_cast<Results<8>*>(aligned_shared())[warp_index()];
  __syncthreads();
#pragma unroll
  for (int half = 0; half < 2; ++half) {
#pragma unroll
    for (int word = 0; word < kOutputWords; ++word)
      results.store(quad_index(), word, total.output[word], half);
    if (quad_lane() == 0) results.softmaxes[quad_index()] = total.softmax[half];
    __syncwarp();
#pragma unroll
    for (int first = 0; first < 8 * kOutputWords; first += 32) {
      const int index = (first + lane_index()) / kOutputWords;
      const int column = (first + lane_index()) % kOutputWords * 8;
      const int row = row_of(half * 8 + index);
      destination.write(item.first_row + row, item.first_partial + row, head_of(half * 8 + index),
                        own_band() * kBandSize + column,
                        load_octet(&results.outputs[index % 8][column]),
                        results.softmaxes[index % 8], index < 8 && row < item.rows);
    }
    __syncwarp();
  }
}

extern "C" __global__ void __launch_bounds__(kThreads, 1)
    attention_prefill(float* partial_outputs, Softmax* partial_softmaxes, int4* inputs,
                      char* const* page_table, int pages_per_slot, int page_offset,
                      const Bits16* queries, const Item* items, const int* item_count, float scale,
                      const float* qkv, const float* parameters) {
  let_next_kernel_start();
  if (blockIdx.x / kKvHeads >= *item_count) return;
  Shared& shared = *reinterpret_cast<Shared*>(aligned_shared());
  const Item item = items[blockIdx.x / kKvHeads];
  const int pages = same_in_warp((item.first_position + item.rows - 1) / kPageTokens + 1);
  const int first_page =
      kWindow > 0 ? same_in_warp(max(window_start(item.first_position), 0) / kPageTokens) : 0;
  Loads loads(shared.stages, {page_table, pages_per_slot, page_offset}, item.slot,
              blockIdx.x % kKvHeads, first_page, pages);
  const int team = same_in_warp(warp_index() / kTeamWarps);
  const int first_position = item.first_position - loads.skipped_spans() * kSpanTiles * kPageTokens;
  const int2 positions = {first_position + row_of(quad_index()),
                          first_position + row_of(quad_index() + 8)};
  __syncthreads();
  wait_for_previous_kernel();

  copy_queries(shared.queries, queries, item);
  loads.start();
  wait_for_copies<0>();
  publish_queries();
  __syncthreads();
  if (team == 1) pass_by(kFirstTurn, kThreads);
  const float to_exponent = exponent_scale(scale);
  Total total;
  ChunkSoftmax softmax;
  Output output = {};
  // If the first span is the second of its chunk, it is a chunk by itself.
#pragma unroll 1
  for (int span = -(loads.skipped_spans() % 2); span < loads.spans(); span += 2) {
    const bool is_alone = kWindow > 0 && span < 0;
    attend_span<true>(total, softmax, output, loads, shared.queries, span + is_alone, positions,
                      to_exponent, team);
    if (!is_alone && span + 1 < loads.spans()) {
      attend_span<false>(total, softmax, output, loads, shared.queries, span + 1, positions,
                         to_exponent, team);
    }
  }
  total.fold_output(total.fold_softmax(softmax), output);
  write_results({partial_outputs, partial_softmaxes, inputs, qkv, parameters}, total, item);
}
