// One row's choice of kTopK experts, by one warp. Ties go to the lower index.
// With kSharedExpert, the last of the kExperts does not compete: it always takes the last rank.
// The scores have yet to be multiplied by the row's 1 / rms, unless they are kBiasedScores.
#pragma once
#include "gates.cuh"

constexpr int kCandidates = kExperts - kSharedExpert;
constexpr int kWinners = kTopK - kSharedExpert;

constexpr int kLaneExperts = kCandidates > 32 ? (kCandidates + 31) / 32 : 1;

// A lane's candidates, the best first. Lanes hold the experts in order.
struct Ranking {
  static constexpr unsigned kNone = 0;  // below every score's key

  unsigned keys[kLaneExperts];
  int experts[kLaneExperts];

  __device__ __forceinline__ explicit Ranking(const float (&scores)[kLaneExperts]) {
#pragma unroll
    for (int i = 0; i < kLaneExperts; ++i) {
      experts[i] = lane_index() * kLaneExperts + i;
      keys[i] = experts[i] < kCandidates ? Max()(to_ordered(scores[i]), kNone + 1) : kNone;
#pragma unroll
      for (int place = i; place > 0; --place) order_pair(place - 1);
    }
  }

  __device__ __forceinline__ void order_pair(int first) {
    const bool swaps = keys[first + 1] > keys[first];
    const unsigned key = keys[first];
    const int expert = experts[first];
    keys[first] = swaps ? keys[first + 1] : key;
    keys[first + 1] = swaps ? key : keys[first + 1];
    experts[first] = swaps ? experts[first + 1] : expert;
    experts[first + 1] = swaps ? expert : experts[first + 1];
  }

  __device__ __forceinline__ void drop_best_if(bool drops) {
#pragma unroll
    for (int i = 0; i + 1 < kLaneExperts; ++i) {
      keys[i] = drops ? keys[i + 1] : keys[i];
      experts[i] = drops ? experts[i + 1] : experts[i];
    }
    keys[kLaneExperts - 1] = drops ? kNone : keys[kLaneExperts - 1];
  }
};

// After `choose`, lane r holds the choice of rank r. One warp of a thread block chooses.
struct RowRouting {
  static_assert(kTopK <= 32, "a lane keeps one choice");

  float scores[kLaneExperts];
  int expert = 0;
  float score = minus_infinity();
  float shared_score = 0.f;

  // The same choices, for the other warps after a barrier.
  static __device__ __forceinline__ int* by_rank() {
    __shared__ int experts[kTopK];
    return experts;
  }

  // `row` is the row's scores from the router.
  __device__ __forceinline__ void choose(const float* row) {
    if (kSharedExpert) {
      shared_score = row[kCandidates];
      if (lane_index() == 0) by_rank()[kTopK - 1] = kCandidates;
    }
#pragma unroll
    for (int i = 0; i < kLaneExperts; ++i) {
      const int index = lane_index() * kLaneExperts + i;
      scores[i] = index < kCandidates ? row[index] : minus_infinity();
    }
    Ranking own(scores);
    const unsigned lower_lanes = (1u << lane_index()) - 1;
#pragma unroll
    for (int rank = 0; rank < kWinners; ++rank) {
      const unsigned best = warp_max_unsigned(own.keys[0]);
      const unsigned holders = __ballot_sync(kAllLanes, own.keys[0] == best);
      const bool wins = own.keys[0] == best && !(holders & lower_lanes);
      if (wins) by_rank()[rank] = own.experts[0];
      own.drop_best_if(wins);
      if (lane_index() == rank) score = from_ordered(best);
    }
    __syncwarp();
    if (lane_index() < kTopK) expert = by_rank()[lane_index()];
  }

  // The whole thread block calls this, and gets the experts by rank.
  __device__ __forceinline__ const int* choose_for_block(const float* row) {
    if (same_in_warp(warp_index()) == 0) choose(row);
    __syncthreads();
    return by_rank();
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
