// Folds each row's attention partials in order, and writes the result as a matmul input row.
//   qkv, parameters  as in qkv_row.cuh, for the gates and the sinks
//   ranges           [rows]: the row's first partial and how many it has; a finished row has none
// blockIdx.y is the row. A thread owns kThreadColumns columns: 8 for throughput, or 1 to spread a
// few long rows over the GPU, if a head is a multiple of 32 columns.
#include "attention.cuh"

constexpr int kWarpBatch = 64;  // the partials that fold_in_warp loads at a time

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

// The greatest of `start` and the values of the lanes below. A lane that shuffles from below lane 0
// gets its own value back. That changes no maximum, so this needs none of sum_up_to_lane's tests.
__device__ __forceinline__ float maximum_before_lane(float value, float start) {
  const float below = __shfl_up_sync(kAllLanes, value, 1);
  value = lane_index() > 0 ? below : start;
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    value = fmaxf(value, __shfl_up_sync(kAllLanes, value, distance));
  }
  return value;
}

// As fold_partials, where a warp's columns are all of one head. Each lane works out the weights of
// one of 32 partials, from the greatest maximum before it. Partials past the end have no weight.
__device__ __forceinline__ void fold_in_warp(Softmax& softmax, float& own, int partials,
                                             const Softmax* softmaxes, const float* outputs) {
#pragma unroll 1
  for (int first = 0; first < partials; first += kWarpBatch) {
    Softmax later[kWarpBatch / 32];
    float values[kWarpBatch];
    const float* batch = as_global(outputs + first * kColumns);
#pragma unroll
    for (int i = 0; i < kWarpBatch; i += 32) {
      const int partial = first + i + lane_index();
      later[i / 32] = partial < partials ? softmaxes[partial * kHeads] : Softmax{kNoMaximum, 0.f};
    }
#pragma unroll
    for (int i = 0; i < kWarpBatch; ++i)
      values[i] = i < partials - first ? batch[i * kColumns] : 0.f;
#pragma unroll
    for (int i = 0; i < kWarpBatch; i += 32) {
      if (first + i >= partials) break;
      Softmax earlier = {maximum_before_lane(later[i / 32].maximum, softmax.maximum), 0.f};
      const Fold lanes_fold(earlier, later[i / 32]);
      softmax.maximum = __shfl_sync(kAllLanes, earlier.maximum, 31);
#pragma unroll
      for (int lane = 0; lane < 32; ++lane) {
        if (lane % 8 == 0 && first + i + lane >= partials) break;
        Fold fold = lanes_fold;
        fold.earlier_weight = __shfl_sync(kAllLanes, fold.earlier_weight, lane);
        fold.later_weight = __shfl_sync(kAllLanes, fold.later_weight, lane);
        softmax.sum = fold(softmax.sum, __shfl_sync(kAllLanes, later[i / 32].sum, lane));
        own = fold(own, values[i + lane]);
      }
    }
  }
}

extern "C" __global__ void __launch_bounds__(kThreads, 2)
    attention_merge(int4* inputs, const float* partial_outputs, const Softmax* partial_softmaxes,
                    const int2* ranges, const int* row_count, const QkvValue* qkv,
                    const float* parameters) {
  let_next_kernel_start();
  const int row = blockIdx.y;
  if (row >= *row_count || ranges[row].y == 0) return;
  const int first_column = blockIdx.x * kThreads * kThreadColumns;
  const int column = first_column + threadIdx.x * kThreadColumns;
  const int partials = column < kColumns ? ranges[row].y : 0;
  partial_outputs += static_cast<size_t>(ranges[row].x) * kColumns + column;
  partial_softmaxes += static_cast<size_t>(ranges[row].x) * kHeads + column / kHeadSize;
  const float sink = partials > 0 ? load_sink(parameters, column / kHeadSize) : 0.f;
  wait_for_previous_kernel();

  Softmax softmax = {kNoMaximum, 0.f};
  Columns own = {};
  const auto load_partial = [&](int partial, Softmax& partial_softmax, Columns& output) {
    partial_softmax = partial_softmaxes[partial * kHeads];
    output = *reinterpret_cast<const Columns*>(partial_outputs + partial * kColumns);
  };
  if (kThreadColumns == 1) {
    fold_in_warp(softmax, own.value[0], partials, partial_softmaxes, partial_outputs);
  } else {
    int partial = 0;
    fold_partials<8>(softmax, own, partial, partials, load_partial);
    fold_partials<4>(softmax, own, partial, partials, load_partial);
    fold_partials<1>(softmax, own, partial, partials, load_partial);
  }
  const float factor = partials > 0 ? output_factor(softmax, sink) : 0.f;
#pragma unroll
  for (int c = 0; c < kThreadColumns; ++c) own.value[c] *= factor;
  if (kOutputGate && partials > 0) {
    OutputGates<kThreadColumns>::load(qkv, row, column).apply(own.value);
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
