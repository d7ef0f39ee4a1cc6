// Folds each row's attention partials in order, and writes the result as a matmul input row.
//   qkv, parameters  as in qkv_row.cuh, for the gates and the sinks
//   spans            [rows]: the row's first partial and how many it has; none if it is finished
//   already
// blockIdx.y is the row. A thread owns kThreadColumns columns: 8 for throughput, or 1 to spread a
// few long rows over the GPU.
#include "attention.cuh"

constexpr int kLongBatch = kThreadColumns == 1 ? 64 : 8;

struct __align__(kThreadColumns == 1 ? 4 : 16) Columns {
  float value[kThreadColumns];
};

// Folds whole batches of partials, loading all of a batch before it folds any.
template <int kBatch, class LoadPartial>
__device__ __forceinline__ void fold_partials(Softmax& softmax, Columns& own, int& partial,
                                              int partials, LoadPartial load_partial) {
#pragma unroll 1
  for (; partial + kBatch <= partials; partial += kBatch) {
    Softmax softmaxes[kBatch];
    Columns outputs[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) load_partial(partial + i, softmaxes[i], outputs[i]);
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const Fold fold(softmax, softmaxes[i]);
#pragma unroll
      for (int c = 0; c < kThreadColumns; ++c)
        own.value[c] = fold(own.value[c], outputs[i].value[c]);
    }
  }
}

extern "C" __global__ void __launch_bounds__(kThreads, 2)
    attention_merge(int4* inputs, const float* partial_outputs, const Softmax* partial_softmaxes,
                    const int2* spans, const int* row_count, const float* qkv,
                    const float* parameters) {
  let_next_kernel_start();
  const int row = blockIdx.y;
  if (row >= *row_count || spans[row].y == 0) return;
  const int first_column = blockIdx.x * kThreads * kThreadColumns;
  const int column = first_column + threadIdx.x * kThreadColumns;
  const int partials = column < kColumns ? spans[row].y : 0;
  partial_outputs += static_cast<size_t>(spans[row].x) * kColumns + column;
  partial_softmaxes += static_cast<size_t>(spans[row].x) * kHeads + column / kHeadSize;
  const float sink = partials > 0 ? load_sink(parameters, column / kHeadSize) : 0.f;
  wait_for_previous_kernel();

  Softmax softmax = {kNoMaximum, 0.f};
  Columns own = {};
  const auto load_partial = [&](int partial, Softmax& partial_softmax, Columns& output) {
    partial_softmax = partial_softmaxes[partial * kHeads];
    output = *reinterpret_cast<const Columns*>(partial_outputs + partial * kColumns);
  };
  int partial = 0;
  fold_partials<kLongBatch>(softmax, own, partial, partials, load_partial);
  if (kLongBatch > 16) fold_partials<16>(softmax, own, partial, partials, load_partial);
  fold_partials<4>(softmax, own, partial, partials, load_partial);
  fold_partials<1>(softmax, own, partial, partials, load_partial);
  const float factor = partials > 0 ? output_factor(softmax, sink) : 0.f;
#pragma unroll
  for (int c = 0; c < kThreadColumns; ++c) own.value[c] *= factor;
#pragma unroll
  for (int c = 0; kOutputGate && partials > 0 && c < kThreadColumns; ++c) {
    own.value[c] *= output_gate(qkv, row, column + c);
  }

  __shared__ __align__(16) Columns merged[kThreads];
  merged[threadIdx.x] = own;
  __syncthreads();
  // Whole warps store, so lanes to spare repeat the work of others.
  const int octet = threadIdx.x * 8 % (kThreads * kThreadColumns);
  if (warp_index() * kSliceColumns >= kThreads * kThreadColumns ||
      first_column + octet >= kInputSlices * kSliceColumns) {
    return;
  }
  Inputs::store(input_row<Inputs, kInputSlices>(inputs, row), kInputSlices, first_column + octet,
                load_octet(reinterpret_cast<const float*>(merged) + octet));
}
