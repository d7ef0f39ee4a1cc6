// Gives the exact values of a packed matrix, for cudarun.ops: the inverse of pack.cu.
//   values  [rows, kSlices * 256] f32
//   packed  [rows / 16][kSlices] units
// One warp per slice of a row.
#include "format.cuh"

extern "C" __global__ void __launch_bounds__(32) unpack(float* values, const int4* packed) {
  const size_t row = blockIdx.x;
  const int4* unit = packed + (row / kTileRows * kSlices + blockIdx.y) * Format::kUnitWords;
  const int column = blockIdx.y * kSliceColumns + lane_index() * 8;
  store_octet(values + row * kSlices * kSliceColumns + column, Format::load(unit, row % kTileRows));
}
