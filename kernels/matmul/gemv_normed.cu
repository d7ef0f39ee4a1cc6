// For a step of one row: normalises the residual stream, and multiplies it by the row's
// experts. See gemv.cuh. Every thread block works out the norm, and the routing, for
// itself, which is quicker than waiting for add_norm.cu or route.cu to do so. The bits are theirs.
//   residual, norm_weights  [kWidth] f32
//   scores                  [kExperts] from the router
//   choices, gates          [kTopK], which the first thread block writes
//   expert_scales           see routing.cuh
// A thread block owns kTiles tiles, and blockIdx.y is the rank of its expert.
#include "gemv.cuh"
#include "norm.cuh"
#include "routing.cuh"

constexpr int kWarpSlices = (kSlices + kWarps - 1) / kWarps;

using Shared = GemvShared<kTiles, 1>;

// The thread's octets of a row: those of every kWarps-th slice.
struct Octets {
  Octet own[kWarpSlices];

  static __device__ __forceinline__ int slice(int i) { return i * kWarps + warp_index(); }
  static __device__ __forceinline__ int column(int i) {
    return slice(i) * kSliceColumns + lane_index() * 8;
  }

  __device__ __forceinline__ explicit Octets(const float* row) {
#pragma unroll
    for (int i = 0; i < kWarpSlices; ++i)
      own[i] = slice(i) < kSlices ? load_octet(row + column(i)) : Octet{};
  }
};

// Writes the normalised row to shared memory, and returns 1 / rms.
__device__ __forceinline__ float normalize_to_shared(const Octets& row, const Octets& weights,
                                                     float epsilon) {
  __shared__ float of_slice[kSlices];
#pragma unroll
  for (int i = 0; i < kWarpSlices && Octets::slice(i) < kSlices; ++i) {
    const float squares = reduce_lanes(sum_of_squares(row.own[i]), Add());
    if (lane_index() == 0) of_slice[Octets::slice(i)] = squares;
  }
  __syncthreads();
  const float inverse_rms = to_inverse_rms(reduce_warps(of_slice, Add()), epsilon);
#pragma unroll
  for (int i = 0; i < kWarpSlices && Octets::slice(i) < kSlices; ++i) {
    Inputs::store(Shared::rows(), kSlices, Octets::column(i),
                  apply_norm(row.own[i], inverse_rms, weights.own[i]));
  }
  __syncthreads();
  return inverse_rms;
}

extern "C" __global__ void __launch_bounds__(kWarps * 32, kResidentBlocks)
    gemv_normed(void* output, const int4* weights, const float* residual, const float* norm_weights,
                const float* scores, int* choices, float* gates, float epsilon,
                const float* expert_scales) {
  const Operands operands = {output, weights, nullptr, nullptr, nullptr, 0, 1.f};
  __shared__ __align__(8) int output_rows[8];
  if (threadIdx.x < 8) output_rows[threadIdx.x] = blockIdx.y;
  const Octets norm(norm_weights);
  if (blockIdx.x == 0) RowRouting::prefetch_scales(expert_scales);
  wait_for_previous_kernel();
  let_next_kernel_start();
  const Octets row(residual);  // loads return in order, so this one goes before the weights
  RowRouting routing;
  const Group group = {routing.choose_for_block(scores)[blockIdx.y], 0, 1};
  const int4* first_unit = tile_weights(operands, group, blockIdx.x * kTiles);
  auto units =
      start_units<Shared::kUnits>([=](int unit) { return first_unit + unit * kUnitWords; });
  prefetch_biases(operands, group.expert, blockIdx.x * kTiles, kTiles);

  const float inverse_rms = normalize_to_shared(row, norm, epsilon);
  if (blockIdx.x == 0 && blockIdx.y == 0 && warp_index() == 0) {
    const float gate = routing.scaled_gate(inverse_rms, expert_scales);
    if (lane_index() < kTopK) {
      choices[lane_index()] = routing.expert;
      gates[lane_index()] = gate;
    }
  }
  Shared::multiply_and_write(units, Shared::rows(), {operands, group, output_rows});
}
