// Normalises each row for the experts, picks its kTopK experts, and groups the rows by expert.
//   inputs         [rows] matmul input rows
//   choices, gates [rows, kTopK], the best expert first; ties go to the lower index
//   counts         [kExperts], zero on entry
//   members        [kExperts, capacity] of row * kTopK + rank
//   scores         [rows, kExperts] from router.cu
// One block per row: kSlices warps normalise, and the first also routes. The order within an
// expert's members varies from run to run, and no result depends on it.
#include "norm.cuh"

constexpr int kLaneExperts = (kExperts + 31) / 32;
constexpr unsigned kTaken = 0;  // below every score's key

struct Choice {
  int expert;
  float score;
};

// Lane r returns the choice of rank r.
__device__ __forceinline__ Choice choose(const float (&scores)[kLaneExperts]) {
  unsigned keys[kLaneExperts];
#pragma unroll
  for (int i = 0; i < kLaneExperts; ++i) {
    keys[i] = i * 32 + lane_index() < kExperts ? Max()(to_ordered(scores[i]), kTaken + 1) : kTaken;
  }
  Choice own = {0, minus_infinity()};
  for (int rank = 0; rank < kTopK; ++rank) {
    unsigned key = keys[0];
    unsigned expert = lane_index();
#pragma unroll
    for (int i = 1; i < kLaneExperts; ++i) {
      if (keys[i] > key) expert = i * 32 + lane_index();
      key = Max()(key, keys[i]);
    }
    const unsigned best = warp_max_unsigned(key);
    const int winner = ~warp_max_unsigned(key == best ? ~expert : 0);
#pragma unroll
    for (int i = 0; i < kLaneExperts; ++i) {
      if (i * 32 + lane_index() == winner) keys[i] = kTaken;
    }
    if (lane_index() == rank) own = {winner, from_ordered(best)};
  }
  return own;
}

extern "C" __global__ void __launch_bounds__(kSlices * 32)
    route(int4* inputs, int* choices, float* gates, int* counts, int* members,
          const float* residual, const float* norm_weights, const float* scores,
          const int* row_count, int capacity, float epsilon) {
  static_assert(kTopK <= 32, "a lane keeps one choice");
  let_next_kernel_start();
  const int row = blockIdx.x;
  if (row >= *row_count) return;
  const Octet weights = load_octet(norm_weights + threadIdx.x * 8);
  wait_for_previous_kernel();

  const Octet octet = load_octet(residual + row * kWidth + threadIdx.x * 8);
  const bool chooses = threadIdx.x < kTopK;
  float own_scores[kLaneExperts];
  Choice choice;
  int place = 0;
  if (warp_index() == 0) {
#pragma unroll
    for (int i = 0; i < kLaneExperts; ++i) {
      const int expert = i * 32 + lane_index();
      own_scores[i] = expert < kExperts ? scores[row * kExperts + expert] : minus_infinity();
    }
    choice = choose(own_scores);
    if (chooses) place = atomicAdd(counts + choice.expert, 1);
  }
  const float to_exponent = normalize(inputs, octet, weights, epsilon) * kLog2E;
  if (warp_index() > 0) return;

  const float best = __shfl_sync(kAllLanes, choice.score, 0);
  const float gate = fast_exp2((choice.score - best) * to_exponent);
  float total = kRenormalize ? gate : 0.f;
  if (!kRenormalize) {
#pragma unroll
    for (int i = 0; i < kLaneExperts; ++i) total += fast_exp2((own_scores[i] - best) * to_exponent);
  }
  total = reduce_lanes(total, Add());
  if (!chooses) return;
  const int pair = row * kTopK + lane_index();
  choices[pair] = choice.expert;
  gates[pair] = gate * fast_reciprocal(total);
  members[choice.expert * capacity + place] = pair;
}
