// A row of the QKV matmul: kQkvWidth floats, with the query heads, the key heads and the value
// heads. With kOutputGate, each query head is followed by as many gates, one for each dimension of
// its result.
#pragma once
#include "gates.cuh"
#include "kv_cache.cuh"

constexpr int kQueryStep = kOutputGate ? 2 : 1;  // in heads

// What a column of a row's result is multiplied by.
__device__ __forceinline__ float output_gate(const float* qkv, size_t row, int column) {
  const int head = column / kHeadSize;
  return sigmoid(qkv[row * kQkvWidth + (head + 1) * kHeadSize + column]);
}
