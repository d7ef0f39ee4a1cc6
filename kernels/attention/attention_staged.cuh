// Prefill's way to the cache: spans pass through stages of shared memory, where they meet the
// queries. On Hopper the products are wgmma, in which a team of four warps shares each read. Each
// of its steps multiplies the same 16 values as mma.sync does in decode, and gives the same bits.
#pragma once
#include "attention.cuh"

constexpr int kThreads = kWarps * 32;
constexpr int kTeamWarps = kWarps / 2;
constexpr int kSpanLoads = kBands + 1;

constexpr int kItemBlocks = PAIRED ? 2 : 1;  // the thread blocks that share an item, and its loads

#if PAIRED
static_assert(WGMMA_ORDER && kBands == 1, "pairs need bulk copies, and slow a wide head down");
#define PLACEMENT IN_PAIRS
__device__ __forceinline__ void meet_item_blocks() { meet_in_pair(); }
#else
#define PLACEMENT
__device__ __forceinline__ void meet_item_blocks() { __syncthreads(); }
#endif

// The thread block's queries, laid out as f16 keys are.
struct __align__(16) QueryTile {
  Bits16 runs[kWarps * 2][kBands * kKeyGroups][kRunElements];
};

union Stage {
  KeyTile keys[kSpanTiles];
  ValueTile values[kSpanTiles];
};

// Which band of the values, and of the result, the thread block has.
__device__ __forceinline__ int own_band() { return kBands > 1 ? blockIdx.y : 0; }

// Brings in each band of the keys of span 0, the thread block's band of its values, then the same
// for span 1, and so on. These are the loads, and they take the kStages stages in turn. Every warp
// waits for each load, and releases it, in that order; the last needs no release. Spans, and their
// pages, are counted from the span that has `first_page`.
class Loads {
 public:
  static constexpr int kLag = kStages > 4 ? 3 : 1;  // see refill

  // The whole thread block calls this, and meet_item_blocks must follow.
  static __device__ __forceinline__ void init_barriers() {
    if (threadIdx.x < kStages) {
      init_barrier(full(threadIdx.x), WGMMA_ORDER ? 1 : kThreads);
    } else if (warp_index() == 1 && lane_index() < kStages) {
      init_barrier(empty(lane_index()), PAIRED ? kItemBlocks * kWarps : kThreads);
    }
  }

  __device__ __forceinline__ Loads(Stage* stages, const Cache& cache, int slot, int kv_head,
                                   int first_page, int pages)
      : stages_(stages),
        cache_(cache),
        slot_(slot),
        kv_head_(kv_head),
        first_page_(first_page),
        pages_(pages) {
    look_up(0);
  }

  __device__ __forceinline__ int skipped_spans() const { return first_page_ / kSpanTiles; }

  __device__ __forceinline__ int spans() const {
    return (pages_ + kSpanTiles - 1) / kSpanTiles - skipped_spans();
  }

  __device__ __forceinline__ void start() {
    for (int load = 0; load < min(kStages, kSpanLoads * spans()); ++load) {
      if (copies(load)) fetch(load);
    }
  }

  __device__ __forceinline__ const Stage& wait(unsigned load) const {
    wait_for_phase(full(load), load / kStages);
    return stages_[load % kStages];
  }

  // An arrival that nobody waits for might reach the partner after its end, so there are none.
  __device__ __forceinline__ void release(int load) {
#if PAIRED
    __syncwarp();
    if (load + kStages < kSpanLoads * spans()) arrive_in_pair(empty(load));
#else
    arrive(empty(load));
#endif
  }

  // Called for each load but the last. Reuses the stage of the load kLag before it, which all warps
  // have probably released.
  __device__ __forceinline__ void refill(int load) {
    const int old = load - kLag;
    if (copies(old + kStages) && old >= 0 && old + kStages < kSpanLoads * spans()) {
      wait_for_phase(empty(old), static_cast<unsigned>(old) / kStages);
      fetch(old + kStages);
    }
  }

 private:
  static __device__ __forceinline__ Barrier* full(unsigned load) {
    __shared__ Barrier barriers[2 * kStages];
    return barriers + load % kStages;
  }

  static __device__ __forceinline__ Barrier* empty(unsigned load) { return full(load) + kStages; }

  static __device__ __forceinline__ bool is_of_values(unsigned load) {
    return load % kSpanLoads == kBands;  // a span's bands of keys come first
  }

  // A bulk copy takes one warp, and holds up its team. So one team has the keys and one the values.
  __device__ __forceinline__ bool copies(int load) const {
    return !WGMMA_ORDER || warp_ == (is_of_values(load) ? kTeamWarps : 0);
  }

  // Each lane keeps the tile of one of 32 pages. Pages that no row sees repeat the nearest that one
  // does, and are masked.
  __device__ __forceinline__ void look_up(int first_page) {
    const int page = min(skipped_spans() * kSpanTiles + first_page + lane_index(), pages_ - 1);
    tile_ = cache_.tile(slot_, kWindow > 0 ? max(page, first_page_) : page, kv_head_);
  }

