// For a step of one row: multiplies by all its experts' down matrices, and adds their gated outputs
// to the residual stream. See gemv.cuh. The bits are those of gemv_dp4a.cu and then add_norm.cu.
//   inputs  [kTopK] rows
//   scores  [kExperts] from the router, which ended before the previous kernel let this one start
//   gates   [kTopK] from gemv_normed.cu
// With kStoresMixture, the gated sum replaces the row that `residual` points to.
// A thread block owns the same kTiles tiles of each expert.
#include "gemv.cuh"
#include "routing.cuh"

using Shared = GemvShared<kTopK * kTiles, kInputPath == kRounded ? kTopK : 0>;

// As the epilogue would have stored it.
__device__ __forceinline__ float as_output(float value) {
  return kEpilogue == kStoreBf16 ? __uint_as_float(pack_bf16(0.f, value)) : value;
}

extern "C" __global__ void __launch_bounds__(kWarps * 32, kResidentBlocks)
    gemv_mixed(float2* residual, const int4* weights, const int4* inputs, const float* scores,
               const float* gates, float scale) {
  constexpr int kExpertUnits = kTiles * kSlices;
  static_assert(kTiles <= kWarps, "a warp mixes each tile");
  const Operands operands = {nullptr, weights};
  let_next_kernel_start();
  const int* experts = RowRouting().choose_for_block(scores);
  auto units = start_units<Shared::kUnits>([&](int unit) {
    const Group group = {experts[unit / kExpertUnits]};
    return tile_weights(operands, group, blockIdx.x * kTiles) + unit % kExpertUnits * kUnitWords;
  });
  const unsigned own_tile = blockIdx.x * kTiles + warp_index() % kTiles;
  float2* own = residual + own_tile * 8 + quad_index();
  float2 biases[kTopK];
#pragma unroll
  for (int rank = 0; kBiased && rank < kTopK; ++rank) {
    if (warp_index() < kTiles)
      biases[rank] = biases_of(operands, experts[rank])[own_tile * 8 + quad_index()];
  }
  wait_for_previous_kernel();

  const float2 old = warp_index() < kTiles && !kStoresMixture ? *own : float2{};
  const float own_gate = lane_index() < kTopK ? gates[lane_index()] : 0.f;
  if (kInputPath == kRounded) {
    round_rows(Shared::rows(), inputs, lane_index(), kTopK);
    __syncthreads();
  }
  const auto row_of = [&](int tile) -> const int4* {
    const int rank = tile / kTiles;
    return kInputPath == kRounded ? Shared::rows() + rank * kSharedRowWords
                                  : inputs + input_offset(rank);
  };
  Shared::multiply(units, row_of);
  if (warp_index() >= kTiles) return;

  float2 mixed = {0.f, 0.f};
#pragma unroll
  for (int rank = 0; rank < kTopK; ++rank) {
    const int tile = rank * kTiles + warp_index();
    float4 total = Shared::total(tile, row_of(tile));
    if (kBiased) {
      total.x += biases[rank].x;
      total.z += biases[rank].y;
    }
    const float gate = __shfl_sync(kAllLanes, own_gate, rank);
    mixed = {fmaf(as_output(total.x), gate, mixed.x), fmaf(as_output(total.z), gate, mixed.y)};
  }
  if (quad_lane() == 0) *own = {fmaf(mixed.x, scale, old.x), fmaf(mixed.y, scale, old.y)};
}
