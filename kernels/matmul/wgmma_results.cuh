// How a job's results leave gemm_wgmma.cu. The tensor cores are idle while the teams write them, so
// with kStagesResults the commonest epilogues have quicker ways than writer.cuh's, to the same
// bits.
#pragma once
#include "wgmma_jobs.cuh"

constexpr int kAllTeams = 1;  // a named barrier
constexpr int kMultiplyingThreads = kMultiplyingWarps * 32;
constexpr bool kRoundsByHalves =
    kStagesResults && kEpilogue == kSwiGlu && Outputs::kBlockColumns == kBlockTiles * 8;
constexpr bool kStoresLater = kStagesResults && kStores16Bits;

static_assert(!kStagesResults || (kBlockTiles == 16 && kGroupSize <= 16 * kMultiplyingWarps),
              "a lane stores a word of each token, and a warp rounds 16 tokens");

template <int kTokens>
using TeamsWriter = Writer<kBlockTiles, kTokens, kMultiplyingThreads>;

// A lane's sums for the warp's tiles, and for columns of 8 tokens.
template <int kColumns>
using Totals = float4[kWarpTiles][kColumns];

// Puts the warp's results for kTokens tokens, from `first` on, and for SwiGLU waits for all others.
template <int kTokens, int kColumns>
__device__ __forceinline__ TeamsWriter<kTokens> put_tokens(Shared& shared, const Operands& operands,
                                                           const Job& job, const int* members,
                                                           const Totals<kColumns>& totals,
                                                           int first) {
  const Group group = {job.group.expert, job.group.first + first, job.group.size - first};
  const TeamsWriter<kTokens> writer = {operands, group, members + first};
  if (kEpilogue == kSwiGlu) meet_at(kAllTeams, kMultiplyingThreads);
#pragma unroll
  for (int i = 0; i < kTokens / 8 * kWarpTiles; ++i) {
    const int column = i / kWarpTiles;
    writer.put(shared.staged, job.first_tile, warp_index() * kWarpTiles + i % kWarpTiles, column,
               totals[i % kWarpTiles][first / 8 + column]);
  }
  if (kEpilogue == kSwiGlu) meet_at(kAllTeams, kMultiplyingThreads);
  return writer;
}

// Each warp rounds 16 of the staged tokens; see store_halves.
template <class Format>
__device__ __forceinline__ void round_by_halves(Shared& shared, const Operands& operands,
                                                const SharedJob& told) {
  constexpr int kOutputSlices = kOutputWidth / kSliceColumns;
  const Job job = told.job;
  if (same_in_warp(warp_index() * 16 >= job.group.size)) return;
  const int token = warp_index() * 16 + lane_index() % 16;
  const float* own = shared.staged + token * kStagedStride + lane_index() / 16 * kBlockTiles * 4;
  Octet octets[Format::kHalfOctets];
#pragma unroll
  for (int i = 0; i < Format::kHalfOctets; ++i) octets[i] = load_octet(own + i * 8);
  int4* row =
      input_row<Format, kOutputSlices>(static_cast<int4*>(operands.output), told.member(token));
  Format::store_halves(row, kOutputSlices, job.first_tile * 8, octets, token < job.group.size);
}

// Leaves 16-bit results to store_results.
template <int kColumns>
__device__ __forceinline__ void stage_results(Shared& shared, const Operands& operands,
                                              const Job& job, Totals<kColumns>& totals, int turn) {
  const int first_pair = warp_index() * kWarpTiles * 8 + quad_index();
  const auto for_each_sum = [&](auto use) {
#pragma unroll
    for (int i = 0; i < kColumns * kWarpTiles; ++i) {
      use(totals[i % kWarpTiles][i / kWarpTiles], i % kWarpTiles, i / kWarpTiles);
    }
  };
  if (kBiased) {
    const float2* biases = biases_of(operands, job.group.expert) + job.first_tile * 8 + first_pair;
    for_each_sum([&](float4& sum, int tile, int) {
      const float2 bias = biases[tile * 8];
      sum = {sum.x + bias.x, sum.y + bias.x, sum.z + bias.y, sum.w + bias.y};
    });
  }
  if (const float scale = operands.scale; scale != 1.f) {
    for_each_sum([&](float4& sum, int, int) {
      sum = {sum.x * scale, sum.y * scale, sum.z * scale, sum.w * scale};
    });
  }
  wait_for_phase(&shared.results_empty, turn - 1);
  float* own = as_shared(shared.staged + quad_lane() * 2 * kStagedStride + first_pair);
  for_each_sum([&](float4& sum, int tile, int column) {
    float* even = own + column * 8 * kStagedStride + tile * 8;
    even[0] = __uint_as_float(pack_results(sum.x, sum.z));
    even[kStagedStride] = __uint_as_float(pack_results(sum.y, sum.w));
  });
  arrive(&shared.results_full);
}

// One warp. A multiprocessor stores only about 32 bytes a cycle, so the teams go on meanwhile.
__device__ __forceinline__ void store_results(Shared& shared, const Operands& operands) {
  for_each_job(shared, [&](const SharedJob& told, int tokens, int turn) {
    const Job job = told.job;
    float4* output = static_cast<float4*>(operands.output) + job.first_tile * 2 + lane_index();
    const float4* staged = reinterpret_cast<const float4*>(shared.staged) + lane_index();
    wait_for_phase(&shared.results_full, turn);
#pragma unroll 4
    for (int token = 0; token < tokens; ++token) {
      const long long row = kExperts > 0 ? told.members[token] : job.group.first + token;
      output[row * (kOutputWidth / 8)] = staged[token * (kStagedStride / 4)];
    }
    arrive(&shared.results_empty);
  });
}

template <int kColumns>
__device__ __forceinline__ void write_job(Shared& shared, const Operands& operands,
                                          const SharedJob& told, Totals<kColumns>& totals,
                                          int turn) {
  const Job job = told.job;
  if constexpr (kStoresLater) {
    stage_results(shared, operands, job, totals, turn);
  } else if constexpr (kRoundsByHalves) {
    put_tokens<kColumns * 8>(shared, operands, job, told.members, totals, 0);
    round_by_halves<Outputs>(shared, operands, told);
  } else {
#pragma unroll
    for (int first = 0; first < kColumns * 8; first += kNarrowestGroup) {
      if (first >= job.group.size) break;
      const auto writer =
          put_tokens<kNarrowestGroup>(shared, operands, job, told.members, totals, first);
      if (kEpilogue == kSwiGlu) writer.round_staged(shared.staged, job.first_tile);
    }
  }
}
