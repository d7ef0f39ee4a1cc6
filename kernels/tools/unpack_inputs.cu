// Gives the exact values of matmul inputs, for cudarun.ops: the inverse of store_input.
//   values  [rows, kSlices * 256] f32
//   inputs  [rows] matmul input rows
// One warp per slice of a row.
#include "format.cuh"

__device__ __forceinline__ float input_value(const int4* row, int column) {
#if BF16_WEIGHTS
  return __uint_as_float(static_cast<unsigned>(reinterpret_cast<const Bits16*>(row)[column]) << 16);
#else
  const int block = column / 32;
  const int octet = block / 4 * 16 + column % 32 / 8 * 4 + block % 4;
  const float scale = reinterpret_cast<const float*>(row + kSlices * kValueWords)[block];
  return reinterpret_cast<const signed char*>(row)[octet * 8 + column % 8] * scale;
#endif
}

extern "C" __global__ void __launch_bounds__(32) unpack_inputs(float* values, const int4* inputs) {
  const size_t row = blockIdx.x;
  const int column = blockIdx.y * kSliceColumns + lane_index() * 8;
  Octet octet;
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    octet.value[i] = input_value(inputs + row * kInputRowWords<kSlices>, column + i);
  }
  store_octet(values + row * kSlices * kSliceColumns + column, octet);
}
