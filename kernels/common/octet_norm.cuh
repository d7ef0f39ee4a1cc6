// A thread's share of an RMSNorm, before and after the sum over the threads.
#pragma once
#include "common.cuh"

__device__ __forceinline__ float sum_of_squares(const Octet& octet) {
  float squares = 0.f;
#pragma unroll
  for (int i = 0; i < 8; ++i) squares = fmaf(octet.value[i], octet.value[i], squares);
  return squares;
}

__device__ __forceinline__ Octet apply_norm(Octet octet, float inverse_rms, const Octet& weights) {
#pragma unroll
  for (int i = 0; i < 8; ++i) octet.value[i] = octet.value[i] * inverse_rms * weights.value[i];
  return octet;
}
