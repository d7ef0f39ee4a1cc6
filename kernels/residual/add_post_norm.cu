// Ends a block whose result has a norm of its own, as Gemma's do, and begins the next:
//   residual = (residual + post_norm(result)) * layer_scale,  inputs = norm(residual)
// With experts (kTopK > 0), `result` is that of the dense network beside them, and first becomes
//   dense_norm(result) + experts_norm(the experts' gated sum)
//   inputs          [rows] matmul input rows
//   residual        [rows, kWidth] f32, updated in place
//   result          [rows, kWidth] f32
//   post_weights    [kWidth] of post_norm; with experts, then of dense_norm and of experts_norm
//   layer_scale     [1], or null
//   expert_outputs  see mixture.cuh; if `gates` is null, their gated sum: [rows, kWidth] f32
// One block per row.
#include "mixture.cuh"

__device__ __forceinline__ Octet add(Octet first, const Octet& second) {
#pragma unroll
  for (int i = 0; i < 8; ++i) first.value[i] += second.value[i];
  return first;
}

__device__ __forceinline__ Octet rms_norm(const Octet& octet, const Octet& weights, float epsilon) {
  return apply_norm(octet, inverse_rms_of(octet, epsilon), weights);
}

extern "C" __global__ void __launch_bounds__(kSlices * 32, 1)
    add_post_norm(int4* inputs, float* residual, const float* norm_weights, const float* result,
                  const float* post_weights, const float* layer_scale, const void* expert_outputs,
                  const float* gates, const int* row_count, float epsilon) {
  let_next_kernel_start();
  if (blockIdx.x >= *row_count) return;
  const size_t row = blockIdx.x;
  const int column = threadIdx.x * 8;
  const size_t index = row * kWidth + column;
  const Octet weights = load_octet(norm_weights + column);
  const Octet of_post = load_octet(post_weights + column);
  const Octet of_dense = kTopK > 0 ? load_octet(post_weights + kWidth + column) : Octet{};
  const Octet of_experts = kTopK > 0 ? load_octet(post_weights + 2 * kWidth + column) : Octet{};
  const float scale = layer_scale ? *layer_scale : 1.f;
  wait_for_previous_kernel();

  Octet octet = load_octet(residual + index);
  Octet added = load_octet(result + index);
  if (kTopK > 0) {
    const Octet mixed = gates ? mix_outputs(expert_outputs, gates, row, column)
                              : load_octet(static_cast<const float*>(expert_outputs) + index);
    added = rms_norm(added, of_dense, epsilon);
    added = add(added, rms_norm(mixed, of_experts, epsilon));
  }
  octet = add(octet, rms_norm(added, of_post, epsilon));
#pragma unroll
  for (int i = 0; i < 8; ++i) octet.value[i] *= scale;
  store_octet(residual + index, octet);
  normalize(inputs, octet, weights, epsilon);
}
