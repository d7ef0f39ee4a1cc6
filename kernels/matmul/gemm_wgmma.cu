// Multiplies many tokens by an int8 matrix or by their experts, with Hopper's wgmma. See
// matmul.cuh.
//   claimed  zero before and after; see ask_for_job
//
// A job is kBlockTiles tiles times a group of tokens, and a thread block takes one after another.
// A job has a step for each block of 128 columns, and each step passes through one of kStages
// stages of shared memory. The warps have different roles, and meet only at barriers:
//   kTeams teams of four warps  multiply. Each warp owns kWarpTiles tiles, for all the tokens.
//   one warp                    copies weights, and tells the others what each job is.
//   two warps                   gather the tokens.
//   one warp                    may store the results.
// The copiers run ahead into the next job while the teams write their results.
#include "wgmma_copies.cuh"
#include "wgmma_results.cuh"

static_assert(kSteps % kStepsAtOnce == 0 && kStepsAtOnce <= kStages, "whole batches of steps");
static_assert(kStackPlace == kAlone, "int8 shares its inputs with no other format");

// What a multiplying warp keeps from job to job.
struct Multiplier {
  int team;
  const unsigned* weight_scales;  // the lane's, in the first stage
  const float4* token_scales;
  Ring ring;
};

// Starts the dot products of one of the warp's tiles, for the step in `stage`.
template <int kColumns>
__device__ __forceinline__ void start_dots(int4 (&dots)[kColumns], const Stage& stage, int team,
                                           int tile) {
  const Operand rows = Operand::describe<64>(stage.weights[team][tile], kBlockWords / 2 * 16);
  const Operand tokens = Operand::describe<128>(stage.tokens, 8 * sizeof(stage.tokens[0]));
#pragma unroll
  for (int k = 0; k < 4; ++k) {
    wgmma_int8(dots, rows.advance(k / 2 * 512 + k % 2 * 32), tokens.advance(k * 32), k > 0);
  }
}

template <int kColumns>
__device__ __forceinline__ void add_dots(float4 (&totals)[kColumns], const int4 (&dots)[kColumns],
                                         const Multiplier& own, int stage, int tile) {
  const unsigned weight_scales = own.weight_scales[stage * sizeof(StageScales) / 4 + tile * 8];
#pragma unroll
  for (int column = 0; column < kColumns; ++column) {
    const float4 four = own.token_scales[stage * sizeof(StageScales) / 16 + column / 2 * 4];
    Weights::add_term(totals[column], Weights::to_term(dots[column], weight_scales),
                      column % 2 ? four.z : four.x, column % 2 ? four.w : four.y);
  }
}

// Makes the next kStepsAtOnce stages ready for wgmma.
__device__ __forceinline__ void wait_for_steps(Shared& shared, Ring ring) {
#pragma unroll
  for (int step = 0; step < kStepsAtOnce; ++step, ring.advance()) {
    wait_for_phase(&shared.full[ring.stage], ring.lap);
  }
  publish_to_wgmma();
}

// wait_for_steps takes a tenth of a step even if the stages are full. With 128 tokens they nearly
// always are, so a team calls it for the next steps while the last product of these runs.
template <int kColumns>
constexpr bool kWaitsEarly = kColumns * 8 == 128;

// Adds kStepsAtOnce steps to the totals. The more products share one wait, the less its latency
// counts, so as many do as the registers allow.
template <int kColumns>
__device__ __forceinline__ void multiply_steps(Totals<kColumns>& totals, Shared& shared,
                                               Multiplier& own, bool are_last) {
  constexpr int kTilesAtOnce = kColumns * kWarpTiles * kStepsAtOnce <= 16 ? kWarpTiles : 1;
  constexpr int kProducts = kStepsAtOnce * kTilesAtOnce;
  if (!kWaitsEarly<kColumns>) wait_for_steps(shared, own.ring);
  int stages[kStepsAtOnce];
#pragma unroll
  for (int& stage : stages) {
    stage = own.ring.stage;
    own.ring.advance();
  }
#pragma unroll
  for (int first_tile = 0; first_tile < kWarpTiles; first_tile += kTilesAtOnce) {
    int4 dots[kProducts][kColumns];
#pragma unroll
    for (auto& product : dots) begin_wgmma(product);
#pragma unroll
    for (int i = 0; i < kProducts; ++i) {
      start_dots(dots[i], shared.stages[stages[i / kTilesAtOnce]], own.team,
                 first_tile + i % kTilesAtOnce);
    }
    commit_wgmma();
    if (kWaitsEarly<kColumns> && first_tile + kTilesAtOnce == kWarpTiles && !are_last) {
      wait_for_steps(shared, own.ring);
    }
#pragma unroll
    for (auto& product : dots) wait_for_wgmma(product);
#pragma unroll
    for (int i = 0; i < kProducts; ++i) {
      const int tile = first_tile + i % kTilesAtOnce;
      add_dots(totals[tile], dots[i], own, stages[i / kTilesAtOnce], tile);
    }
  }
#pragma unroll
  for (int stage : stages) arrive(&shared.empty[stage]);
}

