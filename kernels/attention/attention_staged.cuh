// Prefill's way to the cache: spans pass through stages of shared memory, where they meet the
// queries. On Hopper the products are wgmma, in which a team of four warps shares each read. Each
// of its steps multiplies the same 16 values as mma.sync does in decode, and gives the same bits.
#pragma once
#include "attention.cuh"

constexpr int kThreads = kWarps * 32;
constexpr int kTeamWarps = kWarps / 2;
constexpr int kSpanLoads = kBands + 1;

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
// waits for each load, and releases it, in that order. Spans, and their pages, are counted from the
// span that has `first_page`.
class Loads {
 public:
  // The whole thread block makes it, and a __syncthreads must follow.
  __device__ __forceinline__ Loads(Stage* stages, const Cache& cache, int slot, int kv_head,
                                   int first_page, int pages)
      : stages_(stages),
        cache_(cache),
        slot_(slot),
        kv_head_(kv_head),
        first_page_(first_page),
        pages_(pages) {
    if (threadIdx.x < kStages) {
      init_barrier(full(threadIdx.x), WGMMA_ORDER ? 1 : kThreads);
      init_barrier(empty(threadIdx.x), kWarps);
    }
    look_up(0);
  }

  __device__ __forceinline__ int skipped_spans() const { return first_page_ / kSpanTiles; }

  __device__ __forceinline__ int spans() const {
    return (pages_ + kSpanTiles - 1) / kSpanTiles - skipped_spans();
  }

  __device__ __forceinline__ void start() {
    for (int load = 0; copies_ && load < min(kStages, kSpanLoads * spans()); ++load) fetch(load);
  }

  __device__ __forceinline__ const Stage& wait(unsigned load) const {
    wait_for_phase(full(load), load / kStages);
    return stages_[load % kStages];
  }

  __device__ __forceinline__ void release(int load) {
    __syncwarp();
    if (lane_index() == 0) arrive(empty(load));
  }

  // Called during each load's product. Reuses the stage of a load that all warps have probably
  // released.
  __device__ __forceinline__ void refill(int load) {
    constexpr int kLag = kStages > 4 ? 3 : 1;
    const int old = load - kLag;
    if (copies_ && old >= 0 && old + kStages < kSpanLoads * spans()) {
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

  // Each lane keeps the tile of one of 32 pages. Pages that no row sees repeat the nearest that one
  // does, and are masked.
  __device__ __forceinline__ void look_up(int first_page) {
    const int page = min(skipped_spans() * kSpanTiles + first_page + lane_index(), pages_ - 1);
    tile_ = cache_.tile(slot_, kWindow > 0 ? max(page, first_page_) : page, kv_head_);
  }

  __device__ __forceinline__ void fetch(unsigned load) {
    const bool of_values = load % kSpanLoads / kBands;  // a span's bands of keys come first
    const int first_page = load / kSpanLoads * kSpanTiles;
    const int band = of_values ? own_band() : load % kSpanLoads % kBands;
    const int bytes = of_values ? sizeof(ValueTile) : sizeof(KeyTile);
    char* stage = reinterpret_cast<char*>(stages_ + load % kStages);
    const char* bands =
        reinterpret_cast<const char*>(tile_) + (of_values ? kBands * sizeof(KeyTile) : 0);
    const char* own = bands + band * bytes;
#if WGMMA_ORDER
    const unsigned tile = lane_index() - first_page % 32;
    if (tile == 0) arrive_expecting(full(load), kSpanTiles * bytes);
    if (tile < kSpanTiles) copy_bulk(stage + tile * bytes, own, bytes, full(load));
#else
    for (int tile = 0; tile < kSpanTiles; ++tile) {
      const Bits64 address =
          __shfl_sync(kAllLanes, reinterpret_cast<Bits64>(own), first_page % 32 + tile);
      for (int word = threadIdx.x; word < bytes / 16; word += kThreads) {
        copy_async(reinterpret_cast<int4*>(stage + tile * bytes) + word,
                   reinterpret_cast<const int4*>(address) + word);
      }
    }
    arrive_after_copies(full(load));
#endif
    if (of_values && (first_page + kSpanTiles) % 32 == 0) look_up(first_page + kSpanTiles);
  }

  Stage* stages_;
  Cache cache_;
  int slot_;
  int kv_head_;
  int first_page_;
  int pages_;
  // Bulk copies take one warp, and the others all the threads.
  bool copies_ = !WGMMA_ORDER || same_in_warp(warp_index()) == 0;
  const CacheTile* tile_;
};

using SpanScores = float4[kSpanTiles * kScoreWords];
using Output = float4[kOutputWords];

// Each product is started, and may be used only after its finish. With wgmma the warp is free
// meanwhile. start_scores adds a band's share to a span's scores, which the first band starts.
// start_values takes the span's tiles in turn, and gives its output or, with `adds`, adds to
// `output`.
#if WGMMA_ORDER
static_assert(kTeamWarps == 4, "as wgmma takes them");
constexpr int kRunBytes = kRunElements * 2;

__device__ __forceinline__ void publish_queries() { publish_to_wgmma(); }

__device__ __forceinline__ void start_scores(SpanScores& scores, const QueryTile& queries,
                                             const Stage& stage, int band, int team) {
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

template <int kWords>
__device__ __forceinline__ void finish_product(float4 (&sums)[kWords]) {
  wait_for_wgmma(sums);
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

template <int kWords>
__device__ __forceinline__ void finish_product(float4 (&)[kWords]) {}
#endif
