// Turns a row of the QKV matmul into queries and cache entries: bias, norms, RoPE.
//   qkv, parameters  as in qkv_row.cuh
//   angles           [positions, kAngles] cos and sin
// A warp takes a head at a time, and lane i holds pairs i, i + 32 and so on. RoPE turns the leading
// dimensions, in the pairs (d, d + kTurnedPairs). Any others are paired up in the same way, first
// half with second half, and turn by nothing, as do the pairs from kAngles on.
#pragma once
#include "qkv_row.cuh"

constexpr int kPairs = kHeadSize / 2;
constexpr int kLaneValues = (kPairs + 31) / 32 * 2;

struct Head {
  float value[kLaneValues];
};

// These describe a lane's value i.
__device__ __forceinline__ int pair_of(int i) { return i / 2 * 32 + lane_index(); }
__device__ __forceinline__ bool holds(int i) { return pair_of(i) < kPairs; }
__device__ __forceinline__ bool turns(int i) {
  return kTurnedPairs == kPairs || pair_of(i) < kTurnedPairs;
}
__device__ __forceinline__ bool has_angle(int i) {
  return kAngles == kPairs || pair_of(i) < kAngles;
}
__device__ __forceinline__ int dimension(int i) {
  if (turns(i)) return pair_of(i) + i % 2 * kTurnedPairs;
  return pair_of(i) + (i % 2 ? kPairs : kTurnedPairs);
}

template <class Value>
__device__ __forceinline__ Head load_head(const Value* source) {
  Head head;
#pragma unroll
  for (int i = 0; i < kLaneValues; ++i)
    head.value[i] = holds(i) ? to_float(source[dimension(i)]) : 0.f;
  return head;
}

__device__ __forceinline__ float inverse_rms_of(const Head& head, float epsilon) {
  float squares = 0.f;
#pragma unroll
  for (int i = 0; i < kLaneValues; ++i) squares = fmaf(head.value[i], head.value[i], squares);
  return fast_rsqrt(fmaf(reduce_lanes(squares, Add()), 1.f / kHeadSize, epsilon));
}

// Everything that does not depend on the previous kernel.
struct Rotation {
  Head query_norm;
  Head key_norm;
  float2 angle[kLaneValues / 2];

  __device__ __forceinline__ Rotation(const float* parameters, const float2* angles, int position) {
    if (kQkNorm) {
      query_norm = load_head(parameters);
      key_norm = load_head(parameters + kHeadSize);
    }
#pragma unroll
    for (int i = 0; i < kLaneValues; i += 2) {
      if (has_angle(i)) {
        angle[i / 2] = holds(i) ? angles[position * kAngles + pair_of(i)] : float2{0.f, 0.f};
      } else {
        angle[i / 2] = {1.f, 0.f};
      }
    }
  }

  __device__ __forceinline__ void apply(Head& head, bool is_key, float epsilon) const {
    if (kQkNorm) {
      const float inverse_rms = inverse_rms_of(head, epsilon);
#pragma unroll
      for (int i = 0; i < kLaneValues; ++i) {
        head.value[i] =
            head.value[i] * inverse_rms * (is_key ? key_norm.value[i] : query_norm.value[i]);
      }
    }
#pragma unroll
    for (int i = 0; i < kLaneValues; i += 2) {
      const float first = head.value[i];
      const float second = head.value[i + 1];
      head.value[i] = fmaf(first, angle[i / 2].x, -second * angle[i / 2].y);
      head.value[i + 1] = fmaf(second, angle[i / 2].x, first * angle[i / 2].y);
    }
  }
};

// Cached values must stay finite (see kv_cache.cuh), so the other heads carry a value's overflow or
// NaN to the logits. The key alone would do, but a branch here would delay the value's load.
__device__ __forceinline__ void spoil_if_out_of_range(Head& head, const Head& value) {
  constexpr float kLargest = kValueNorm ? 1e17f : kLargestF16;  // a norm has to sum their squares
#pragma unroll
  for (int i = 0; i < kLaneValues; ++i) {
    head.value[i] = fabsf(value.value[i]) <= kLargest ? head.value[i] : not_a_number();
  }
}

// A copy of a row's key and value, as the cache holds them but in their natural order.
struct __align__(16) NewEntry {
  CacheElement key[kPaddedHead];
  CacheElement value[kHeadSize];

  static constexpr __device__ bool has_key() { return true; }
};

// The same, for a kernel that does not read the key again.
struct __align__(16) NewValue {
  CacheElement value[kHeadSize];

  static constexpr __device__ bool has_key() { return false; }
};

__device__ __forceinline__ int band_of(int dimension) {
  return kBands > 1 ? dimension / kBandSize : 0;
}

// These two say where one dimension of a position lies.
__device__ __forceinline__ CacheElement& cached_key(CacheTile* tile, int position, int dimension) {
  const int band = band_of(dimension);
  const int d = dimension - band * kBandSize;
  return tile->keys[band].runs[position % kPageTokens / 8][d / 32][in_run(position % 8, d % 32)];
}

