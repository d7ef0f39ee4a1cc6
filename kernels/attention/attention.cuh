// The arithmetic of attention, shared by prefill and decode so that they agree to the bit.
//
// A row's positions are cut into chunks, each of two spans of two cache tiles. A chunk gives a
// maximum, a sum and an output that depend on nothing else, and chunks fold in order into the
// result. Within a chunk it is an online softmax: the second span may raise the maximum and
// rescale the first one's output, and adds to it in the tensor cores, 16 positions at a time.
// Positions outside a row's window add exactly nothing, so it does not matter which of them a
// kernel skips. A sink is folded in last. Scores are in base 2. A warp has 16 queries and a lane
// two of them: quad g has g and g + 8.
#pragma once
#include "format.cuh"
#include "kv_cache.cuh"
#include "qkv_row.cuh"

constexpr int kColumns = kHeads * kHeadSize;  // of the result, a matmul input row
constexpr int kInputSlices = (kColumns + kSliceColumns - 1) / kSliceColumns;
constexpr int kSpanTiles = 2;
static_assert(kChunkTiles == 2 * kSpanTiles, "a chunk is two spans");
constexpr float kLevels = INT8_CACHE ? 127.f : 1.f;  // of a cached element, per unit of its range

// The state of a softmax over some positions.
struct __align__(8) Softmax {
  float maximum;
  float sum;
};

// The maximum over no positions. It is finite, to keep folds finite.
constexpr float kNoMaximum = -1e30f;

// Folds a later softmax into an earlier one, and then weighs their outputs to match.
struct Fold {
  float earlier_weight;
  float later_weight;

  __device__ __forceinline__ Fold(Softmax& earlier, const Softmax& later) {
    const float maximum = fmaxf(earlier.maximum, later.maximum);
    earlier_weight = fast_exp2(earlier.maximum - maximum);
    later_weight = fast_exp2(later.maximum - maximum);
    earlier = {maximum, (*this)(earlier.sum, later.sum)};
  }

  __device__ __forceinline__ float operator()(float earlier, float later) const {
    return fmaf(later, later_weight, earlier * earlier_weight);
  }
};

__device__ __forceinline__ float load_sink(const float* parameters, int head) {
  return kSinks ? parameters[kFirstSink + head] : 0.f;
}

// What turns a head's output over all its positions into its result.
__device__ __forceinline__ float output_factor(Softmax softmax, float sink) {
  if constexpr (!kSinks) return fast_reciprocal(softmax.sum);
  const Fold fold(softmax, {sink * kLog2E, kLevels});
  return fold.earlier_weight * fast_reciprocal(softmax.sum);
}

__device__ __forceinline__ float2 greater(float2 a, float2 b) {
  return {fmaxf(a.x, b.x), fmaxf(a.y, b.y)};
}

// A chunk keeps its first maximum unless a later score exceeds it by more than this. Weights of up
// to 2^8 fit f16 as well as smaller ones do, unless they are multiplied by an int8 cache's ranges.
constexpr float kHeadroom = INT8_CACHE ? 0.f : 8.f;

// The softmax of a chunk so far. x is the lane's first query, and y its second.
struct ChunkSoftmax {
  float2 maximum = {kNoMaximum, kNoMaximum};
  float2 lane_sum = {0.f, 0.f};

  // Takes in a span's maximum. Returns the factor for the output so far, which is mostly 1.
  __device__ __forceinline__ float2 raise(float2 of_span) {
    const float2 old = maximum;
    maximum = {of_span.x > old.x + kHeadroom ? of_span.x : old.x,
               of_span.y > old.y + kHeadroom ? of_span.y : old.y};
    return {fast_exp2(old.x - maximum.x), fast_exp2(old.y - maximum.y)};
  }

  // Takes in the lane's sums of the weights of the span's two tiles, with the factor from `raise`.
  __device__ __forceinline__ void add(float2 factor, float2 first, float2 second) {
    lane_sum = {fmaf(lane_sum.x, factor.x, first.x + second.x),
                fmaf(lane_sum.y, factor.y, first.y + second.y)};
  }

  // The whole warp calls this.
  __device__ __forceinline__ Softmax finish(int query) const {
    const float sum = reduce_lanes<4>(query ? lane_sum.y : lane_sum.x, Add());
    return {query ? maximum.y : maximum.x, sum * kLevels};
  }
};

__device__ __forceinline__ void rescale(float4& output, float2 factor) {
  output = {output.x * factor.x, output.y * factor.x, output.z * factor.y, output.w * factor.y};
}

// 32 elements of a warp's 16 queries, or of their weights, as two steps of mma.sync take them.
struct Fragments {
  int4 steps[2];

  // From the words of a lane's two queries.
  static __device__ __forceinline__ Fragments of(int4 first, int4 second) {
    return {{{first.x, second.x, first.y, second.y}, {first.z, second.z, first.w, second.w}}};
  }
};

__device__ __forceinline__ void multiply_word(float4& sum, const Fragments& rows,
                                              const CacheWord& word) {
  const int4 elements = to_f16(word);
  mma_f16(sum, rows.steps[0], elements.x, elements.y);
  mma_f16(sum, rows.steps[1], elements.z, elements.w);
}

