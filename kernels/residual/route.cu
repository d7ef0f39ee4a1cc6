// Normalises each row for the experts, picks its kTopK experts, and groups the rows by expert.
//   inputs         [rows] matmul input rows
//   choices, gates [rows, kTopK], the best expert first; ties go to the lower index
//   counts         [kExperts], zero on entry
//   members        [kExperts, capacity] of row * kTopK + rank
//   scores         [rows, kExperts] from the router
//   expert_scales  see routing.cuh
//   expert_weights the experts' first matrices; see bring_weights_near
// One block per row: kSlices warps normalise, and the first also routes. The order within an
// expert's members varies from run to run, and no result depends on it.
#include "norm.cuh"
#include "routing.cuh"

// The memory is idle while rows are routed. Where nearly every expert will have some row, patches
// of their weights can come to L2 meanwhile. They are far apart, so that the matmul keeps the
// memory busy while it reads them.
__device__ __forceinline__ void bring_weights_near(const char* weights, int patches) {
  for (int patch = blockIdx.x * kSlices + warp_index(); patch < patches;
       patch += gridDim.x * kSlices) {
    prefetch_to_l2(weights + static_cast<size_t>(patch) * kPatchStride, kPatchBytes);
  }
}

extern "C" __global__ void __launch_bounds__(kSlices * 32)
    route(int4* inputs, int* choices, float* gates, int* counts, int* members,
          const float* residual, const float* norm_weights, const float* scores,
          const int* row_count, int capacity, float epsilon, const float* expert_scales,
          const char* expert_weights, int patches) {
  let_next_kernel_start();
  bring_weights_near(expert_weights, patches);
  const int row = blockIdx.x;
  if (row >= *row_count) return;
  const Octet weights = load_octet(norm_weights + threadIdx.x * 8);
  if (row == 0) RowRouting::prefetch_scales(expert_scales);
  wait_for_previous_kernel();

  const Octet octet = load_octet(residual + row * kWidth + threadIdx.x * 8);
  const bool chooses = threadIdx.x < kTopK;
  RowRouting routing;
  int place = 0;
  if (warp_index() == 0) {
    routing.choose(scores + row * kExperts);
    if (chooses) place = atomicAdd(counts + routing.expert, 1);
  }
  const float inverse_rms = normalize(inputs, octet, weights, epsilon);
  if (warp_index() > 0) return;

  const float gate = routing.scaled_gate(inverse_rms, expert_scales);
  if (!chooses) return;
  const int pair = row * kTopK + lane_index();
  choices[pair] = routing.expert;
  gates[pair] = gate;
  members[routing.expert * capacity + place] = pair;
}
