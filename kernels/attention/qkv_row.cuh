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

// What kColumns adjacent columns of a row's result are multiplied by. They take one load.
template <int kColumns>
struct __align__(kColumns == 8 ? 16 : sizeof(QkvValue)) OutputGates {
  QkvValue values[kColumns];

  static __device__ __forceinline__ OutputGates load(const QkvValue* qkv, size_t row, int column) {
    const int head = column / kHeadSize;
    return *reinterpret_cast<const OutputGates*>(qkv + row * kQkvWidth + (head + 1) * kHeadSize +
                                                 column);
  }

  __device__ __forceinline__ void apply(float (&results)[kColumns]) const {
#pragma unroll
    for (int i = 0; i < kColumns; ++i) results[i] *= sigmoid(to_float(values[i]));
  }
};
