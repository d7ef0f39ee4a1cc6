// The arithmetic of attention, shared by prefill and decode so that they agree to the bit.
//
// One warp takes 16 queries against one cache tile, giving a maximum, a sum and an output that
// depend on nothing else. Tiles fold in order into chunks of kChunkTiles, and chunks fold in order
// into the result. Scores are in base 2. A lane holds two queries: quad g has g and g + 8.
#pragma once
#include "format.cuh"
#include "kv_cache.cuh"

constexpr int kColumns = kHeads * kHeadSize;  // of the result, a matmul input row
constexpr int kInputSlices = (kColumns + kSliceColumns - 1) / kSliceColumns;
constexpr int kKeyWords = kKeyGroups * 8;
constexpr int kOutputWords = kHeadSize / 8;  // a lane holds two of every eight dimensions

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

__device__ __forceinline__ int4 load_query_word(const Bits16* query, int group) {
  return reinterpret_cast<const int4*>(query)[group * 4 + quad_lane()];
}

struct Queries {
  int4 fragment[kKeyGroups][2];

  // word(query, group) gives the quad lane's eight f16 values, of a group of 32 dimensions.
  template <class Word>
  __device__ __forceinline__ explicit Queries(Word word) {
#pragma unroll
    for (int group = 0; group < kKeyGroups; ++group) {
      const int4 low = word(0, group);
      const int4 high = word(1, group);
      fragment[group][0] = {low.x, high.x, low.y, high.y};
      fragment[group][1] = {low.z, high.z, low.w, high.w};
    }
  }
};

struct TileWeights {
  Softmax softmax[2];
  int4 fragment[4];  // 16 positions each, f16
};

#if INT8_CACHE
// Scales a lane's scores or weights by the ranges of their positions.
__device__ __forceinline__ void apply_ranges(float4 (&scores)[8], const Bits16* ranges) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const uint4 word = reinterpret_cast<const uint4*>(ranges)[half * 4 + quad_lane()];
    const unsigned pairs[4] = {word.x, word.y, word.z, word.w};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float2 range = unpack_f16(pairs[i]);
      float4& score = scores[half * 4 + i];
      score = {score.x * range.x, score.y * range.y, score.z * range.x, score.w * range.y};
    }
  }
}
#endif

// The tile's two matrix products, by one warp. key(i) and value(i) give the lane's word i.
template <class Key>
__device__ __forceinline__ void multiply_keys(float4 (&scores)[8], const Queries& queries,
                                              Key key) {
#pragma unroll
  for (int word = 0; word < kKeyWords; ++word) {
    const int4 elements = to_f16(key(word));
    if (word < 8) scores[word] = {};
    mma_f16(scores[word % 8], queries.fragment[word / 8][0], elements.x, elements.y);
    mma_f16(scores[word % 8], queries.fragment[word / 8][1], elements.z, elements.w);
  }
}

// Dimensions 8 * word + 2t and the next of the tile's output: x and y for the first query.
template <class Value>
__device__ __forceinline__ float4 multiply_values(const TileWeights& weights, int word,
                                                  Value value) {
  float4 output = {};
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int4 elements = to_f16(value(half * kOutputWords + word));
    mma_f16(output, weights.fragment[2 * half], elements.x, elements.y);
    mma_f16(output, weights.fragment[2 * half + 1], elements.z, elements.w);
  }
  return output;
}

// The lane's two queries see the tile's positions up to last.x and last.y.
__device__ __forceinline__ void finish_scores(float4 (&scores)[8], const CacheTile& tile,
                                              int2 last) {
#if INT8_CACHE
  apply_ranges(scores, tile.key_ranges);
#endif
  if (min(last.x, last.y) < kPageTokens - 1) {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int position = i * 8 + quad_lane() * 2;
      if (position > last.x) scores[i].x = minus_infinity();
      if (position >= last.x) scores[i].y = minus_infinity();
      if (position > last.y) scores[i].z = minus_infinity();
      if (position >= last.y) scores[i].w = minus_infinity();
    }
  }
}

// The softmax of a tile.
__device__ __forceinline__ TileWeights weigh_positions(float4 (&scores)[8], const CacheTile& tile,
                                                       float scale) {
  constexpr float kLevels = INT8_CACHE ? 127.f : 1.f;  // of an element, per unit of its range
  TileWeights weights;
  const float to_exponent = scale * (kLog2E / kLevels);
#pragma unroll
  for (int query = 0; query < 2; ++query) {
    float best = minus_infinity();
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      best = fmaxf(best, query ? fmaxf(scores[i].z, scores[i].w) : fmaxf(scores[i].x, scores[i].y));
    }
    const float maximum = fmaxf(reduce_lanes<4>(best, Max()) * to_exponent, kNoMaximum);
    float sum = 0.f;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      float& even = query ? scores[i].z : scores[i].x;
      float& odd = query ? scores[i].w : scores[i].y;
      even = fast_exp2(fmaf(even, to_exponent, -maximum));
      odd = fast_exp2(fmaf(odd, to_exponent, -maximum));
      sum += even + odd;
    }
    weights.softmax[query] = {maximum, reduce_lanes<4>(sum, Add()) * kLevels};
  }
#if INT8_CACHE
  apply_ranges(scores, tile.value_ranges);
#endif
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const float4 low = scores[2 * i];
    const float4 high = scores[2 * i + 1];
    weights.fragment[i] = {
        static_cast<int>(pack_f16(low.x, low.y)), static_cast<int>(pack_f16(low.z, low.w)),
        static_cast<int>(pack_f16(high.x, high.y)), static_cast<int>(pack_f16(high.z, high.w))};
  }
  return weights;
}
