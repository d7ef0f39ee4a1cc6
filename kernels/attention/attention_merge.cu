// Folds each row's attention parts in order, and writes the result as a matmul input row.
//   spans  [rows]: the row's first part and how many it has; none if it is finished already
// blockIdx.y is the row. A thread owns kThreadColumns columns: 8 for throughput, or 1 to spread a
// few long rows over the GPU.
#include "attention.cuh"

constexpr int kMergeThreads = 256;
constexpr int kLongBatch = kThreadColumns == 1 ? 32 : 8;

struct __align__(kThreadColumns == 1 ? 4 : 16) Columns {
  float value[kThreadColumns];
};

// Folds whole batches of parts, loading all of a batch before it folds any.
template <int kBatch, class LoadPart>
__device__ __forceinline__ void fold_parts(Softmax& softmax, Columns& own, int& part, int parts,
                                           LoadPart load_part) {
#pragma unroll 1
  for (; part + kBatch <= parts; part += kBatch) {
    Softmax softmaxes[kBatch];
    Columns outputs[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) load_part(part + i, softmaxes[i], outputs[i]);
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const Fold fold(softmax, softmaxes[i]);
#pragma unroll
      for (int c = 0; c < kThreadColumns; ++c)
        own.value[c] = fold(own.value[c], outputs[i].value[c]);
    }
  }
}

extern "C" __global__ void __launch_bounds__(kMergeThreads, 2)
    attention_merge(int4* inputs, const float* part_outputs, const Softmax* part_softmaxes,
                    const int2* spans, const int* row_count) {
  let_next_kernel_start();
  const int row = blockIdx.y;
  if (row >= *row_count || spans[row].y == 0) return;
  const int first_column = blockIdx.x * kMergeThreads * kThreadColumns;
  const int column = first_column + threadIdx.x * kThreadColumns;
  const int parts = column < kColumns ? spans[row].y : 0;
  part_outputs += static_cast<size_t>(spans[row].x) * kColumns + column;
  part_softmaxes += static_cast<size_t>(spans[row].x) * kHeads + column / kHeadSize;
  wait_for_previous_kernel();

  Softmax softmax = {kNoMaximum, 0.f};
  Columns own = {};
  const auto load_part = [&](int part, Softmax& part_softmax, Columns& output) {
    part_softmax = part_softmaxes[part * kHeads];
    output = *reinterpret_cast<const Columns*>(part_outputs + part * kColumns);
  };
  int part = 0;
  fold_parts<kLongBatch>(softmax, own, part, parts, load_part);
  fold_parts<4>(softmax, own, part, parts, load_part);
  fold_parts<1>(softmax, own, part, parts, load_part);
  const float inverse = parts > 0 ? fast_reciprocal(softmax.sum) : 0.f;
#pragma unroll
  for (int c = 0; c < kThreadColumns; ++c) own.value[c] *= inverse;

  __shared__ __align__(16) Columns merged[kMergeThreads];
  merged[threadIdx.x] = own;
  __syncthreads();
  const int octet = threadIdx.x * 8;
  if (octet >= kMergeThreads * kThreadColumns ||
      first_column + octet >= kInputSlices * kSliceColumns) {
    return;
  }
  store_input(inputs + row * kInputRowWords<kInputSlices>, kInputSlices, first_column + octet,
              load_octet(reinterpret_cast<const float*>(merged) + octet));
}
