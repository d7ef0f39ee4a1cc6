// Rounds float32 rows to matmul inputs. It serves cudarun.ops, and a SwiGLU whose thread blocks
// hold too few outputs to round them.
//   inputs  [rows] matmul input rows
//   values  [rows, kSlices * 256] f32, where rows = *row_count * kFanOut
// One warp per slice of a row.
#include "format.cuh"

extern "C" __global__ void __launch_bounds__(kWarps * 32)
    pack_inputs(int4* inputs, const float* values, const int* row_count) {
  let_next_kernel_start();
  const int index = blockIdx.x * kWarps + warp_index();
  const size_t row = index / kSlices;
  if (row >= *row_count * kFanOut) return;
  const int column = index % kSlices * kSliceColumns + lane_index() * 8;
  wait_for_previous_kernel();
  const Octet octet = load_octet(values + row * kSlices * kSliceColumns + column);
  Inputs::store(input_row<Inputs, kSlices>(inputs, row), kSlices, column, octet);
}
