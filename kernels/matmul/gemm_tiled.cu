// Multiplies many tokens by a dense matrix or by their experts, on tensor cores. See matmul.cuh.
// A block is kWarps warps, each owning kWarpTiles tiles x the group's kWarpColumns columns of 8
// tokens. It walks the slices in order through kStages stages of shared memory, and then goes on
// to the next rows, kPasses times, without draining the pipeline. blockIdx.y is the group.
#include "ptx_hopper.cuh"
#include "writer.cuh"

constexpr int kThreads = kWarps * 32;
constexpr int kBlockTiles = kWarps * kWarpTiles;
constexpr int kWarpColumns = kGroupSize / 8;
// An odd stride spreads the tokens over the banks.
constexpr int kTokenWords = Inputs::kSliceWords | 1;
constexpr int kStageWeightWords = kBlockTiles * kUnitWords;
constexpr int kStageWords = kStageWeightWords + kGroupSize * kTokenWords;
constexpr int kSteps = kPasses * kSlices;

using Sums = float4[kWarpTiles][kWarpColumns];

__device__ __forceinline__ int4* stage_of(unsigned step) {
  return dynamic_shared() + step % kStages * kStageWords;
}

// From the unit of a tile that one step takes to that of the next step, in words.
__device__ __forceinline__ int distance_after(unsigned step) {
  const bool ends_pass = kPasses > 1 && step % kSlices == kSlices - 1;
  return (ends_pass ? (kBlockTiles - 1) * kSlices + 1 : 1) * kUnitWords;
}

// A thread's share in copying the block's weights. It takes the steps in order.
#if defined(HAS_WGMMA) && COPIES_IN_BULK
static_assert(kEpilogue != kSwiGlu || kPasses == 1, "no bulk copy may follow writes to a stage");

// Each warp gets its own tiles with bulk copies, which leave the threads free to unpack.
struct WeightCopier {
  int warp = same_in_warp(warp_index());
  const int4* source;

  __device__ __forceinline__ explicit WeightCopier(const int4* first_tile)
      : source(first_tile + warp * kWarpTiles * kSlices * kUnitWords) {
    if (lane_index() < kStages) init_barrier(full(lane_index()), 1);
    __syncwarp();
  }

  __device__ __forceinline__ Barrier* full(unsigned step) const {
    __shared__ Barrier barriers[kWarps][kStages];
    return barriers[warp] + step % kStages;
  }

  __device__ __forceinline__ void fetch(unsigned step) {
    if (is_chosen_lane()) {
      arrive_expecting(full(step), kWarpTiles * kUnitWords * 16);
#pragma unroll
      for (int tile = 0; tile < kWarpTiles; ++tile) {
        copy_bulk(stage_of(step) + (warp * kWarpTiles + tile) * kUnitWords,
                  source + tile * kSlices * kUnitWords, kUnitWords * 16, full(step),
                  kWeightsAreUsedOnce);
      }
    }
    source += distance_after(step);
  }

  __device__ __forceinline__ void wait(unsigned step) const {
    wait_for_phase(full(step), step / kStages);
  }
};
#else
struct WeightCopier {
  static constexpr int kTileThreads = kThreads / kBlockTiles;
  const int4* source;

  __device__ __forceinline__ explicit WeightCopier(const int4* first_tile)
      : source(first_tile + tile() * kSlices * kUnitWords + first()) {}
  static __device__ __forceinline__ unsigned tile() { return threadIdx.x / kTileThreads; }
  static __device__ __forceinline__ unsigned first() { return threadIdx.x % kTileThreads; }

  __device__ __forceinline__ void fetch(unsigned step) {
    int4* destination = stage_of(step) + tile() * kUnitWords + first();
#pragma unroll
    for (int word = 0; word < kUnitWords; word += kTileThreads) {
      copy_async(destination + word, source + word,
                 word + kTileThreads <= kUnitWords || word + first() < kUnitWords);
    }
    source += distance_after(step);
  }

  __device__ __forceinline__ void wait(unsigned) const {}  // they come with the step's inputs
};
#endif

// A thread's share in copying the values or the scales of the tokens' slices: kWords words, which
// start at word kInRow of an input row and kInStage of a token's place in a stage.
template <int kWords, int kInRow, int kInStage>
struct InputCopier {
  static constexpr int kTokenThreads = kWords >= 8 ? 8 : kWords == 1 ? 1 : 2;
  static constexpr int kTokensAtOnce = kThreads / kTokenThreads;
  static constexpr int kRounds = (kGroupSize + kTokensAtOnce - 1) / kTokensAtOnce;
  int offsets[kRounds];

  static __device__ __forceinline__ int token() { return threadIdx.x / kTokenThreads; }
  static __device__ __forceinline__ int first() { return threadIdx.x % kTokenThreads; }

  __device__ __forceinline__ InputCopier(const Operands& operands, const Group& group) {
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      const int row = member(operands, group, round * kTokensAtOnce + token());
      offsets[round] = input_offset(row) + first();
    }
  }

  __device__ __forceinline__ void fetch(unsigned step, const int4* inputs, int tokens) const {
    const unsigned slice = (kPasses > 1 ? step % kSlices : step) * kWords;
    int4* own = stage_of(step) + (kStageWeightWords + kInStage + token() * kTokenWords + first());
    const int left = tokens - token();
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      const int4* source = inputs + (offsets[round] + slice) + kInRow;
#pragma unroll
      for (int word = 0; word < kWords; word += kTokenThreads) {
        copy_async(own + round * kTokensAtOnce * kTokenWords + word, source + word,
                   round * kTokensAtOnce < left);
      }
    }
  }
};

