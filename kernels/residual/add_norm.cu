// Adds the expert outputs to the residual stream (if kTopK > 0), then normalises and quantises it.
//   inputs          [rows] matmul input rows
//   residual        [rows, kWidth] f32, updated in place
//   expert_outputs  [rows, kTopK, kWidth] f32, or with kBf16Outputs bf16
//   gates           [rows, kTopK] f32
//   source_rows     [rows], or null: which residual row each input row comes from (kTopK = 0 only)
// One block per row. Experts are added in rank order, so the sum does not depend on the batch.
#include "norm.cuh"

__device__ __forceinline__ Octet load_output(const void* outputs, size_t index) {
  if (kBf16Outputs) return from_bf16(static_cast<const uint4*>(outputs)[index / 8]);
  return load_octet(static_cast<const float*>(outputs) + index);
}

extern "C" __global__ void __launch_bounds__(kSlices * 32, 1)
    add_norm(int4* inputs, float* residual, const float* norm_weights, const void* expert_outputs,
             const float* gates, const int* source_rows, const int* row_count, float scale,
             float epsilon) {
  let_next_kernel_start();
  if (blockIdx.x >= *row_count) return;
  const size_t row = source_rows ? source_rows[blockIdx.x] : blockIdx.x;
  const int column = threadIdx.x * 8;
  const Octet weights = load_octet(norm_weights + column);
  wait_for_previous_kernel();

  Octet octet = load_octet(residual + row * kWidth + column);
  if (kTopK > 0) {
    Octet mixed = {};
#pragma unroll
    for (int rank = 0; rank < kTopK; ++rank) {
      const size_t pair = row * kTopK + rank;
      const Octet output = load_output(expert_outputs, pair * kWidth + column);
#pragma unroll
      for (int i = 0; i < 8; ++i)
        mixed.value[i] = fmaf(output.value[i], gates[pair], mixed.value[i]);
    }
#pragma unroll
    for (int i = 0; i < 8; ++i) octet.value[i] = fmaf(mixed.value[i], scale, octet.value[i]);
    store_octet(residual + row * kWidth + column, octet);
  }
  normalize(inputs, octet, weights, epsilon);
}
