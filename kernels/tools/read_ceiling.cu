// Reads 32 KB a block and does nothing with it: the bandwidth that other kernels are held against.
#include "common.cuh"

extern "C" __global__ void __launch_bounds__(256) read_ceiling(int* folded, const int4* words) {
  int4 word[8];
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    word[i] = load_streaming(words + (static_cast<size_t>(blockIdx.x) * 8 + i) * 256 + threadIdx.x);
  }
  int bits = 0;
#pragma unroll
  for (int i = 0; i < 8; ++i) bits ^= word[i].x ^ word[i].y ^ word[i].z ^ word[i].w;
  if (bits == 0x5eed) *folded = bits;  // keeps the loads alive
}
