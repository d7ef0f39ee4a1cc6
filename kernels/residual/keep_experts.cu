// Copies one layer's choices of experts, before the next layer overwrites them.
//   choices  [rows, kChoices], from route.cu; the first kTopK of each row are kept
//   kept     [rows, kLayers, kRanks] int16
// One thread per choice that is kept.
#include "common.cuh"

extern "C" __global__ void __launch_bounds__(kThreads)
    keep_experts(short* kept, const int* choices, const int* row_count, int layer) {
  const int index = blockIdx.x * kThreads + threadIdx.x;
  const size_t row = index / kTopK;
  const int rank = index % kTopK;
  wait_for_previous_kernel();
  if (row >= *row_count) return;
  kept[(row * kLayers + layer) * kRanks + rank] = choices[row * kChoices + rank];
}
