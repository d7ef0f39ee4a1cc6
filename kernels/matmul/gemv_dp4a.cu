// Multiplies one token at a time by an 8-bit matrix or by its experts. See gemv.cuh.
// A thread block owns kTiles tiles, whose units lie end to end, and blockIdx.y is its token.
#include "gemv.cuh"

using Shared = GemvShared<kTiles, kInputPath == kRounded>;

extern "C" __global__ void __launch_bounds__(kWarps * 32, kResidentBlocks)
    gemv_dp4a(void* output, const int4* weights, const int4* inputs, const int* counts,
              const int* members, int capacity, float scale) {
  const Operands operands = {output, weights, inputs, counts, members, capacity, scale};
  begin_matmul();
  const Group group = Groups(counts).find(blockIdx.y);
  if (group.size <= 0) return;
  const int4* first_unit = tile_weights(operands, group, blockIdx.x * kTiles);
  auto units =
      start_units<Shared::kUnits>([=](int unit) { return first_unit + unit * kUnitWords; });
  const int output_row = member(operands, group, 0);
  const int* shared_members = share_members(operands, group);
  prefetch_biases(operands, group.expert, blockIdx.x * kTiles, kTiles);
  wait_for_inputs();

  if (kInputPath == kRounded) {
    round_rows(Shared::rows(), inputs, output_row / kFanOut, 1);
    __syncthreads();
  }
  const int4* row = kInputPath == kRounded ? Shared::rows() : inputs + input_offset(output_row);
  Shared::multiply_and_write(units, row, {operands, group, shared_members});
  end_matmul();
}
