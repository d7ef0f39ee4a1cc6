// A row of the QKV matmul: kQkvWidth values, f16 or f32, with the query heads, the key heads and
// the value heads. With kOutputGate, each query head is followed by as many gates, one for each
// dimension of its result. With kValuesFromKeys there are no value heads.
//
// A layer's `parameters` are f32: the Q norm [kHeadSize], the K norm [kHeadSize], with kSinks the
// sinks [kHeads], and the biases, as a row.
#pragma once
#include "gates.cuh"
#include "kv_cache.cuh"

#if F16_QKV
using QkvValue = Bits16;
#else
using QkvValue = float;
#endif

__device__ __forceinline__ float to_float(float value) { return value; }
__device__ __forceinline__ float to_float(Bits16 f16) { return unpack_f16(f16).x; }

constexpr int kQueryStep = kOutputGate ? 2 : 1;  // in heads
constexpr int kFirstSink = 2 * kHeadSize;
constexpr int kSinkCount = kSinks ? kHeads : 0;

// What a column of a row's result is multiplied by.
__device__ __forceinline__ float output_gate(const QkvValue* qkv, size_t row, int column) {
  const int head = column / kHeadSize;
  return sigmoid(to_float(qkv[row * kQkvWidth + (head + 1) * kHeadSize + column]));
}
