// Gives the values of matmul inputs, for cudarun.ops: the inverse of pack_inputs.cu.
//   values  [rows, kSlices * 256] f32
//   inputs  [rows] matmul input rows
// One warp per slice of a row.
#include "format.cuh"

extern "C" __global__ void __launch_bounds__(32) unpack_inputs(float* values, const int4* inputs) {
  const size_t row = blockIdx.x;
  const int column = blockIdx.y * kSliceColumns + lane_index() * 8;
  const Octet octet = Format::load(input_row<Format, kSlices>(inputs, row), kSlices, column);
  store_octet(values + row * kSlices * kSliceColumns + column, octet);
}
