// What the roles of gemm_wgmma.cu share: the stages, and the jobs that pass through them.
#pragma once
#include "ptx_hopper.cuh"
#include "writer.cuh"

constexpr int kTeamWarps = 4;
constexpr int kMultiplyingWarps = kTeams * kTeamWarps;
constexpr int kGatherThreads = 64;
constexpr int kBlockTiles = kMultiplyingWarps * kWarpTiles;
constexpr int kRowBlocks = kRows / kTileRows / kBlockTiles;
constexpr int kSteps = 2 * kSlices;
constexpr int kBlockWords = Weights::kBlockWords;
// Those in the stages, one that is being told, one whose results the teams write, and one whose
// results are being stored. No role falls further behind, so a job's place needs no release.
constexpr int kJobsInFlight = (kStages + kSteps - 1) / kSteps + 3;
constexpr int kNarrowestGroup = kGroupSize < 32 ? kGroupSize : 32;  // that has code of its own
// The jobs that run together cover this many groups, so L2 serves both their weights and their
// tokens.
constexpr int kSweepGroups = kExperts > 0 ? 2 : 8;

// A token's staged results: SwiGLU's floats, or twice as many 16-bit values.
constexpr int kStagedStride = staged_stride(kBlockTiles);
constexpr int kStagedTokens = kStagesResults         ? kGroupSize
                              : kEpilogue == kSwiGlu ? kNarrowestGroup
                                                     : 0;

struct Stage {
  int4 weights[kTeams][kWarpTiles][kTeamWarps][kBlockWords];  // a wgmma reads kTeamWarps of these
  int4 tokens[kGroupSize][8];
};

struct __align__(16) StageScales {
  unsigned weights[kBlockTiles][8];  // a pair for each quad
  float tokens[kGroupSize < 16 ? 16 : kGroupSize];
};

struct __align__(16) Job {
  Group group;  // empty after the last job
  int first_tile;
};

struct __align__(16) SharedJob {
  Job job;
  int members[kGroupSize];

  // The output row of a token. Tokens past the end repeat the last one.
  __device__ __forceinline__ int member(int token) const {
    token = min(token, job.group.size - 1);
    return kExperts > 0 ? members[token] : job.group.first + token;
  }
};

struct Shared {
  Stage stages[kStages];
  StageScales scales[kStages];
  SharedJob jobs[kJobsInFlight];
  float staged[kStagedTokens > 0 ? kStagedTokens * kStagedStride : 4];
  Barrier full[kStages];
  Barrier empty[kStages];
  Barrier told[kJobsInFlight];
  Barrier results_full;
  Barrier results_empty;
};

static_assert(sizeof(Shared) == kSharedBytes, "the size that the host assumes");

// Each role's place in the ring of stages.
struct Ring {
  int stage = 0;
  int lap = 0;

  __device__ __forceinline__ void advance() {
    lap += stage == kStages - 1;
    stage = stage == kStages - 1 ? 0 : stage + 1;
  }
};

__device__ __forceinline__ Job find_job(const int* counts, int groups, int index) {
  const int first_group = index / (kSweepGroups * kRowBlocks) * kSweepGroups;
  const unsigned width = min(groups - first_group, kSweepGroups);
  const unsigned in_sweep = index - first_group * kRowBlocks;
  return {Groups(counts).find(first_group + in_sweep % width),
          static_cast<int>(in_sweep / width) * kBlockTiles};
}

// One warp tells the others what the thread block's job of this turn is.
__device__ __forceinline__ void tell_job(Shared& shared, unsigned turn, const Job& job,
                                         const Operands& operands) {
  SharedJob& told = shared.jobs[turn % kJobsInFlight];
  const int* members = operands.members + job.group.expert * operands.capacity + job.group.first;
#pragma unroll
  for (int first = 0; kExperts > 0 && first < kGroupSize; first += 32) {
    const int token = first + lane_index();
    copy_scalar_async(told.members + token, members + token, token < job.group.size);
  }
  if (kExperts > 0) arrive_after_copies(&shared.told[turn % kJobsInFlight]);
  if (is_chosen_lane()) {
    told.job = job;
    arrive(&shared.told[turn % kJobsInFlight]);
  }
}

constexpr int kTellingArrivals = kExperts > 0 ? 1 + 32 : 1;

// Calls work(job, tokens, turn) for each job that is told.
template <class Work>
__device__ __forceinline__ void for_each_job(Shared& shared, Work work) {
  for (unsigned turn = 0;; ++turn) {
    wait_for_phase(&shared.told[turn % kJobsInFlight], turn / kJobsInFlight);
    const SharedJob& told = shared.jobs[turn % kJobsInFlight];
    const int tokens = same_in_warp(told.job.group.size);
    if (tokens == 0) return;
    work(told, tokens, turn);
  }
}