  __device__ __forceinline__ void fetch(unsigned load) {
    const bool of_values = is_of_values(load);
    const int first_page = load / kSpanLoads * kSpanTiles;
    const int band = of_values ? own_band() : load % kSpanLoads % kBands;
    const int bytes = of_values ? sizeof(ValueTile) : sizeof(KeyTile);
    char* stage = reinterpret_cast<char*>(stages_ + load % kStages);
    const int offset = (of_values ? kBands * sizeof(KeyTile) : 0) + band * bytes;
    const auto source = [&](int tile) {
      const Bits64 address = reinterpret_cast<Bits64>(tile_);
      return reinterpret_cast<const char*>(
                 __shfl_sync(kAllLanes, address, first_page % 32 + tile)) +
             offset;
    };
#if WGMMA_ORDER
    const char* const sources[kSpanTiles] = {source(0), source(1)};
    if (is_chosen_lane()) {
      arrive_expecting(full(load), kSpanTiles * bytes);
#if PAIRED
      copy_two_to_pair(stage, sources[0], sources[1], bytes, full(load));
#else
      copy_bulk(stage, sources[0], bytes, full(load));
      copy_bulk(stage + bytes, sources[1], bytes, full(load));
#endif
    }
#else
    for (int tile = 0; tile < kSpanTiles; ++tile) {
      const char* address = source(tile);
      for (int word = threadIdx.x; word < bytes / 16; word += kThreads) {
        copy_async(reinterpret_cast<int4*>(stage + tile * bytes) + word,
                   reinterpret_cast<const int4*>(address) + word);
      }
    }
    arrive_after_copies(full(load));
#endif
    const bool ends_span = of_values || (WGMMA_ORDER && band == kBands - 1);  // for this warp
    if (ends_span && (first_page + kSpanTiles) % 32 == 0) look_up(first_page + kSpanTiles);
  }

  Stage* stages_;
  Cache cache_;
  int slot_;
  int kv_head_;
  int first_page_;
  int pages_;
  int warp_ = same_in_warp(warp_index());
  const CacheTile* tile_;
};

using SpanScores = float4[kSpanTiles * kScoreWords];
using Output = float4[kOutputWords];

// Each product is started, and may be used only after its finish. With wgmma the warp is free
// meanwhile. start_scores adds a band's share to a span's scores, which the first band starts.
// start_values takes the span's tiles in turn, and gives its output or, with `adds`, adds to
// `output`. finish_product leaves the newest kPending products running.
#if WGMMA_ORDER
static_assert(kTeamWarps == 4, "as wgmma takes them");
constexpr int kRunBytes = kRunElements * 2;

__device__ __forceinline__ void publish_queries() { publish_to_wgmma(); }

__device__ __forceinline__ void start_scores(SpanScores& scores, const QueryTile& queries,
                                             const Stage& stage, int band, int team) {
  if (kBands > 1) pin(team);  // or every band's descriptors stay in registers from span to span
  const Operand rows = Operand::describe<64>(queries.runs[team * kTeamWarps * 2][band * kKeyGroups],
                                             kBands * kKeyGroups * kRunBytes);
  const Operand columns = Operand::describe<64>(stage.keys, kKeyGroups * kRunBytes);
  begin_wgmma(scores);
#pragma unroll
  for (int step = 0; step < 2 * kKeyGroups; ++step) {
    const int offset = step / 2 * kRunBytes + step % 2 * 32;
    wgmma_f16(scores, rows.advance(offset), columns.advance(offset), band > 0 || step > 0);
  }
  commit_wgmma();
}

__device__ __forceinline__ void start_values(Output& output, const TileWeights& weights,
                                             const Stage& stage, int tile, bool adds) {
  const Operand columns = Operand::describe<64>(stage.values, kRunBytes);
  tile == 0 ? begin_wgmma(output) : continue_wgmma();
#pragma unroll
  for (int step = 0; step < 4; ++step) {
    const int offset = (tile * 2 + step / 2) * kOutputWords * kRunBytes + step % 2 * 32;
    wgmma_f16(output, weights.fragment(step), columns.advance(offset), adds || tile + step > 0);
  }
  if (tile == kSpanTiles - 1) commit_wgmma();
}

template <int kPending = 0, int kWords>
__device__ __forceinline__ void finish_product(float4 (&sums)[kWords]) {
  wait_for_wgmma<kPending>(sums);
}

#else
__device__ __forceinline__ void publish_queries() {}

__device__ __forceinline__ void start_scores(SpanScores& scores, const QueryTile& queries,
                                             const Stage& stage, int band, int) {
#pragma unroll
  for (int tile = 0; tile < kSpanTiles; ++tile) {
    multiply_keys(
        scores + tile * kScoreWords, band,
        [&](int group) {
          const auto* own = queries.runs + warp_index() * 2;
          return Fragments::of(load_word<int4>(own[0][band * kKeyGroups + group]),
                               load_word<int4>(own[1][band * kKeyGroups + group]));
        },
        [&](int word, int group) { return load_word(stage.keys[tile].runs[word][group]); });
  }
}

__device__ __forceinline__ void start_values(Output& output, const TileWeights& weights,
                                             const Stage& stage, int tile, bool adds) {
#pragma unroll
  for (int word = 0; word < kOutputWords; ++word) {
    if (!adds && tile == 0) output[word] = {};
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const Fragments rows = {{weights.fragment(half * 2), weights.fragment(half * 2 + 1)}};
      multiply_word(output[word], rows, load_word(stage.values[tile].runs[half][word]));
    }
  }
}

template <int kPending = 0, int kWords>
__device__ __forceinline__ void finish_product(float4 (&)[kWords]) {}
#endif
