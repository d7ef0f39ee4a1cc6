// The roles of gemm_wgmma.cu that fill the stages.
#pragma once
#include "wgmma_jobs.cuh"

// A thread block's first job has its own number. With kClaimsJobs, later ones go to whichever block
// asks first, so that all end together although groups and multiprocessors differ. Every job asks
// for the next, so the count wraps to zero for the next kernel. The first lane gets the answer.
__device__ __forceinline__ int ask_for_job(unsigned* claimed, int jobs, int index) {
  if (!kClaimsJobs) return index + gridDim.x;
  wait_for_previous_kernel();
  return lane_index() == 0 ? gridDim.x + atomicInc(claimed, jobs - 1) : 0;
}

__device__ __forceinline__ void copy_step(Shared& shared, const int4* units, int step, int stage) {
  static_assert(kBlockTiles <= 16, "two lanes copy each tile's scales");
  constexpr int kTileWords = kSlices * kUnitWords;
  Barrier* full = &shared.full[stage];
  const int4* scales = units + lane_index() / 2 * kTileWords + 2 * kBlockWords + lane_index() % 2;
  copy_async(reinterpret_cast<int4*>(shared.scales[stage].weights) + lane_index(),
             scales + step / 2 * kUnitWords + step % 2 * 2, lane_index() < 2 * kBlockTiles);
  arrive_after_copies(full);
  if (!is_chosen_lane()) return;
  arrive_expecting(full, sizeof(Stage::weights));
  const int4* blocks = units + step / 2 * kUnitWords + step % 2 * kBlockWords;
#pragma unroll
  for (int tile = 0; tile < kBlockTiles; ++tile) {
    const int warp = tile / kWarpTiles;
    copy_bulk(shared.stages[stage].weights[warp / kTeamWarps][tile % kWarpTiles][warp % kTeamWarps],
              blocks + tile * kTileWords, kBlockWords * 16, full, kWeightsAreUsedOnce);
  }
}

// One warp. It copies without waiting for the previous kernel, so the first stages fill while that
// one runs. It asks for its next job two steps early, which hides the time that the answer takes.
__device__ __forceinline__ void copy_weights(Shared& shared, const Operands& operands,
                                             unsigned* claimed) {
  const int groups = same_in_warp(Groups(operands.counts).count());
  Ring ring;
  unsigned turn = 0;
  for (int index = blockIdx.x; index < groups * kRowBlocks; ++turn) {
    const Job job = find_job(operands.counts, groups, index);
    tell_job(shared, turn, job, operands);
    const int4* units = tile_weights(operands, job.group, job.first_tile);
#pragma unroll 2
    for (int step = 0; step < kSteps; ++step, ring.advance()) {
      if (step == kSteps - 2) index = ask_for_job(claimed, groups * kRowBlocks, index);
      wait_for_phase(&shared.empty[ring.stage], ring.lap - 1);
      copy_step(shared, units, step, ring.stage);
    }
    index = same_in_warp(index);
  }
  tell_job(shared, turn, {}, operands);
}

// Orders the tokens' scales so that a lane finds those of its four tokens in two columns in one
// word.
__device__ __forceinline__ int scale_slot(int token) {
  return token / 16 * 16 + token % 8 / 2 * 4 + token / 8 % 2 * 2 + token % 2;
}

// Two warps. Eight threads take a token's block. In a large group, tokens past the end repeat the
// last one, which is quicker than testing each.
template <int kTokens>
__device__ __forceinline__ void gather_job(Shared& shared, const Operands& operands,
                                           const SharedJob& told, int tokens, Ring& ring) {
  if constexpr (kExperts > 0 && kTokens > kNarrowestGroup) {
    if (tokens <= kTokens / 2) return gather_job<kTokens / 2>(shared, operands, told, tokens, ring);
  }
  constexpr bool kRepeats = kTokens > kNarrowestGroup;
  constexpr int kValueRounds = kTokens / 8;
  constexpr int kScaleRounds = (kTokens + kGatherThreads - 1) / kGatherThreads;
  const int thread = threadIdx.x % kGatherThreads;
  const int token = thread / 8;
  const int word = thread % 8;
  // In words. There are too few registers for as many pointers.
  unsigned values[kValueRounds];
  unsigned scales[kScaleRounds];
#pragma unroll
  for (int round = 0; round < kValueRounds; ++round) {
    values[round] = input_offset(told.member(round * 8 + token)) + word;
  }
#pragma unroll
  for (int round = 0; round < kScaleRounds; ++round) {
    scales[round] = input_offset(told.member(round * kGatherThreads + thread));
  }
  wait_for_previous_kernel();
#pragma unroll 1
  for (int step = 0; step < kSteps; ++step, ring.advance()) {
    wait_for_phase(&shared.empty[ring.stage], ring.lap - 1);
    int4* own = as_shared(&shared.stages[ring.stage].tokens[token][word ^ token]);
    const int4* blocks = as_global(operands.inputs + step * 8);
#pragma unroll
    for (int round = 0; round < kValueRounds; ++round) {
      copy_async(own + round * 8 * 8, blocks + values[round],
                 kRepeats || round * 8 + token < tokens);
    }
#pragma unroll
    for (int round = 0; round < kScaleRounds; ++round) {
      const float* row = reinterpret_cast<const float*>(operands.inputs + scales[round]);
      copy_scalar_async(
          shared.scales[ring.stage].tokens + round * kGatherThreads + scale_slot(thread),
          row + Inputs::scale_offset(kSlices, step), kRepeats || thread < tokens);
    }
    arrive_after_copies(&shared.full[ring.stage]);
  }
}

__device__ __forceinline__ void gather_tokens(Shared& shared, const Operands& operands) {
  Ring ring;
  for_each_job(shared, [&](const SharedJob& told, int tokens, int) {
    gather_job<kGroupSize>(shared, operands, told, tokens, ring);
  });
}
