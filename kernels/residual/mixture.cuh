// The gated sum of a row's experts, in rank order, so that it does not depend on the batch.
//   outputs  [rows, kTopK, kWidth] f32, or with kBf16Outputs bf16
//   gates    [rows, kTopK] f32
#pragma once
#include "norm.cuh"

__device__ __forceinline__ Octet load_output(const void* outputs, size_t index) {
  if (kBf16Outputs) return from_bf16(static_cast<const uint4*>(outputs)[index / 8]);
  return load_octet(static_cast<const float*>(outputs) + index);
}

__device__ __forceinline__ Octet mix_outputs(const void* outputs, const float* gates, size_t row,
                                             int column) {
  Octet mixed = {};
#pragma unroll
  for (int rank = 0; rank < kTopK; ++rank) {
    const size_t pair = row * kTopK + rank;
    const Octet output = load_output(outputs, pair * kWidth + column);
#pragma unroll
    for (int i = 0; i < 8; ++i) mixed.value[i] = fmaf(output.value[i], gates[pair], mixed.value[i]);
  }
  return mixed;
}
