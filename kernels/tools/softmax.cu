// The softmax of each row, for cudarun.ops. The model has no such step of its own: attention.cuh,
// routing.cuh and scan_logits.cu each fuse this arithmetic.
//   values  [rows, columns] f32, updated in place
// One block per row.
#include "common.cuh"

constexpr int kThreads = kWarps * 32;

extern "C" __global__ void __launch_bounds__(kThreads) softmax(float* values, int columns) {
  float* row = values + static_cast<size_t>(blockIdx.x) * columns;
  float maximum = minus_infinity();
  for (int column = threadIdx.x; column < columns; column += kThreads) {
    maximum = fmaxf(maximum, row[column]);
  }
  maximum = reduce_block<kWarps>(maximum, Max());
  float sum = 0.f;
  for (int column = threadIdx.x; column < columns; column += kThreads) {
    row[column] = fast_exp2((row[column] - maximum) * kLog2E);
    sum += row[column];
  }
  sum = reduce_block<kWarps>(sum, Add());
  for (int column = threadIdx.x; column < columns; column += kThreads) row[column] /= sum;
}
