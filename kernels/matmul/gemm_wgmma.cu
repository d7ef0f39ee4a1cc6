// Multiplies many tokens by an int8 matrix or by their experts, with Hopper's wgmma. See
// matmul.cuh.
//
// A job is kBlockTiles tiles times a group of tokens, and the thread blocks take the jobs in turn.
// A job has a step for each block of 128 columns, and each step passes through one of kStages
// stages of shared memory. The warps have different roles, and meet only at each stage's two
// barriers:
//   kTeams teams of four warps  multiply. Each warp owns kWarpTiles tiles, for all the tokens.
//   one warp                    copies weights, and tells the teams what each job is.
//   two warps                   gather the tokens.
// The copiers run ahead into the next job while the teams write their results.
#include "ptx_hopper.cuh"
#include "writer.cuh"

constexpr int kTeamWarps = 4;
constexpr int kMultiplyingWarps = kTeams * kTeamWarps;
constexpr int kGatherThreads = 64;
constexpr int kBlockTiles = kMultiplyingWarps * kWarpTiles;
constexpr int kRowBlocks = kRows / kTileRows / kBlockTiles;
constexpr int kSteps = 2 * kSlices;
constexpr int kBlockWords = Weights::kBlockWords;
constexpr int kJobsInFlight = (kStages + kSteps - 1) / kSteps + 1;
constexpr int kStagedTokens = kGroupSize < 32 ? kGroupSize : 32;  // SwiGLU rounds these at a time
// The jobs that run together cover this many groups, so L2 serves both their weights and their
// tokens.
constexpr int kStripeGroups = kExperts > 0 ? 2 : 8;

static_assert(kSteps % kStepsAtOnce == 0 && kStepsAtOnce <= kStages, "whole batches of steps");
static_assert(kStackPlace == kAlone, "int8 shares its inputs with no other format");

constexpr int kAllTeams = 1;  // a named barrier

using BlockWriter = Writer<kBlockTiles, kStagedTokens, kMultiplyingWarps * 32>;

struct Stage {
  int4 weights[kTeams][kWarpTiles][kTeamWarps][kBlockWords];  // a wgmma reads kTeamWarps of these
  int4 tokens[kGroupSize][8];
};

struct __align__(16) StageScales {
  unsigned weights[kBlockTiles][8];  // a pair for each quad
  float tokens[kGroupSize < 16 ? 16 : kGroupSize];
};

struct __align__(16) Job {
  Group group;
  int first_tile;
};

struct __align__(16) SharedJob {
  Job job;
  int members[kGroupSize];
};

struct Shared {
  Stage stages[kStages];
  StageScales scales[kStages];
  SharedJob jobs[kJobsInFlight];
  Barrier full[kStages];
  Barrier empty[kStages];
  float staged[kEpilogue == kSwiGlu ? kStagedTokens * BlockWriter::kStagedStride : 4];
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
  const int first_group = index / (kStripeGroups * kRowBlocks) * kStripeGroups;
  const unsigned width = min(groups - first_group, kStripeGroups);
  const unsigned in_stripe = index - first_group * kRowBlocks;
  return {Groups(counts).find(first_group + in_stripe % width),
          static_cast<int>(in_stripe / width) * kBlockTiles};
}

// The copiers have few registers and share their schedulers with the teams, so an instruction that
// waits for an address costs them a hundred cycles. Their steps are unrolled, so that every address
// is a register that does not change, plus a constant.
constexpr int kUnrolledSteps = kSteps % 4 == 0 ? 4 : 2;

__device__ __forceinline__ void tell_job(SharedJob& told, const Job& job,
                                         const Operands& operands) {
  if (is_chosen_lane()) told.job = job;
  const int* members = operands.members + job.group.expert * operands.capacity + job.group.first;
#pragma unroll
  for (int first = 0; kExperts > 0 && first < kGroupSize; first += 32) {
    const int token = first + lane_index();
    copy_scalar_async(told.members + token, members + token, token < job.group.size);
  }
}

