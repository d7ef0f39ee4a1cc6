// The router's product in float32, before the norm's 1 / rms, which route.cu applies.
//   scores    [rows, kExperts] f32
//   counts    [kExperts], cleared for route.cu
//   weights   [kExperts, kWidth] f32, already multiplied by the norm's weights
//   residual  [rows, kWidth] f32
// With kBiasedScores, [kExperts] biases follow the weights. The order of the experts then depends
// on 1 / rms, so this kernel applies it, and adds the biases.
// A warp owns kWarpExperts x kWarpRows scores, and a thread block is kRowWarps such warps by rows
// and the rest by experts, so that they share their operands in L1. Whatever the sizes, each lane
// sums the same columns in the same order.
#include "lane_sums.cuh"

__device__ __forceinline__ void add_product(float& sum, const float4& first, const float4& second) {
  sum = fmaf(first.x, second.x, sum);
  sum = fmaf(first.y, second.y, sum);
  sum = fmaf(first.z, second.z, sum);
  sum = fmaf(first.w, second.w, sum);
}

extern "C" __global__ void __launch_bounds__(kWarps * 32, 1)
    router(float* scores, int* counts, const float4* weights, const float4* residual,
           const int* row_count, float epsilon) {
  constexpr int kRowWords = kWidth / 4;
  let_next_kernel_start();
  const int first_expert =
      (blockIdx.x * (kWarps / kRowWarps) + warp_index() / kRowWarps) * kWarpExperts;
  const int first_row = (blockIdx.y * kRowWarps + warp_index() % kRowWarps) * kWarpRows;
  const int rows = *row_count;
  if (first_expert >= kExperts || first_row >= rows) return;
  const int experts = min(kWarpExperts, kExperts - first_expert);
  weights += first_expert * kRowWords;
  if (first_row == 0) prefetch_to_l2(weights, experts * kWidth * 4);
  constexpr int kScores = kWarpRows * kWarpExperts;
  float biases[(kScores + 31) / 32];
#pragma unroll
  for (int i = 0; kBiasedScores && i < (kScores + 31) / 32; ++i) {
    const float* all =
        reinterpret_cast<const float*>(weights + (kExperts - first_expert) * kRowWords);
    biases[i] =
        all[first_expert + min((lane_index() * kScores / 32 + i) % kWarpExperts, experts - 1)];
  }
  wait_for_previous_kernel();

  float sums[kScores] = {};
  float squares[kWarpRows] = {};
#pragma unroll kDepth
  for (int step = 0; step < kRowWords / 32; ++step) {
    const int word = step * 32 + lane_index();
    float4 weight[kWarpExperts];
#pragma unroll
    for (int e = 0; e < kWarpExperts; ++e)
      weight[e] = weights[min(e, experts - 1) * kRowWords + word];
#pragma unroll
    for (int r = 0; r < kWarpRows; ++r) {
      const float4 value = residual[min(first_row + r, rows - 1) * kRowWords + word];
#pragma unroll
      for (int e = 0; e < kWarpExperts; ++e)
        add_product(sums[r * kWarpExperts + e], weight[e], value);
      if (kBiasedScores) add_product(squares[r], value, value);
    }
  }

  sum_over_lanes<kScores>(sums);
  if (kBiasedScores) {
    sum_over_lanes<kWarpRows>(squares);  // a lane's scores are all of the row that this gives it
    const float inverse_rms = fast_rsqrt(fmaf(squares[0], 1.f / kHidden, epsilon));
#pragma unroll
    for (int i = 0; i < (kScores + 31) / 32; ++i) sums[i] = fmaf(sums[i], inverse_rms, biases[i]);
  }
#pragma unroll
  for (int i = 0; i < (kScores + 31) / 32; ++i) {
    const int score = lane_index() * kScores / 32 + i;
    const int row = first_row + score / kWarpExperts;
    const bool is_first_holder = lane_index() * kScores % 32 == 0;
    if (is_first_holder && score % kWarpExperts < experts && row < rows) {
      scores[row * kExperts + first_expert + score % kWarpExperts] = sums[i];
    }
  }
  if (first_row == 0 && lane_index() < experts) counts[first_expert + lane_index()] = 0;
}
