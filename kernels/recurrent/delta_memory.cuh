// The gated delta rule. A value head's memory has a column for each dimension of its values, and no
// column depends on another. For each row, a column does this:
//   error  = (value - decay * key . column) * strength
//   column = decay * column + error * key
//   result = query . column
// Eight lanes share a column, taking its 16-byte words in turn, and they have kLaneColumns adjacent
// columns. That number changes no bit.
//   memories  [slots, kValueHeads] addresses, each of [kValueSize columns][kKeySize] f32
#pragma once
#include "delta.cuh"

constexpr int kColumnLanes = 8;
constexpr int kKeyWords = kKeySize / 4;
constexpr int kLaneWords = kKeyWords / kColumnLanes;

__device__ __forceinline__ int column_lane() { return threadIdx.x % kColumnLanes; }
// Counted from the thread block's first column.
__device__ __forceinline__ int first_own_column() {
  return threadIdx.x / kColumnLanes * kLaneColumns;
}

// A lane's words of a query, a key or a column.
struct LaneVector {
  float4 words[kLaneWords];

  static __device__ __forceinline__ LaneVector of(const float4 (&whole)[kKeyWords]) {
    LaneVector share;
#pragma unroll
    for (int i = 0; i < kLaneWords; ++i) share.words[i] = whole[i * kColumnLanes + column_lane()];
    return share;
  }

  // The lane's term of a dot product.
  __device__ __forceinline__ float dot(const LaneVector& other) const {
    float even = 0.f;
    float odd = 0.f;
#pragma unroll
    for (int i = 0; i < kLaneWords; ++i) {
      even = fmaf(words[i].z, other.words[i].z, fmaf(words[i].x, other.words[i].x, even));
      odd = fmaf(words[i].w, other.words[i].w, fmaf(words[i].y, other.words[i].y, odd));
    }
    return even + odd;
  }
};

// A row's values for a lane's columns.
struct __align__(kLaneColumns * 4) LaneValues {
  float value[kLaneColumns];
};

// A lane's share of its columns, in registers.
class Memory {
 public:
  __device__ __forceinline__ Memory(float4* const* memories, const Run& run, int head,
                                    int first_column)
      : home_(as_global(memories[run.slot * kValueHeads + head]) + first_column * kKeyWords +
              column_lane()) {
    if (run.first_position == 0) return;
    for_each_word([](float4& word, const float4& stored) { word = stored; });
  }

  __device__ __forceinline__ void store() {
    for_each_word([](const float4& word, float4& stored) { stored = word; });
  }

  // Makes the corrections that the stored memory lacks, and returns how many there were.
  __device__ __forceinline__ int catch_up(const Log& log, const Run& run, int first_column) {
    const int length = run.first_position == 0 ? 0 : min(max(log.length, 0), kLogRows);
#pragma unroll 1
    for (int row = 0; row < length; ++row) {
      const Correction& logged = log.corrections[row];
      correct(LaneVector::of(logged.key),
              *reinterpret_cast<const LaneValues*>(logged.errors + first_column), logged.decay);
    }
    return length;
  }

  // Returns the errors. The whole warp calls this.
  __device__ __forceinline__ LaneValues update(const LaneVector& key, const LaneValues& values,
                                               Rates rates) {
    LaneValues errors;
#pragma unroll
    for (int column = 0; column < kLaneColumns; ++column) {
      const float recalled = reduce_lanes<kColumnLanes>(key.dot(columns_[column]), Add());
      errors.value[column] = fmaf(-rates.decay, recalled, values.value[column]) * rates.strength;
    }
    correct(key, errors, rates.decay);
    return errors;
  }

  // Gives the lane's term of each column's result. The caller sums them over the eight lanes.
  __device__ __forceinline__ void read(float* terms, const LaneVector& query) const {
#pragma unroll
    for (int column = 0; column < kLaneColumns; ++column)
      terms[column] = query.dot(columns_[column]);
  }

 private:
  __device__ __forceinline__ void correct(const LaneVector& key, const LaneValues& errors,
                                          float decay) {
#pragma unroll
    for (int column = 0; column < kLaneColumns; ++column) {
      const float error = errors.value[column];
#pragma unroll
      for (int i = 0; i < kLaneWords; ++i) {
        const float4 along = key.words[i];
        float4& word = columns_[column].words[i];
        word = {fmaf(along.x, error, word.x * decay), fmaf(along.y, error, word.y * decay),
                fmaf(along.z, error, word.z * decay), fmaf(along.w, error, word.w * decay)};
      }
    }
  }

  template <class Visit>
  __device__ __forceinline__ void for_each_word(Visit visit) {
#pragma unroll
    for (int column = 0; column < kLaneColumns; ++column) {
#pragma unroll
      for (int i = 0; i < kLaneWords; ++i) {
        visit(columns_[column].words[i], home_[column * kKeyWords + i * kColumnLanes]);
      }
    }
  }

  float4* home_;
  LaneVector columns_[kLaneColumns] = {};
};