// An expert's last group is often small, so each width of wgmma has its own code.
template <int kColumns>
__device__ __forceinline__ void multiply_job(Shared& shared, const Operands& operands,
                                             const SharedJob& told, int tokens, int turn,
                                             Multiplier& own) {
  if constexpr (kExperts > 0 && kColumns * 8 > kNarrowestGroup) {
    if (tokens <= kColumns * 4)
      return multiply_job<kColumns / 2>(shared, operands, told, tokens, turn, own);
  }
  Totals<kColumns> totals = {};
  static_assert(!kWaitsEarly<kColumns> || 2 * kStepsAtOnce <= kStages,
                "the next steps have stages");
  if (kWaitsEarly<kColumns>) wait_for_steps(shared, own.ring);
#pragma unroll 1
  for (int step = 0; step < kSteps; step += kStepsAtOnce) {
    multiply_steps(totals, shared, own, step + kStepsAtOnce == kSteps);
  }
  write_job(shared, operands, told, totals, turn);
}

__device__ __forceinline__ void multiply_jobs(Shared& shared, const Operands& operands, int warp) {
  const StageScales& scales = shared.scales[0];
  Multiplier own = {warp / kTeamWarps, as_shared(&scales.weights[warp * kWarpTiles][quad_index()]),
                    as_shared(reinterpret_cast<const float4*>(scales.tokens) + quad_lane())};
  for_each_job(shared, [&](const SharedJob& told, int tokens, int turn) {
    multiply_job<kGroupSize / 8>(shared, operands, told, tokens, turn, own);
  });
}

__device__ __forceinline__ void init_barriers(Shared& shared) {
  if (threadIdx.x < kStages) {
    init_barrier(&shared.full[threadIdx.x], 1 + 32 + kGatherThreads);
    init_barrier(&shared.empty[threadIdx.x], kMultiplyingThreads);
  } else if (warp_index() == 1 && lane_index() < kJobsInFlight) {
    init_barrier(&shared.told[lane_index()], kTellingArrivals);
  } else if (kStoresLater && threadIdx.x == 64) {
    init_barrier(&shared.results_full, kMultiplyingThreads);
    init_barrier(&shared.results_empty, 32);
  }
  __syncthreads();
}

extern "C" __global__ void __launch_bounds__((kTeams + 1) * kTeamWarps * 32, kResidentBlocks)
    gemm_wgmma(void* output, const int4* weights, const int4* inputs, const int* counts,
               const int* members, int capacity, float scale, unsigned* claimed) {
  // Two teams with 128 tokens need the registers that the copiers can spare.
  constexpr bool kMovesRegisters = kTeams == 2 && kWarpTiles * kGroupSize > 128;
  constexpr int kWeightsWarp = kMultiplyingWarps + kGatherThreads / 32;
  const Operands operands = {output, weights, inputs, counts, members, capacity, scale};
  Shared& shared = *reinterpret_cast<Shared*>(aligned_shared());
  init_barriers(shared);
  begin_matmul();
  const int warp = same_in_warp(warp_index());
  if (warp < kMultiplyingWarps) {
    if (kMovesRegisters) grow_registers<224>();
    multiply_jobs(shared, operands, warp);
  } else {
    if (kMovesRegisters) shrink_registers<56>();
    if (warp < kWeightsWarp) {
      gather_tokens(shared, operands);
    } else if (warp == kWeightsWarp) {
      copy_weights(shared, operands, claimed);
    } else if (kStoresLater) {
      store_results(shared, operands);
    }
    commit_copies();
    wait_for_copies<0>();
  }
}
