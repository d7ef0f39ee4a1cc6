// Multiplies few tokens by a dense matrix or by their experts, on tensor cores. See split_k.cuh.
#include "split_k.cuh"

extern "C" __global__ void __launch_bounds__(kWarps * 32, kResidentBlocks)
    gemm_split_k(void* output, const int4* weights, const int4* inputs, const int* counts,
                 const int* members, int capacity, float scale) {
  split_k_matmul(
      {output, weights, inputs, counts, members, capacity, scale},
      [](float4& term, const Weights::Half& weight_half, const Inputs::Half& input_half) {
        Weights::multiply(term, weight_half, input_half);
      });
}
