// Adds the expert outputs to the residual stream (if kTopK > 0), then normalises and quantises it.
//   inputs          [rows] matmul input rows
//   residual        [rows, kWidth] f32, updated in place
//   expert_outputs  with their gates; see mixture.cuh
//   source_rows     [rows], or null: which residual row each input row comes from (kTopK = 0 only)
// One block per row.
#include "mixture.cuh"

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
    const Octet mixed = mix_outputs(expert_outputs, gates, row, column);
#pragma unroll
    for (int i = 0; i < 8; ++i) octet.value[i] = fmaf(mixed.value[i], scale, octet.value[i]);
    store_octet(residual + row * kWidth + column, octet);
  }
  normalize(inputs, octet, weights, epsilon);
}
