// Starts the residual stream from each row's token.
//   residual      [rows, kSlices * 256] f32
//   table         the packed embedding matrix
//   tokens        [rows]; a negative one stands for last_samples[slots[row]]
// One block per row, one warp per slice.
#include "format.cuh"

extern "C" __global__ void __launch_bounds__(kSlices * 32)
    embed(float* residual, const int4* table, const int* tokens, const int* slots,
          const int* last_samples, const int* row_count, float scale) {
  let_next_kernel_start();
  wait_for_previous_kernel();
  const int row = blockIdx.x;
  if (row >= *row_count) return;
  const int token = tokens[row] < 0 ? last_samples[slots[row]] : tokens[row];
  const size_t unit = static_cast<size_t>(token / kTileRows) * kSlices + warp_index();
  Octet octet = Weights::load(table + unit * Weights::kUnitWords, token % kTileRows);
  // A rotated format spreads its rounding over the padding too, which has to be zero.
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    octet.value[i] = threadIdx.x * 8 + i < kHidden ? octet.value[i] * scale : 0.f;
  }
  store_octet(residual + (row * kSlices * 32 + threadIdx.x) * 8, octet);
}
