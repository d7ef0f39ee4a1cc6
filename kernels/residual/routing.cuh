// One row's choice of kTopK experts, by one warp. Ties go to the lower index.
// With kSharedExpert, the last of the kExperts does not compete: it always takes the last rank.
// The scores have yet to be multiplied by the row's 1 / rms, unless they are kBiasedScores.
#pragma once
#include "gates.cuh"

constexpr int kCandidates = kExperts - kSharedExpert;
constexpr int kWinners = kTopK - kSharedExpert;

// After `choose`, lane r holds the choice of rank r.
struct RowRouting {
  static_assert(kTopK <= 32, "a lane keeps one choice");
  static constexpr int kLaneExperts = kCandidates > 32 ? (kCandidates + 31) / 32 : 1;
  static constexpr unsigned kTaken = 0;  // below every score's key

  float scores[kLaneExperts];
  int expert = 0;
  float score = minus_infinity();
  float shared_score = 0.f;

  // `row` is the row's scores from router.cu.
  __device__ __forceinline__ void choose(const float* row) {
    if (kSharedExpert) {
      shared_score = row[kCandidates];
      expert = kCandidates;
    }
    unsigned keys[kLaneExperts];
#pragma unroll
    for (int i = 0; i < kLaneExperts; ++i) {
      const bool exists = i * 32 + lane_index() < kCandidates;
      scores[i] = exists ? row[i * 32 + lane_index()] : minus_infinity();
      keys[i] = exists ? Max()(to_ordered(scores[i]), kTaken + 1) : kTaken;
    }
    for (int rank = 0; rank < kWinners; ++rank) {
      unsigned key = keys[0];
      unsigned own = lane_index();
#pragma unroll
      for (int i = 1; i < kLaneExperts; ++i) {
        if (keys[i] > key) own = i * 32 + lane_index();
        key = Max()(key, keys[i]);
      }
      const unsigned best = warp_max_unsigned(key);
      const int winner = ~warp_max_unsigned(key == best ? ~own : 0);
#pragma unroll
      for (int i = 0; i < kLaneExperts; ++i) {
        if (i * 32 + lane_index() == winner) keys[i] = kTaken;
      }
      if (lane_index() == rank) {
        expert = winner;
        score = from_ordered(best);
      }
    }
  }

  __device__ __forceinline__ int expert_of(int rank) const {
    return __shfl_sync(kAllLanes, expert, rank);
  }

  // The lane's gate: a softmax over the chosen experts or, without kRenormalize, over all the
  // candidates. The shared expert's is a sigmoid.
  __device__ __forceinline__ float gate(float inverse_rms) const {
    const float to_exponent = kBiasedScores ? kLog2E : inverse_rms * kLog2E;
    const float best = __shfl_sync(kAllLanes, score, 0);
    const float mass = fast_exp2((score - best) * to_exponent);
    float total = kRenormalize ? mass : 0.f;
#pragma unroll
    for (int i = 0; !kRenormalize && i < kLaneExperts; ++i)
      total += fast_exp2((scores[i] - best) * to_exponent);
    const float share = mass * fast_reciprocal(reduce_lanes(total, Add()));
    return kSharedExpert && lane_index() == kWinners ? sigmoid(shared_score * inverse_rms) : share;
  }

  // `scales` is [kExperts], or null without kScaledGates.
  __device__ __forceinline__ float scaled_gate(float inverse_rms, const float* scales) const {
    return kScaledGates ? gate(inverse_rms) * scales[expert] : gate(inverse_rms);
  }

  static __device__ __forceinline__ void prefetch_scales(const float* scales) {
    if (kScaledGates && warp_index() == 0) prefetch_to_l2(scales, (kExperts + 3) / 4 * 16);
  }
};
