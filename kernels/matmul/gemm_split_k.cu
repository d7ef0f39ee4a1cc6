// Multiplies few tokens by a dense matrix or by their experts, on tensor cores. See split_k.cuh.
// A thread block owns kTiles tiles, whose units lie end to end, and blockIdx.y is its group of
// tokens.
#include "split_k.cuh"

static_assert(kGroupSize % 8 == 0 && kGroupSize <= 32, "a lane keeps one token");
constexpr int kColumns = kGroupSize / 8;  // of 8 tokens
constexpr int kUnits = kTiles * kSlices;
constexpr int kUnitTerms = Weights::kTerms * 32;
constexpr bool kSharesInputs = kInputPath != kInPlace;

// By one warp.
__device__ __forceinline__ void copy_row(int4* shared, const int4* global) {
  int4* destination = as_shared(shared + lane_index());
  const int4* source = as_global(global + lane_index());
#pragma unroll
  for (int first = 0; first < kRowWords; first += 32) {
    copy_async(destination + first, source + first, first + lane_index() < kRowWords);
  }
}

extern "C" __global__ void __launch_bounds__(kWarps * 32, kResidentBlocks)
    gemm_split_k(void* output, const int4* weights, const int4* inputs, const int* counts,
                 const int* members, int capacity, float scale) {
  const Operands operands = {output, weights, inputs, counts, members, capacity, scale};
  begin_matmul();
  const Group group = Groups(counts).find(blockIdx.y);
  if (group.size <= 0) return;
  const int first_tile = blockIdx.x * kTiles;
  const int4* first_unit = tile_weights(operands, group, first_tile);
  auto units = start_units<kUnits>([=](int unit) { return first_unit + unit * kUnitWords; });
  prefetch_biases(operands, group.expert, first_tile, kTiles);
  const int own_row = member(operands, group, lane_index());
  const int own_input = input_offset(own_row);
  const Writer<kTiles, kGroupSize, kWarps * 32> writer = {operands, group,
                                                          share_members(operands, group)};

  float4* terms =
      reinterpret_cast<float4*>(dynamic_shared()) + lane_index();  // [kColumns, kUnits, kTerms, 32]
  int4* shared_rows = dynamic_shared() + kColumns * kUnits * kUnitTerms;
  float* staged =
      reinterpret_cast<float*>(shared_rows + kSharesInputs * kGroupSize * kSharedRowWords);
  const auto global_row = [&](int token) {
    return inputs + __shfl_sync(kAllLanes, own_input, token);
  };
  const auto token_row = [&](int token) -> const int4* {
    return kSharesInputs ? shared_rows + token * kSharedRowWords : global_row(token);
  };
  wait_for_inputs();

  if (kInputPath == kRounded) round_rows(shared_rows, inputs, own_row / kFanOut, group.size);
  if (kInputPath == kCopied) {
#pragma unroll 1
    for (int token = warp_index(); token < group.size; token += kWarps) {
      copy_row(shared_rows + token * kSharedRowWords, global_row(token));
    }
    commit_copies();
    wait_for_copies<0>();
  }
  if (kSharesInputs) __syncthreads();

  units.for_each([&](int unit, const Weights::Half(&halves)[2]) {
    const int slice = unit % kSlices;
    const int scales = kFirstScaleWord + slice * kScaleWords;
#pragma unroll
    for (int column = 0; column < kColumns; ++column) {
      if (!kSharesInputs && column > 0 && column * 8 >= group.size) break;
      const int4* row = token_row(column * 8 + quad_index());
      const int4* values = row + slice * kValueWords;
      const int4* even = token_row(column * 8 + quad_lane() * 2) + scales;
      const int4* odd = token_row(column * 8 + quad_lane() * 2 + 1) + scales;
      float4 own[Weights::kTerms] = {};
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        Weights::multiply(own[half % Weights::kTerms], halves[half],
                          Inputs::load_half(values, row + scales, even, odd, half));
      }
#pragma unroll
      for (int i = 0; i < Weights::kTerms; ++i)
        terms[(column * kUnits + unit) * kUnitTerms + i * 32] = own[i];
    }
  });
  __syncthreads();

  for (int job = warp_index(); job < (group.size + 7) / 8 * kTiles; job += kWarps) {
    const int column = job / kTiles;
    const int4* even = token_row(column * 8 + quad_lane() * 2);
    const int4* odd = token_row(column * 8 + quad_lane() * 2 + 1);
    const float4 total = add_up<32>(terms + job * kSlices * kUnitTerms, even, odd);
    writer.put(staged, first_tile, job % kTiles, column, total);
  }
  writer.finish(staged, first_tile);
  end_matmul();
}