__device__ __forceinline__ CacheElement& cached_value(CacheTile* tile, int position,
                                                      int dimension) {
  const int band = band_of(dimension);
  const int d = dimension - band * kBandSize;
  return tile->values[band]
      .runs[position % kPageTokens / 32][d / 8][in_run(d % 8, value_slot(position))];
}

// A key goes to the cache, and to `copy` if that has room for it. A value goes only to `copy`: its
// elements lie far apart in the cache, so the caller stores them together with their neighbours.
template <class Copy>
__device__ __forceinline__ void encode_for_cache(CacheTile* tile, Copy* copy, int position,
                                                 Head head, bool is_key) {
  unsigned largest = 0;
#pragma unroll
  for (int i = 0; i < kLaneValues; ++i) {
    if (!is_key) head.value[i] = fmaxf(fminf(head.value[i], kLargestF16), -kLargestF16);
    largest = Max()(largest, __float_as_uint(fabsf(head.value[i])));
  }
#if INT8_CACHE
  const Bits16 range = pack_f16(__uint_as_float(warp_max_unsigned(largest)), 0.f);
  KeyTile& last_band = tile->keys[kBands - 1];
  Bits16* ranges = is_key ? last_band.key_ranges : last_band.value_ranges;
  if (lane_index() == 0) ranges[position % kPageTokens / 32 * 32 + value_slot(position)] = range;
  const float inverse = range ? 127.f * fast_reciprocal(unpack_f16(range).x) : 0.f;
  const auto encode = [=](float v) {
    return max(-127, min(127, __float2int_rn(v * inverse))) + 128;
  };
#else
  const auto encode = [](float v) { return pack_f16(v, 0.f); };
#endif
#pragma unroll
  for (int i = 0; i < kLaneValues; ++i) {
    if (!holds(i)) continue;
    const CacheElement encoded = encode(head.value[i]);
    if (is_key) cached_key(tile, position, dimension(i)) = encoded;
    if constexpr (Copy::has_key()) {
      (is_key ? copy->key : copy->value)[dimension(i)] = encoded;
    } else if (!is_key) {
      copy->value[dimension(i)] = encoded;
    }
  }
  if constexpr (Copy::has_key()) {
    if (is_key && kHeadSize + lane_index() < kPaddedHead) copy->key[kHeadSize + lane_index()] = 0;
  }
}

// Prepares one KV head of one row: its kGroup queries, into f16 [kGroup, kQueryStride], and unless
// `tile` is null its key and value; see encode_for_cache. kSharers warps share the heads, and this
// one is `sharer`.
template <int kSharers, int kQueryStride, class Copy>
__device__ __forceinline__ void prepare_heads(Bits16* queries, Copy* copy, CacheTile* tile,
                                              const QkvValue* qkv_row, const float* parameters,
                                              const Rotation& rotation, int kv_head, int position,
                                              int sharer, float epsilon) {
  constexpr int kKey = kGroup;
  constexpr int kValue = kGroup + 1;
  constexpr int kRounds = (kGroup + 2 + kSharers - 1) / kSharers;
  const auto load_job = [&](int job) {
    if (kValuesFromKeys) job = min(job, kKey);
    const int index = job < kKey ? (kv_head * kGroup + job) * kQueryStep
                                 : kHeads * kQueryStep + (job - kKey) * kKvHeads + kv_head;
    Head head = load_head(qkv_row + index * kHeadSize);
    if (kQkvBias) {
      const Head bias = load_head(parameters + kSinkCount + (2 + index) * kHeadSize);
#pragma unroll
      for (int i = 0; i < kLaneValues; ++i) head.value[i] += bias.value[i];
    }
    return head;
  };
  const Head value = load_job(kValue);
  Head heads[kRounds];
#pragma unroll
  for (int round = 0; round < kRounds; ++round) {
    heads[round] = load_job(min(round * kSharers + sharer, kValue));
    spoil_if_out_of_range(heads[round], value);
  }
#pragma unroll
  for (int round = 0; round < kRounds; ++round) {
    const int job = round * kSharers + sharer;
    if (job > kValue || (job >= kKey && !tile)) break;
    if (job != kValue) rotation.apply(heads[round], job == kKey, epsilon);
    if (kValueNorm && job == kValue) {
      const float inverse_rms = inverse_rms_of(heads[round], epsilon);
#pragma unroll
      for (int i = 0; i < kLaneValues; ++i) heads[round].value[i] *= inverse_rms;
    }
    if (job >= kKey) {
      encode_for_cache(tile, copy, position, heads[round], job == kKey);
      continue;
    }
    Bits16* query = queries + job * kQueryStride;
#pragma unroll
    for (int i = 0; i < kLaneValues; ++i) {
      if (holds(i)) query[dimension(i)] = pack_f16(heads[round].value[i], 0.f);
    }
    if (kHeadSize + lane_index() < kPaddedHead) query[kHeadSize + lane_index()] = 0;
  }
}
