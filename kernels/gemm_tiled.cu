// Multiplies many tokens by a dense matrix or by their experts, on tensor cores. See matmul.cuh.
// A block is kRowWarps x kTokenWarps warps, each owning kWarpTiles tiles x kWarpColumns columns of
// 8 tokens. It walks the slices in order through kStages stages of shared memory, and then goes on
// to the next rows, `passes` times, without draining the pipeline.
#include "matmul.cuh"

constexpr int kThreads = kRowWarps * kTokenWarps * 32;
constexpr int kBlockTiles = kRowWarps * kWarpTiles;
constexpr int kGroupSize = kTokenWarps * kWarpColumns * 8;
// An odd stride spreads the tokens over the banks.
constexpr int kTokenWords = kValueWords + kScaleWords + 1;
constexpr int kStageWeightWords = kBlockTiles * kUnitWords;
constexpr int kStageWords = kStageWeightWords + kGroupSize * kTokenWords;
// Eight threads copy a token.
constexpr int kTokensAtOnce = kThreads / 8;
constexpr int kThreadTokens = (kGroupSize + kTokensAtOnce - 1) / kTokensAtOnce;

using Sums = float4[kWarpTiles][kWarpColumns];

struct LoadShared {
  __device__ int4 operator()(const int4* address) const { return *address; }
};

__device__ __forceinline__ int4* stage_of(int step) {
  return dynamic_shared() + step % kStages * kStageWords;
}

__device__ __forceinline__ void fetch_weights(int step, const int4* first_tile) {
  constexpr int kTileThreads = kThreads / kBlockTiles;
  const int tile = threadIdx.x / kTileThreads;
  const int first = threadIdx.x % kTileThreads;
  const int unit = (step / kSlices * kBlockTiles + tile) * kSlices + step % kSlices;
  const int4* source = first_tile + unit * kUnitWords + first;
  int4* destination = stage_of(step) + tile * kUnitWords + first;
#pragma unroll
  for (int word = 0; word < kUnitWords; word += kTileThreads) {
    if (word + kTileThreads <= kUnitWords || word + first < kUnitWords) {
      copy_async(destination + word, source + word);
    }
  }
}

__device__ __forceinline__ void fetch_inputs(int step, const int4* inputs,
                                             const int (&offsets)[kThreadTokens], int tokens) {
  const int slice = step % kSlices;
  const int first = threadIdx.x % 8;
#pragma unroll
  for (int i = 0; i < kThreadTokens; ++i) {
    const int token = i * kTokensAtOnce + threadIdx.x / 8;
    if (token >= tokens) continue;
    const int4* source = inputs + offsets[i] + first;
    int4* destination = stage_of(step) + kStageWeightWords + token * kTokenWords + first;
#pragma unroll
    for (int word = 0; word < kValueWords; word += 8) {
      copy_async(destination + word, source + slice * kValueWords + word);
    }
    if (first < kScaleWords) {
      copy_async(destination + kValueWords, source + kSlices * kValueWords + slice * kScaleWords);
    }
  }
}

// Adds a slice to the warp's first `columns` columns. Each count has its own straight-line code.
template <int kColumns>
__device__ __forceinline__ void multiply_stage(Sums& total, const int4* units, const int4* tokens,
                                               int columns) {
  constexpr int kFewer = kColumns - (kWarpColumns > 4 ? 2 : 1);
  if constexpr (kFewer > 0 && kExperts > 0) {
    if (columns <= kFewer) return multiply_stage<kFewer>(total, units, tokens, columns);
  }
  Sums slice = {};
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    WeightHalf weights[kWarpTiles];
#pragma unroll
    for (int tile = 0; tile < kWarpTiles; ++tile) {
      weights[tile] = load_weight_half(units + tile * kUnitWords, half, LoadShared());
    }
#pragma unroll
    for (int column = 0; column < kColumns; ++column) {
      const int4* values = tokens + (column * 8 + quad_index()) * kTokenWords;
      const int4* even = tokens + (column * 8 + quad_lane() * 2) * kTokenWords + kValueWords;
      const InputHalf inputs = load_input_half(values, even, even + kTokenWords, half);
#pragma unroll
      for (int tile = 0; tile < kWarpTiles; ++tile) {
        multiply_half(slice[tile][column], weights[tile], inputs);
        if (half == 1) add_slice(total[tile][column], slice[tile][column]);
      }
    }
  }
}

extern "C" __global__ void __launch_bounds__(kThreads, kResidentBlocks)
    gemm_tiled(void* output, const int4* weights, const int4* inputs, const int* counts,
               const int* members, int capacity, float scale, int passes) {
  const Operands operands = {output, weights, inputs, counts, members, capacity, scale};
  if (kWaitsForRouting) wait_for_previous_kernel();
  let_next_kernel_start();
  const Group group = find_group<kGroupSize>(counts);
  if (group.size <= 0) return;
  const int first_tile = blockIdx.x * passes * kBlockTiles;
  const int4* own_weights = tile_weights(operands, group, first_tile);
  const int steps = passes * kSlices;
  for (int step = 0; step < min(kStages - 1, steps); ++step) fetch_weights(step, own_weights);
  int offsets[kThreadTokens];
#pragma unroll
  for (int i = 0; i < kThreadTokens; ++i) {
    offsets[i] = input_offset(member(operands, group, i * kTokensAtOnce + threadIdx.x / 8));
  }
  wait_for_previous_kernel();
  for (int step = 0; step < kStages - 1; ++step) {
    if (step < steps) fetch_inputs(step, inputs, offsets, group.size);
    commit_copies();
  }

  const int warp_tile = warp_index() % kRowWarps * kWarpTiles;
  const int warp_token = warp_index() / kRowWarps * kWarpColumns * 8;
  const int columns = (group.size - warp_token + 7) / 8;
  for (int pass = 0; pass < passes; ++pass) {
    Sums total = {};
    int4* stage;
#pragma unroll 1
    for (int step = pass * kSlices; step < (pass + 1) * kSlices; ++step) {
      wait_for_copies<kStages - 2>();
      __syncthreads();
      if (const int ahead = step + kStages - 1; ahead < steps) {
        fetch_weights(ahead, own_weights);
        fetch_inputs(ahead, inputs, offsets, group.size);
      }
      commit_copies();
      stage = stage_of(step);
      if (columns <= 0) continue;
      multiply_stage<kWarpColumns>(total, stage + warp_tile * kUnitWords,
                                   stage + kStageWeightWords + warp_token * kTokenWords, columns);
    }

    using BlockWriter = Writer<kBlockTiles>;
    static_assert(kGroupSize * BlockWriter::kStagedStride <= kStageWords * 4, "reuses a stage");
    if (kEpilogue == kSwiGlu) __syncthreads();
    const BlockWriter writer = {operands, group, first_tile + pass * kBlockTiles,
                                reinterpret_cast<float*>(stage)};
    writer.put(warp_tile, warp_token, total);
    writer.finish();
  }
}
