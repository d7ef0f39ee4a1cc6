// Rounds rows to matmul inputs, for cudarun.ops. In the model, the kernel that makes a row does so.
//   inputs  [rows] matmul input rows
//   values  [rows, kSlices * 256] f32
// One warp per slice of a row.
#include "format.cuh"

extern "C" __global__ void __launch_bounds__(32) pack_inputs(int4* inputs, const float* values) {
  const size_t row = blockIdx.x;
  const int column = blockIdx.y * kSliceColumns + lane_index() * 8;
  const Octet octet = load_octet(values + row * kSlices * kSliceColumns + column);
  Format::store(input_row<Format, kSlices>(inputs, row), kSlices, column, octet);
}
