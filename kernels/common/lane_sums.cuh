// Many sums over the same lanes, in fewer shuffles than one by one.
#pragma once
#include "common.cuh"

// Sums each of kCount values over each run of kLanes adjacent lanes, to the same bits as
// reduce_lanes. In each round a lane keeps half of its values and trades the rest, so lane i of a
// run ends with the sums from i * kCount / kLanes on, at the start of `values`.
template <int kCount, int kLanes = 32>
__device__ __forceinline__ void sum_over_lanes(float* values) {
  constexpr int kKept = (kCount + 1) / 2;
  constexpr int kDistance = kLanes / 2;
  const bool is_upper = lane_index() & kDistance;
#pragma unroll
  for (int i = 0; i < kKept; ++i) {
    const float lower = values[i];
    const float upper = values[i + kCount - kKept];
    values[i] = (is_upper ? upper : lower) +
                __shfl_xor_sync(kAllLanes, is_upper ? lower : upper, kDistance);
  }
  if constexpr (kDistance > 1) sum_over_lanes<kKept, kDistance>(values);
}
