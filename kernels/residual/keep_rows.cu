// Moves some rows of the residual stream to its start.
//   residual  [rows, kRowWords] words
//   kept      [count] rows, in rising order
// One thread per word of a row. It takes the rows in order, so it overwrites none that it needs.
#include "common.cuh"

extern "C" __global__ void __launch_bounds__(kThreads)
    keep_rows(int4* residual, const int* kept, const int* count) {
  int4* own = residual + blockIdx.x * kThreads + threadIdx.x;
  for (int row = 0; row < *count; ++row) own[row * kRowWords] = own[kept[row] * kRowWords];
}
