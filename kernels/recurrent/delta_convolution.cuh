// Makes a row's queries, keys and values: a causal convolution of each channel alone, SiLU, and
// then the scaling of each query and key to a fixed length. A thread has four adjacent channels.
//   tails  [slots, kTailPieces] addresses, each of [kTaps][kTailChannels] f32
// A tail holds the latest rows that entered the convolution, position p in place p % kTaps. That is
// one more than a row reads, so one thread block can add the row while others still read the rest.
#pragma once
#include "delta.cuh"

constexpr int kTailPieces = (kChannels + kTailChannels - 1) / kTailChannels;

__device__ __forceinline__ float4 load_four(const float* address) {
  return *reinterpret_cast<const float4*>(address);
}

// The thread's channels of one slot's tail.
class Tail {
 public:
  __device__ __forceinline__ Tail(float* const* tails, int slot, int channel)
      : first_(as_global(tails[slot * kTailPieces + channel / kTailChannels]) +
               channel % kTailChannels) {}

  __device__ __forceinline__ float4& at(unsigned position) const {
    return *reinterpret_cast<float4*>(first_ + position % kTaps * kTailChannels);
  }

 private:
  float* first_;
};

// Slides over a sequence's rows.
class Convolution {
 public:
  __device__ __forceinline__ Convolution(const Parameters& parameters, int channel)
      : channel_(channel) {
#pragma unroll
    for (int tap = 0; tap < kTaps; ++tap) taps_[tap] = load_four(parameters.taps[tap] + channel);
  }

  // earlier(age) gives the row that many positions before the first.
  template <class Earlier>
  __device__ __forceinline__ void start_after(Earlier earlier) {
#pragma unroll
    for (int age = 1; age < kTaps; ++age) window_[kTaps - age] = earlier(age);
  }

  __device__ __forceinline__ void start_at(int position, const Tail& tail) {
    start_after([&](int age) {
      float4 row = {};
      if (age <= position) row = tail.at(position - age);
      return row;
    });
  }

  // Takes in the next row. The whole warp calls this, and adjacent lanes hold a head.
  __device__ __forceinline__ float4 advance(float4 row, float epsilon) {
    float4 sum = {};
#pragma unroll
    for (int tap = 0; tap < kTaps; ++tap) {
      window_[tap] = tap + 1 < kTaps ? window_[tap + 1] : row;
      const float4 weight = taps_[tap];
      const float4 value = window_[tap];
      sum = {fmaf(weight.x, value.x, sum.x), fmaf(weight.y, value.y, sum.y),
             fmaf(weight.z, value.z, sum.z), fmaf(weight.w, value.w, sum.w)};
    }
    return fix_length({silu(sum.x), silu(sum.y), silu(sum.z), silu(sum.w)}, epsilon);
  }

 private:
  // A key gets the length 1, and a query 1 / sqrt(kKeySize). A value stays as it is.
  __device__ __forceinline__ float4 fix_length(float4 own, float epsilon) const {
    const float squares = fmaf(own.x, own.x, own.y * own.y) + fmaf(own.z, own.z, own.w * own.w);
    const float inverse = inverse_root(reduce_lanes<kKeySize / 4>(squares, Add()), epsilon);
    const float length = channel_ < kKeyColumns ? 1.f / sqrtf(kKeySize) : 1.f;
    const float scale = channel_ < kFirstValueChannel ? inverse * length : 1.f;
    return {own.x * scale, own.y * scale, own.z * scale, own.w * scale};
  }

  int channel_;
  float4 taps_[kTaps];
  float4 window_[kTaps];  // the newest row is the last
};
