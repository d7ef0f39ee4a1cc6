// Reads memory and does nothing with it: the bandwidth that other kernels are held against.
#include "common.cuh"

extern "C" __global__ void __launch_bounds__(kThreads)
    read_ceiling(int* folded, const int4* words) {
  words += static_cast<size_t>(blockIdx.x) * kThreadWords * kThreads + threadIdx.x;
  int4 word[kThreadWords];
#pragma unroll
  for (int i = 0; i < kThreadWords; ++i) word[i] = load_streaming(words + i * kThreads);
  int bits = 0;
#pragma unroll
  for (int i = 0; i < kThreadWords; ++i) bits ^= word[i].x ^ word[i].y ^ word[i].z ^ word[i].w;
  if (bits == 0x5eed) *folded = bits;  // keeps the loads alive
}
