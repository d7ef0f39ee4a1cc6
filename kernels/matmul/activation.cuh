// The functions that a matmul's epilogues apply to its results.
#pragma once
#include "gates.cuh"

// How a gate joins its up value. cudarun/model/blocks/activation.py has the formulas.
enum Activation { kSilu, kGelu, kClampedSilu };

// Unlike fminf and fmaxf, these keep a NaN.
__device__ __forceinline__ float at_most(float x, float limit) { return x > limit ? limit : x; }
__device__ __forceinline__ float at_least(float x, float limit) { return x < limit ? limit : x; }

__device__ __forceinline__ float activate(float gate, float up) {
  if (kActivation == kGelu) {                 // (1 + tanh(x)) / 2 = sigmoid(2x)
    constexpr float kLinear = 1.5957691216f;  // 2 * sqrt(2 / pi)
    constexpr float kCubic = 0.044715f * kLinear;
    return gate * sigmoid(gate * fmaf(gate * gate, kCubic, kLinear)) * up;
  }
  if (kActivation == kClampedSilu) {
    constexpr float kLimit = 7.f;
    constexpr float kSlope = 1.702f;
    gate = at_most(gate, kLimit);
    return gate * sigmoid(kSlope * gate) * (at_least(at_most(up, kLimit), -kLimit) + 1.f);
  }
  return silu(gate) * up;
}

// cap * tanh(x / cap)
__device__ __forceinline__ float soft_cap(float x, float cap) {
  return fmaf(sigmoid(x * (2.f * fast_reciprocal(cap))), 2.f * cap, -cap);
}
