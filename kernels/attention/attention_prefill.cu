// Tiled causal attention for runs of rows at consecutive positions. Each row is finished, or if
// `inputs` is null gives one partial, with all its chunks already folded; see Destination.
//   queries  [rows, kHeads, kPaddedHead] f16
// An item and a KV head go to one thread block or, if PAIRED, to two that read the cache once for
// both. The queries are the item's rows times that head's query heads, 16 to a warp. Every warp
// walks the spans that any row sees, in order. A block's two teams take turns at starting the
// exponentials, so that one's softmax overlaps the other's matrix products.
//
// There are registers for the outputs of one band only. So a wide head has a thread block for each
// band, blockIdx.y, and they all work out the same scores.
#include "attention_results.cuh"
#include "attention_staged.cuh"

constexpr int kFirstTurn = 1;  // a named barrier for each team

struct Item {
  int first_row;
  int rows;  // at most kItemBlocks * kWarps * 16 / kGroup
  int slot;
  int first_position;
  int first_partial;
};

struct Shared {
  QueryTile queries;
  Stage stages[kStages];
};

// The chunk so far, of a lane's two queries.
struct Chunk {
  ChunkSoftmax softmax;
  Output output;
};

// The chunks before it.
struct Total {
  Softmax softmax[2] = {{kNoMaximum, 0.f}, {kNoMaximum, 0.f}};
  Output output = {};

  __device__ __forceinline__ void fold_in(const Chunk& chunk) {
    const Fold first(softmax[0], chunk.softmax.finish(0));
    const Fold second(softmax[1], chunk.softmax.finish(1));
#pragma unroll
    for (int word = 0; word < kOutputWords; ++word) {
      float4& own = output[word];
      const float4& later = chunk.output[word];
      own = {first(own.x, later.x), first(own.y, later.y), second(own.z, later.z),
             second(own.w, later.w)};
#if WGMMA_ORDER
      pin(own);  // or the compiler puts this off until the tensor cores are idle
#endif
    }
  }
};

struct WarpQueries {
  const QueryTile* tile;
  int team;
  int2 positions;  // of the lane's two
  float to_exponent;
};

__device__ __forceinline__ int item_index() { return blockIdx.x / kItemBlocks / kKvHeads; }
__device__ __forceinline__ int own_kv_head() { return blockIdx.x / kItemBlocks % kKvHeads; }

// The number of the warp's first query, among those of its item and KV head.
__device__ __forceinline__ int first_query() {
  return (blockIdx.x % kItemBlocks * kWarps + warp_index()) * 16;
}

