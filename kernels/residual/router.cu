// The router's product in float32, before the norm's 1 / rms, which route.cu applies.
//   scores    [rows, kExperts] f32
//   counts    [kExperts], cleared for route.cu
//   weights   [kExperts, kWidth] f32, already multiplied by the norm's weights
//   residual  [rows, kWidth] f32
// A warp owns kWarpExperts x kWarpRows scores, and a thread block is kRowWarps such warps by rows
// and the rest by experts, so that they share their operands in L1. Whatever the sizes, each lane
// sums the same columns in the same order.
#include "common.cuh"

extern "C" __global__ void __launch_bounds__(kWarps * 32, 1)
    router(float* scores, int* counts, const float4* weights, const float4* residual,
           const int* row_count) {
  constexpr int kRowWords = kWidth / 4;
  constexpr int kUnroll = kWarpExperts * kWarpRows > 16 ? 2 : 32 / (kWarpExperts + kWarpRows);
  let_next_kernel_start();
  const int first_expert =
      (blockIdx.x * (kWarps / kRowWarps) + warp_index() / kRowWarps) * kWarpExperts;
  const int first_row = (blockIdx.y * kRowWarps + warp_index() % kRowWarps) * kWarpRows;
  const int rows = *row_count;
  if (first_expert >= kExperts || first_row >= rows) return;
  const int experts = min(kWarpExperts, kExperts - first_expert);
  weights += first_expert * kRowWords;
  if (first_row == 0) prefetch_to_l2(weights, experts * kWidth * 4);
  wait_for_previous_kernel();

  float sum[kWarpRows][kWarpExperts] = {};
#pragma unroll kUnroll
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
      for (int e = 0; e < kWarpExperts; ++e) {
        sum[r][e] = fmaf(weight[e].x, value.x, sum[r][e]);
        sum[r][e] = fmaf(weight[e].y, value.y, sum[r][e]);
        sum[r][e] = fmaf(weight[e].z, value.z, sum[r][e]);
        sum[r][e] = fmaf(weight[e].w, value.w, sum[r][e]);
      }
    }
  }

#pragma unroll
  for (int r = 0; r < kWarpRows; ++r) {
    float own = 0.f;  // lane e keeps expert e
#pragma unroll
    for (int e = 0; e < kWarpExperts; ++e) {
      const float total = reduce_lanes(sum[r][e], Add());
      if (lane_index() == e) own = total;
    }
    if (lane_index() < experts && first_row + r < rows) {
      scores[(first_row + r) * kExperts + first_expert + lane_index()] = own;
    }
  }
  if (first_row == 0 && lane_index() < experts) counts[first_expert + lane_index()] = 0;
}