// One warp. It does not wait for the previous kernel, so the first stages fill while that one runs.
__device__ __forceinline__ void copy_weights(Shared& shared, const Operands& operands, int groups) {
  static_assert(kBlockTiles <= 16, "two lanes copy each tile's scales");
  constexpr int kTileWords = kSlices * kUnitWords;
  Ring ring;
  for (int index = blockIdx.x, turn = 0; index < groups * kRowBlocks; index += gridDim.x, ++turn) {
    const Job job = find_job(operands.counts, groups, index);
    const int4* units = tile_weights(operands, job.group, job.first_tile);
    const int4* scales = units + lane_index() / 2 * kTileWords + 2 * kBlockWords + lane_index() % 2;
#pragma unroll 2
    for (int step = 0; step < kSteps; ++step, ring.advance()) {
      wait_for_phase(&shared.empty[ring.stage], ring.lap - 1);
      if (step == 0) tell_job(shared.jobs[turn % kJobsInFlight], job, operands);
      Barrier* full = &shared.full[ring.stage];
      copy_async(reinterpret_cast<int4*>(shared.scales[ring.stage].weights) + lane_index(),
                 scales + step / 2 * kUnitWords + step % 2 * 2, lane_index() < 2 * kBlockTiles);
      arrive_after_copies(full);
      if (!is_chosen_lane()) continue;
      arrive_expecting(full, sizeof(Stage::weights));
      const int4* blocks = units + step / 2 * kUnitWords + step % 2 * kBlockWords;
#pragma unroll
      for (int tile = 0; tile < kBlockTiles; ++tile) {
        const int warp = tile / kWarpTiles;
        copy_bulk(shared.stages[ring.stage]
                      .weights[warp / kTeamWarps][tile % kWarpTiles][warp % kTeamWarps],
                  blocks + tile * kTileWords, kBlockWords * 16, full, kWeightsAreUsedOnce);
      }
    }
  }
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
                                           const Group& group, Ring& ring) {
  if constexpr (kExperts > 0 && kTokens > kStagedTokens) {
    if (group.size <= kTokens / 2) return gather_job<kTokens / 2>(shared, operands, group, ring);
  }
  constexpr int kValueRounds = kTokens / 8;
  constexpr int kScaleRounds = (kTokens + kGatherThreads - 1) / kGatherThreads;
  const int thread = threadIdx.x % kGatherThreads;
  const int token = thread / 8;
  const int word = thread % 8;
  const int place = word ^ token;
  const int4* values[kValueRounds];
  const float* scales[kScaleRounds];
#pragma unroll
  for (int round = 0; round < kValueRounds; ++round) {
    const int row = member(operands, group, round * 8 + token);
    values[round] = as_global(operands.inputs + input_offset(row) + word);
  }
#pragma unroll
  for (int round = 0; round < kScaleRounds; ++round) {
    const int row = member(operands, group, round * kGatherThreads + thread);
    scales[round] = as_global(reinterpret_cast<const float*>(operands.inputs + input_offset(row)));
  }
  wait_for_previous_kernel();
#pragma unroll 1
  for (int first = 0; first < kSteps; first += kUnrolledSteps) {
#pragma unroll
    for (int step = 0; step < kUnrolledSteps; ++step, ring.advance()) {
      wait_for_phase(&shared.empty[ring.stage], ring.lap - 1);
      int4* own = as_shared(&shared.stages[ring.stage].tokens[token][place]);
#pragma unroll
      for (int round = 0; round < kValueRounds; ++round)
        copy_async(own + round * 8 * 8, values[round] + step * 8,
                   kTokens > kStagedTokens || round * 8 + token < group.size);
#pragma unroll
      for (int round = 0; round < kScaleRounds; ++round) {
        copy_scalar_async(
            shared.scales[ring.stage].tokens + round * kGatherThreads + scale_slot(thread),
            scales[round] + Inputs::scale_offset(kSlices, step),
            kTokens > kStagedTokens || thread < group.size);
      }
      arrive_after_copies(&shared.full[ring.stage]);
    }
#pragma unroll
    for (const int4*& row : values) row = as_global(row + kUnrolledSteps * 8);
#pragma unroll
    for (const float*& row : scales) row = as_global(row + Inputs::scale_offset(0, kUnrolledSteps));
  }
}

__device__ __forceinline__ void gather_tokens(Shared& shared, const Operands& operands,
                                              int groups) {
  Ring ring;
  for (int index = blockIdx.x; index < groups * kRowBlocks; index += gridDim.x) {
    gather_job<kGroupSize>(shared, operands, find_job(operands.counts, groups, index).group, ring);
  }
}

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
__device__ __forceinline__ void multiply_steps(float4 (&totals)[kWarpTiles][kColumns],
                                               Shared& shared, Multiplier& own, bool are_last) {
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
  __syncwarp();
  if (is_chosen_lane()) {
#pragma unroll
    for (int stage : stages) arrive(&shared.empty[stage]);
  }
}