// Which row of the item, and which of the KV head's query heads, one of the warp's 16 queries is.
__device__ __forceinline__ int row_of(int query) { return (first_query() + query) / kGroup; }
__device__ __forceinline__ int head_of(int query) {
  return own_kv_head() * kGroup + (first_query() + query) % kGroup;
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

// What comes before a span. Ending that is part of scoring the span.
enum Previous { kNoSpan, kSpanOfThisChunk, kEndOfChunk };

// Whether a span's scores start right behind the product of the previous span's values, so that the
// tensor cores go straight on. It takes stages and registers that a wide head does not leave.
constexpr bool kChainsProducts = PAIRED && Loads::kLag > 1;

template <Previous kPrevious>
__device__ __forceinline__ void end_span(Chunk& chunk, Total& total, Loads& loads, int value_load) {
  if (kPrevious == kNoSpan) return;
  finish_product<(kChainsProducts ? 1 : 0)>(chunk.output);
  loads.release(value_load);
  if (kPrevious != kEndOfChunk) return;
  total.fold_in(chunk);
  chunk.softmax = {};
}

// Ends the previous span, and works out this one's scores. Returns the stage of its last band of
// keys.
template <Previous kPrevious>
__device__ __forceinline__ const Stage* score_span(SpanScores& scores, Chunk& chunk, Total& total,
                                                   Loads& loads, const WarpQueries& queries,
                                                   int span) {
  const int first_load = kSpanLoads * span;
  if (!kChainsProducts) {
    loads.refill(first_load - 1);
    end_span<kPrevious>(chunk, total, loads, first_load - 1);
  }
  const Stage* keys = &loads.wait(first_load);
  start_scores(scores, *queries.tile, *keys, 0, queries.team);
  if (kChainsProducts) loads.refill(first_load - 1);
  loads.refill(first_load);
  if (kChainsProducts) end_span<kPrevious>(chunk, total, loads, first_load - 1);
  finish_product(scores);
#pragma unroll
  for (int band = 1; band < kBands; ++band) {
    loads.release(first_load + band - 1);
    keys = &loads.wait(first_load + band);
    start_scores(scores, *queries.tile, *keys, band, queries.team);
    loads.refill(first_load + band);
    finish_product(scores);
  }
  return keys;
}

// Masks the scores. In most spans every query sees every position, so there is nothing to do.
__device__ __forceinline__ void finish_span_scores(SpanScores& scores, const Stage& keys,
                                                   int2 positions, int span) {
  constexpr int kSpanTokens = kSpanTiles * kPageTokens;
  const int2 last = {positions.x - span * kSpanTokens, positions.y - span * kSpanTokens};
  const bool sees_all = last.x >= kSpanTokens - 1 && !behind_window(1, last.y);
  if (!INT8_CACHE && !__any_sync(kAllLanes, !sees_all)) return;
#pragma unroll
  for (int tile = 0; tile < kSpanTiles; ++tile) {
    const int first = tile * kPageTokens;
    finish_scores(scores + tile * kScoreWords, keys.keys[tile], {last.x - first, last.y - first});
  }
}

// Turns a span's scores into weights, and starts adding its values to the chunk. A span that lies
// wholly in a query's future, or behind its window, adds nothing, exactly.
template <bool kStartsChunk>
__device__ __forceinline__ void weigh_span(Chunk& chunk, SpanScores& scores, const Stage& keys,
                                           Loads& loads, const WarpQueries& queries, int span) {
  finish_span_scores(scores, keys, queries.positions, span);
  const float2 factor =
      chunk.softmax.raise(greatest_exponents<kSpanTiles>(scores, queries.to_exponent));
  if (!kStartsChunk && __any_sync(kAllLanes, factor.x != 1.f || factor.y != 1.f)) {
#pragma unroll
    for (int word = 0; word < kOutputWords; ++word) rescale(chunk.output[word], factor);
  }

  meet_at(kFirstTurn + queries.team, kThreads);
  const int value_load = kSpanLoads * span + kBands;
  const Stage& values = loads.wait(value_load);
  TileWeights weights[kSpanTiles];
#pragma unroll
  for (int tile = 0; tile < kSpanTiles; ++tile) {
    weights[tile] = weigh_positions(scores + tile * kScoreWords, keys.keys[tile],
                                    chunk.softmax.maximum, queries.to_exponent);
    start_values(chunk.output, weights[tile], values, tile, !kStartsChunk);
    if (tile == 0) pass_by(kFirstTurn + (queries.team ^ 1), kThreads);
  }
  loads.release(value_load - 1);  // an int8 cache's ranges lie with the keys
  chunk.softmax.add(factor, weights[0].lane_sum, weights[1].lane_sum);
}

// Each way out of the loop below waits for itself. With one wait after it, the compiler would run
// every product on its own.
__device__ __forceinline__ bool finishes(Chunk& chunk, const Loads& loads, int next_span) {
  if (next_span < loads.spans()) return false;
  finish_product(chunk.output);
  return true;
}

__device__ __forceinline__ void attend_spans(Total& total, Loads& loads,
                                             const WarpQueries& queries) {
  Chunk chunk;
  SpanScores scores;
  const Stage* keys = score_span<kNoSpan>(scores, chunk, total, loads, queries, 0);
#pragma unroll 1
  for (int span = 0;;) {
    weigh_span<true>(chunk, scores, *keys, loads, queries, span);
    if (finishes(chunk, loads, ++span)) break;
    // If the first span is the second of its chunk, it is a chunk by itself.
    if (kWindow == 0 || (loads.skipped_spans() + span) % 2) {
      keys = score_span<kSpanOfThisChunk>(scores, chunk, total, loads, queries, span);
      weigh_span<false>(chunk, scores, *keys, loads, queries, span);
      if (finishes(chunk, loads, ++span)) break;
    }
    keys = score_span<kEndOfChunk>(scores, chunk, total, loads, queries, span);
  }
  total.fold_in(chunk);
}

// Puts the quad's first or second query at `index`.
template <int kQueries>
__device__ __forceinline__ void stage_query(Results<kQueries>& results, int index,
                                            const Total& total, int half) {
#pragma unroll
  for (int word = 0; word < kOutputWords; ++word)
    results.store(index, word, total.output[word], half);
  if (quad_lane() == 0) results.softmaxes[index] = total.softmax[half];
}

// Passes through the block's shared memory, for eight of each warp's queries at a time.
__device__ __forceinline__ void write_results(const Destination& destination, const Total& total,
                                              const Item& item) {
  static_assert(kWarps * sizeof(Results<8>) <= sizeof(Shared), "they fit");
  Results<8>& results = reinterpret_cast<Results<8>*>(aligned_shared())[warp_index()];
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    stage_query(results, quad_index(), total, half);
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

// The same for all 16 queries at once, if each is one block of the format; see store_halves.
template <class Format>
__device__ __forceinline__ void round_results(const Destination& destination, const Total& total,
                                              const Item& item) {
  Results<16>& results = reinterpret_cast<Results<16>*>(aligned_shared())[warp_index()];
#pragma unroll
  for (int half = 0; half < 2; ++half) stage_query(results, half * 8 + quad_index(), total, half);
  __syncwarp();
  const int query = lane_index() % 16;
  const int row = item.first_row + row_of(query);
  const bool live = row_of(query) < item.rows;
  Octet octets[Format::kHalfOctets];
#pragma unroll
  for (int i = 0; i < Format::kHalfOctets; ++i) {
    const int column = (lane_index() / 16 * Format::kHalfOctets + i) * 8;
    octets[i] = destination.finish(row, head_of(query), own_band() * kBandSize + column,
                                   load_octet(&results.outputs[query][column]),
                                   results.softmaxes[query], live);
  }
  Format::store_halves(input_row<Format, kInputSlices>(destination.inputs, row), kInputSlices,
                       head_of(query) * kHeadSize + own_band() * kBandSize, octets, live);
}

template <class Format>
__device__ __forceinline__ void finish_item(const Destination& destination, const Total& total,
                                            const Item& item) {
  __syncthreads();
  constexpr bool kAllFit = kWarps * sizeof(Results<16>) <= sizeof(Shared);
  if constexpr (Format::kBlockColumns == 128 && kBandSize == 128 && kAllFit) {
    if (destination.inputs) return round_results<Format>(destination, total, item);
  }
  write_results(destination, total, item);
}

extern "C" __global__ void PLACEMENT __launch_bounds__(kThreads, 1)
    attention_prefill(float* partial_outputs, Softmax* partial_softmaxes, int4* inputs,
                      char* const* page_table, int pages_per_slot, int page_offset,
                      const Bits16* queries, const Item* items, const int* item_count, float scale,
                      const QkvValue* qkv, const float* parameters) {
  let_next_kernel_start();
  const Item item = items[item_index()];  // before the count is known, so that both load at once
  const int count = *item_count;
  Loads::init_barriers();
  meet_item_blocks();
  if (same_in_warp(item_index() >= count)) return;
  Shared& shared = *reinterpret_cast<Shared*>(aligned_shared());
  const int pages = same_in_warp((item.first_position + item.rows - 1) / kPageTokens + 1);
  const int first_page =
      kWindow > 0 ? same_in_warp(max(window_start(item.first_position), 0) / kPageTokens) : 0;
  Loads loads(shared.stages, {page_table, pages_per_slot, page_offset}, item.slot, own_kv_head(),
              first_page, pages);
  const int team = same_in_warp(warp_index() / kTeamWarps);
  const int first_position = item.first_position - loads.skipped_spans() * kSpanTiles * kPageTokens;
  const int2 positions = {first_position + row_of(quad_index()),
                          first_position + row_of(quad_index() + 8)};
  wait_for_previous_kernel();
  copy_queries(shared.queries, queries, item);
  loads.start();
  wait_for_copies<0>();
  publish_queries();
  __syncthreads();
  if (team == 1) pass_by(kFirstTurn, kThreads);
  Total total;
  attend_spans(total, loads, {&shared.queries, team, positions, exponent_scale(scale)});
  // A wide head leaves no register to keep the item in, so it is read again.
  finish_item<Inputs>({partial_outputs, partial_softmaxes, inputs, qkv, parameters}, total,
                      kBands > 1 ? items[item_index()] : item);
  if (PAIRED) meet_item_blocks();  // the block's copies have then reached its partner too
}