// Below, `scores` is a lane's share of a tile: word i has positions 8i + 2t and the next, in x and
// y for the first query and in z and w for the second.
constexpr int kScoreWords = kPageTokens / 8;

// Adds one band's share to the scores; the first band starts them. query(group) gives the
// Fragments, and key(word, group) the lane's word, for a group of 32 of the band's dimensions.
template <class Query, class Key>
__device__ __forceinline__ void multiply_keys(float4* scores, int band, Query query, Key key) {
#pragma unroll
  for (int group = 0; group < kKeyGroups; ++group) {
    const Fragments queries = query(group);
#pragma unroll
    for (int word = 0; word < kScoreWords; ++word) {
      if (band == 0 && group == 0) scores[word] = {};
      multiply_word(scores[word], queries, key(word, group));
    }
  }
}

#if INT8_CACHE
// Scales a lane's scores or weights by the ranges of their positions.
__device__ __forceinline__ void apply_ranges(float4* scores, const Bits16* ranges) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const uint4 word = reinterpret_cast<const uint4*>(ranges)[half * 4 + quad_lane()];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float2 range = unpack_f16(element(word, i));
      float4& score = scores[half * 4 + i];
      score = {score.x * range.x, score.y * range.y, score.z * range.x, score.w * range.y};
    }
  }
}
#endif

// What turns a dot product into a power of 2.
__device__ __forceinline__ float exponent_scale(float scale) { return scale * (kLog2E / kLevels); }

// The lane's two queries are at the tile's positions last.x and last.y, which may lie beyond it.
__device__ __forceinline__ void finish_scores(float4* scores, const KeyTile& tile, int2 last) {
#if INT8_CACHE
  apply_ranges(scores, tile.key_ranges);
#endif
  if (min(last.x, last.y) < kPageTokens - 1) {
#pragma unroll
    for (int i = 0; i < kScoreWords; ++i) {
      const int position = i * 8 + quad_lane() * 2;
      if (position > last.x) scores[i].x = minus_infinity();
      if (position >= last.x) scores[i].y = minus_infinity();
      if (position > last.y) scores[i].z = minus_infinity();
      if (position >= last.y) scores[i].w = minus_infinity();
    }
  }
  if (behind_window(1, max(last.x, last.y))) {
#pragma unroll
    for (int i = 0; i < kScoreWords; ++i) {
      const int position = i * 8 + quad_lane() * 2;
      if (position < window_start(last.x)) scores[i].x = minus_infinity();
      if (position + 1 < window_start(last.x)) scores[i].y = minus_infinity();
      if (position < window_start(last.y)) scores[i].z = minus_infinity();
      if (position + 1 < window_start(last.y)) scores[i].w = minus_infinity();
    }
  }
}

// The greatest exponent of each query in some tiles. It keeps eight running maxima, so that no
// comparison has to wait for the one before.
template <int kTiles>
__device__ __forceinline__ float2 greatest_exponents(const float4* scores, float to_exponent) {
  float4 best[2] = {scores[0], scores[1]};
#pragma unroll
  for (int i = 2; i < kTiles * kScoreWords; ++i) {
    float4& own = best[i % 2];
    own = {fmaxf(own.x, scores[i].x), fmaxf(own.y, scores[i].y), fmaxf(own.z, scores[i].z),
           fmaxf(own.w, scores[i].w)};
  }
  const float2 lanes = greater(greater({best[0].x, best[0].z}, {best[0].y, best[0].w}),
                               greater({best[1].x, best[1].z}, {best[1].y, best[1].w}));
  return {reduce_lanes<4>(lanes.x, Max()) * to_exponent,
          reduce_lanes<4>(lanes.y, Max()) * to_exponent};
}

// A tile's softmax weights, before they are divided by their sum.
struct TileWeights {
  int2 pairs[kScoreWords];  // f16, for the first query and the second
  float2 lane_sum;

  // The first operand of an mma over positions 16 * step and up.
  __device__ __forceinline__ int4 fragment(int step) const {
    return {pairs[2 * step].x, pairs[2 * step].y, pairs[2 * step + 1].x, pairs[2 * step + 1].y};
  }
};

__device__ __forceinline__ TileWeights weigh_positions(float4* scores, const KeyTile& tile,
                                                       float2 maximum, float to_exponent) {
  const auto weigh = [=](float score, float best) {
    return fast_exp2(fmaf(score, to_exponent, -best));
  };
  TileWeights weights;
#pragma unroll
  for (int i = 0; i < kScoreWords; ++i) {
    float4& own = scores[i];
    own = {weigh(own.x, maximum.x), weigh(own.y, maximum.x), weigh(own.z, maximum.y),
           weigh(own.w, maximum.y)};
    const float2 pair = {own.x + own.y, own.z + own.w};
    weights.lane_sum = i ? float2{weights.lane_sum.x + pair.x, weights.lane_sum.y + pair.y} : pair;
  }
#if INT8_CACHE
  apply_ranges(scores, tile.value_ranges);
#endif
#pragma unroll
  for (int i = 0; i < kScoreWords; ++i) {
    weights.pairs[i] = {static_cast<int>(pack_f16(scores[i].x, scores[i].y)),
                        static_cast<int>(pack_f16(scores[i].z, scores[i].w))};
  }
  return weights;
}
