// The smooth functions with which one value gates another.
#pragma once
#include "common.cuh"

__device__ __forceinline__ float sigmoid(float x) {
  return fast_reciprocal(1.f + fast_exp2(-x * kLog2E));
}

__device__ __forceinline__ float silu(float x) { return x * sigmoid(x); }

// log(1 + e^x), in a form that cannot overflow.
__device__ __forceinline__ float softplus(float x) {
  const float remainder = log1pf(expf(-fabsf(x)));
  return x > 0.f ? x + remainder : remainder;
}