template <int kColumns>
__device__ __forceinline__ void write_job(Shared& shared, const Operands& operands,
                                          const SharedJob& told,
                                          const float4 (&totals)[kWarpTiles][kColumns]) {
  constexpr int kStagedColumns = kStagedTokens / 8;
  const Job job = told.job;
#pragma unroll
  for (int first = 0; first < kColumns * 8; first += kStagedTokens) {
    if (first >= job.group.size) break;
    const Group group = {job.group.expert, job.group.first + first, job.group.size - first};
    const BlockWriter writer = {operands, group, told.members + first};
    if (kEpilogue == kSwiGlu) meet_at(kAllTeams, kMultiplyingWarps * 32);
#pragma unroll
    for (int i = 0; i < kStagedColumns * kWarpTiles; ++i) {
      const int column = i / kWarpTiles;
      writer.put(shared.staged, job.first_tile, warp_index() * kWarpTiles + i % kWarpTiles, column,
                 totals[i % kWarpTiles][first / 8 + column]);
    }
    if (kEpilogue == kSwiGlu) {
      meet_at(kAllTeams, kMultiplyingWarps * 32);
      writer.round_staged(shared.staged, job.first_tile);
    }
  }
}

// An expert's last group is often small, so each width of wgmma has its own code.
template <int kColumns>
__device__ __forceinline__ void multiply_job(Shared& shared, const Operands& operands,
                                             const SharedJob& told, int tokens, Multiplier& own) {
  if constexpr (kExperts > 0 && kColumns * 8 > kStagedTokens) {
    if (tokens <= kColumns * 4)
      return multiply_job<kColumns / 2>(shared, operands, told, tokens, own);
  }
  float4 totals[kWarpTiles][kColumns] = {};
  static_assert(!kWaitsEarly<kColumns> || 2 * kStepsAtOnce <= kStages,
                "the next steps have stages");
  if (kWaitsEarly<kColumns>) wait_for_steps(shared, own.ring);
#pragma unroll 1
  for (int step = 0; step < kSteps; step += kStepsAtOnce) {
    multiply_steps(totals, shared, own, step + kStepsAtOnce == kSteps);
  }
  write_job(shared, operands, told, totals);
}

__device__ __forceinline__ void multiply_jobs(Shared& shared, const Operands& operands, int groups,
                                              int warp) {
  const StageScales& scales = shared.scales[0];
  Multiplier own = {warp / kTeamWarps, as_shared(&scales.weights[warp * kWarpTiles][quad_index()]),
                    as_shared(reinterpret_cast<const float4*>(scales.tokens) + quad_lane())};
  for (int index = blockIdx.x, turn = 0; index < groups * kRowBlocks; index += gridDim.x, ++turn) {
    wait_for_phase(&shared.full[own.ring.stage], own.ring.lap);
    const SharedJob& told = shared.jobs[turn % kJobsInFlight];
    multiply_job<kGroupSize / 8>(shared, operands, told, same_in_warp(told.job.group.size), own);
  }
}

extern "C" __global__ void __launch_bounds__((kTeams + 1) * kTeamWarps * 32, kResidentBlocks)
    gemm_wgmma(void* output, const int4* weights, const int4* inputs, const int* counts,
               const int* members, int capacity, float scale) {
  // Two teams with 128 tokens need the registers that the copiers can spare.
  constexpr bool kMovesRegisters = kTeams == 2 && kWarpTiles * kGroupSize > 128;
  const Operands operands = {output, weights, inputs, counts, members, capacity, scale};
  Shared& shared = *reinterpret_cast<Shared*>(aligned_shared());
  if (threadIdx.x < kStages) {
    init_barrier(&shared.full[threadIdx.x], 1 + 32 + kGatherThreads);
    init_barrier(&shared.empty[threadIdx.x], kMultiplyingWarps);
  }
  __syncthreads();
  begin_matmul();
  const int groups = same_in_warp(Groups(counts).count());
  const int warp = same_in_warp(warp_index());
  if (warp < kMultiplyingWarps) {
    if (kMovesRegisters) grow_registers<224>();
    multiply_jobs(shared, operands, groups, warp);
  } else {
    if (kMovesRegisters) shrink_registers<56>();
    if (warp < kMultiplyingWarps + kGatherThreads / 32) {
      gather_tokens(shared, operands, groups);
    } else if (warp == kMultiplyingWarps + kGatherThreads / 32) {
      copy_weights(shared, operands, groups);
    }
    commit_copies();
    wait_for_copies<0>();
  }
}
