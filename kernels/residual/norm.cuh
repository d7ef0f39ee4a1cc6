// RMSNorm of one row. Columns from kHidden on are zero.
#pragma once
#include "format.cuh"
#include "octet_norm.cuh"

constexpr int kWidth = kSlices * kSliceColumns;

// Adding 0 * squares turns an overflow into NaN, where it would give a row of zeros.
__device__ __forceinline__ float to_inverse_rms(float squares, float epsilon) {
  return fmaf(0.f, squares, fast_rsqrt(fmaf(squares, 1.f / kHidden, epsilon)));
}

// This and the next are for a block of kSlices warps, in which thread i holds columns 8i to 8i + 7.
__device__ __forceinline__ float inverse_rms_of(const Octet& octet, float epsilon) {
  return to_inverse_rms(reduce_block<kSlices>(sum_of_squares(octet), Add()), epsilon);
}

// Writes the normalised row as row blockIdx.x of the inputs, and returns 1 / rms.
__device__ __forceinline__ float normalize(int4* inputs, const Octet& octet, const Octet& weights,
                                           float epsilon) {
  const float inverse_rms = inverse_rms_of(octet, epsilon);
  Inputs::store(input_row<Inputs, kSlices>(inputs, blockIdx.x), kSlices, threadIdx.x * 8,
                apply_norm(octet, inverse_rms, weights));
  return inverse_rms;
}
