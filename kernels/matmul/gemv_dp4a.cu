// Multiplies one token at a time by a Q8_0 matrix or by its experts, with dp4a. See split_k.cuh.
// The integer dot products are exact, so the result equals the tensor cores' to the bit.
#include "split_k.cuh"

static_assert(kGroupSize == 1, "every lane holds the same token");

// Only the first lane of each quad ends with the token's sums, in x and z.
struct MultiplyDp4a {
  __device__ void operator()(float4& sum, const WeightHalf& weights,
                             const InputHalf& inputs) const {
    const bool takes_odd_row = quad_lane() % 2;
    float own = sum.x;
#pragma unroll
    for (int block = 0; block < 4; ++block) {
      const int4 fragment = weights.fragment[block];
      const int2 values = block_values(inputs, block);
      const int even_row = dp4a(fragment.x, values.x, dp4a(fragment.z, values.y, 0));
      const int odd_row = dp4a(fragment.y, values.x, dp4a(fragment.w, values.y, 0));
      // Neighbours swap rows, so two shuffles sum both rows over the quad.
      int dot = takes_odd_row ? odd_row : even_row;
      dot += __shfl_xor_sync(kAllLanes, takes_odd_row ? even_row : odd_row, 1);
      dot += __shfl_xor_sync(kAllLanes, dot, 2);
      const float2 scale = unpack_f16(element(weights.scales, block));
      add_block(own, dot + __float_as_int(kDotBias), takes_odd_row ? scale.y : scale.x,
                element(inputs.even_scales, block));
    }
    sum.x = own;
    sum.z = __shfl_xor_sync(kAllLanes, own, 1);
  }
};

extern "C" __global__ void __launch_bounds__(kWarps * 32, kResidentBlocks)
    gemv_dp4a(void* output, const int4* weights, const int4* inputs, const int* counts,
              const int* members, int capacity, float scale) {
  split_k_matmul({output, weights, inputs, counts, members, capacity, scale}, MultiplyDp4a());
}
