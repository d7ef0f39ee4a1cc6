// RMSNorm of one row by one block of kSlices warps. Thread i holds columns 8i to 8i + 7; columns
// from kHidden on are zero.
#pragma once
#include "format.cuh"

constexpr int kWidth = kSlices * kSliceColumns;

// Writes the normalised row as a matmul input, and returns 1 / rms.
__device__ __forceinline__ float normalize(int4* inputs, Octet octet, const Octet& weights,
                                           float epsilon) {
  float squares = 0.f;
#pragma unroll
  for (int i = 0; i < 8; ++i) squares = fmaf(octet.value[i], octet.value[i], squares);
  const float total = reduce_block<kSlices>(squares, Add());
  // Adding 0 * total turns an overflow into NaN, where it would give a row of zeros.
  const float inverse_rms = fmaf(0.f, total, fast_rsqrt(fmaf(total, 1.f / kHidden, epsilon)));
#pragma unroll
  for (int i = 0; i < 8; ++i) octet.value[i] = octet.value[i] * inverse_rms * weights.value[i];
  Inputs::store(input_row<Inputs, kSlices>(inputs, blockIdx.x), kSlices, threadIdx.x * 8, octet);
  return inverse_rms;
}
