// Multiplies one token at a time by an 8-bit matrix or by its experts, with dp4a. See split_k.cuh.
// The integer dot products are exact, so the result equals the tensor cores' to the bit.
#include "split_k.cuh"

static_assert(kGroupSize == 1, "every lane holds the same token");

extern "C" __global__ void __launch_bounds__(kWarps * 32, kResidentBlocks)
    gemv_dp4a(void* output, const int4* weights, const int4* inputs, const int* counts,
              const int* members, int capacity, float scale) {
  split_k_matmul(
      {output, weights, inputs, counts, members, capacity, scale},
      [](float4& term, const Weights::Half& weight_half, const Inputs::Half& input_half) {
        Weights::multiply_dp4a(term, weight_half, input_half);
      });
}