// Adds a slice for a group of one token, as gemv.cuh does.
template <class Format>
__device__ __forceinline__ void multiply_one_token(Sums& total, const int4* units,
                                                   const int4* values) {
  const int4* scales = values + kValueWords;
#pragma unroll
  for (int tile = 0; tile < kWarpTiles; ++tile) {
    float4 terms[Format::kTerms] = {};
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      Format::multiply_dp4a(terms[half % Format::kTerms],
                            Format::load_half(units + tile * kUnitWords, half, LoadPlainly()),
                            Inputs::load_half(values, scales, scales, scales, half));
    }
    Format::add_terms(total[tile][0], terms, scales, scales);
  }
}

// Adds a slice to the warp's first `count` tokens. Each number of columns has its own straight-line
// code.
template <int kColumns>
__device__ __forceinline__ void multiply_stage(Sums& total, const int4* units, const int4* tokens,
                                               int count) {
  constexpr int kFewer = kColumns - (kWarpColumns > 4 ? 2 : 1);
  if constexpr (kFewer > 0 && kExperts > 0) {
    if (count <= kFewer * 8) return multiply_stage<kFewer>(total, units, tokens, count);
  }
  if constexpr (kWarpColumns == 1 && kExperts > 0) {
    if (count == 1) return multiply_one_token<Weights>(total, units, tokens);
  }
  float4 terms[kWarpTiles][kWarpColumns][Weights::kTerms] = {};
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    Weights::Half weights[kWarpTiles];
#pragma unroll
    for (int tile = 0; tile < kWarpTiles; ++tile) {
      weights[tile] = Weights::load_half(units + tile * kUnitWords, half, LoadPlainly());
    }
#pragma unroll
    for (int column = 0; column < kColumns; ++column) {
      const int4* values = tokens + (column * 8 + quad_index()) * kTokenWords;
      const int4* even = tokens + (column * 8 + quad_lane() * 2) * kTokenWords + kValueWords;
      const Inputs::Half inputs =
          Inputs::load_half(values, values + kValueWords, even, even + kTokenWords, half);
#pragma unroll
      for (int tile = 0; tile < kWarpTiles; ++tile) {
        Weights::multiply(terms[tile][column][half % Weights::kTerms], weights[tile], inputs);
        if (half == 1)
          Weights::add_terms(total[tile][column], terms[tile][column], even, even + kTokenWords);
      }
    }
  }
}

extern "C" __global__ void __launch_bounds__(kThreads, kResidentBlocks)
    gemm_tiled(void* output, const int4* weights, const int4* inputs, const int* counts,
               const int* members, int capacity, float scale) {
  const Operands operands = {output, weights, inputs, counts, members, capacity, scale};
  begin_matmul();
  const Group group = Groups(counts).find(blockIdx.y);
  if (group.size <= 0) return;
  const int first_tile = blockIdx.x * kPasses * kBlockTiles;
  constexpr int kAhead = kStages - 1;
  WeightCopier units(tile_weights(operands, group, first_tile));
  for (int step = 0; step < min(kAhead, kSteps); ++step) units.fetch(step);
  const InputCopier<kValueWords, 0, 0> values(operands, group);
  const InputCopier<kScaleWords, kSlices * kValueWords, kValueWords> scales(operands, group);
  const auto fetch_inputs = [&](int step) {
    values.fetch(step, inputs, group.size);
    scales.fetch(step, inputs, group.size);
  };
  using BlockWriter = Writer<kBlockTiles, kGroupSize, kThreads>;
  const BlockWriter writer = {operands, group, share_members(operands, group)};
  prefetch_biases(operands, group.expert, first_tile, kPasses * kBlockTiles);
  wait_for_inputs();
  for (int step = 0; step < kAhead; ++step) {
    if (step < kSteps) fetch_inputs(step);
    commit_copies();
  }

  const int warp_tile = warp_index() * kWarpTiles;
#pragma unroll 1
  for (int pass = 0; pass < kPasses; ++pass) {
    Sums total = {};
    const int end = (pass + 1) * kSlices;
#pragma unroll 1
    for (int step = end - kSlices; step < end; ++step) {
      wait_for_copies<kStages - 2>();
      __syncthreads();
      if (step + kAhead < kSteps) {
        units.fetch(step + kAhead);
        fetch_inputs(step + kAhead);
      }
      commit_copies();
      units.wait(step);
      const int4* stage = stage_of(step);
      multiply_stage<kWarpColumns>(total, stage + warp_tile * kUnitWords, stage + kStageWeightWords,
                                   group.size);
    }

    static_assert(kGroupSize * BlockWriter::kStagedStride <= kStageWords * 4, "reuses a stage");
    if (kEpilogue == kSwiGlu) __syncthreads();
    float* staged = reinterpret_cast<float*>(stage_of(end - 1));
#pragma unroll
    for (int i = 0; i < kWarpColumns * kWarpTiles; ++i) {
      const int column = i / kWarpTiles;
      writer.put(staged, first_tile + pass * kBlockTiles, warp_tile + i % kWarpTiles, column,
                 total[i % kWarpTiles][column]);
    }
    writer.finish(staged, first_tile + pass * kBlockTiles);
  }
  end_matmul();
}
