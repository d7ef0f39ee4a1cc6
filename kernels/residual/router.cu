// The router's product in float32, before the norm's 1 / rms, which route.cu applies.
//   scores    [rows, kExperts] f32
//   counts    [kExperts], cleared for route.cu
//   weights   [kExperts, kWidth] f32, already multiplied by the norm's weights
//   residual  [rows, kWidth] f32
// With kBiasedScores, [kExperts] biases follow the weights. The order of the experts then depends
// on 1 / rms, so this kernel applies it, and adds the biases.
// A warp owns kWarpExperts x kWarpRows scores, and a thread block is kRowWarps such warps by rows
// and the rest by experts. They share their operands in L1 or, with kStages, in shared memory. A
// step is 128 columns. Whatever the sizes, each lane sums the same columns in the same order.
#include "lane_sums.cuh"

constexpr int kRowWords = kWidth / 4;
constexpr int kSteps = kRowWords / 32;
constexpr int kBlockExperts = kWarps / kRowWarps * kWarpExperts;
constexpr int kBlockRows = kRowWarps * kWarpRows;
constexpr int kScores = kWarpRows * kWarpExperts;
constexpr int kLaneScores = (kScores + 31) / 32;  // once they are summed over the lanes

// The warp's first, counted from the thread block's.
__device__ __forceinline__ int warp_expert() { return warp_index() / kRowWarps * kWarpExperts; }
__device__ __forceinline__ int warp_row() { return warp_index() % kRowWarps * kWarpRows; }

// The lane's words of the thread block's operands. Those past the end repeat the last.
struct Operands {
  const float4* weights;
  const float4* residual;
  int rows;

  __device__ __forceinline__ const float4* weight(int expert, int step) const {
    const int index = min(static_cast<int>(blockIdx.x) * kBlockExperts + expert, kExperts - 1);
    return weights + index * kRowWords + lane_index() + step * 32;
  }

  __device__ __forceinline__ const float4* value(int row, int step) const {
    const int index = min(static_cast<int>(blockIdx.y) * kBlockRows + row, rows - 1);
    return residual + index * kRowWords + lane_index() + step * 32;
  }
};

// Some steps of the same, in shared memory. Each step's copies are a group.
struct StagedOperands {
  static constexpr int kStageWords = (kBlockExperts + kBlockRows) * 32;

  __device__ __forceinline__ float4* weight(int expert, unsigned step) const {
    return reinterpret_cast<float4*>(dynamic_shared()) + step % max(kStages, 1) * kStageWords +
           expert * 32 + lane_index();
  }

  __device__ __forceinline__ float4* value(int row, int step) const {
    return weight(kBlockExperts + row, step);
  }

  __device__ __forceinline__ void fetch(const Operands& from, int step) const {
    const auto copy = [=](float4* shared, const float4* global) {
      copy_async(reinterpret_cast<int4*>(shared), reinterpret_cast<const int4*>(global),
                 step < kSteps);
    };
#pragma unroll
    for (int first = 0; first < kBlockExperts; first += kWarps) {
      copy(weight(first + warp_index(), step), from.weight(first + warp_index(), step));
    }
#pragma unroll
    for (int first = 0; first < kBlockRows; first += kWarps) {
      copy(value(first + warp_index(), step), from.value(first + warp_index(), step));
    }
    commit_copies();
  }
};

static_assert(kStages == 0 || (kBlockExperts % kWarps == 0 && kBlockRows % kWarps == 0),
              "the warps share the copies evenly");

__device__ __forceinline__ void add_product(float& sum, const float4& first, const float4& second) {
  sum = fmaf(first.x, second.x, sum);
  sum = fmaf(first.y, second.y, sum);
  sum = fmaf(first.z, second.z, sum);
  sum = fmaf(first.w, second.w, sum);
}

// A lane's share of the warp's scores, and of its rows' sums of squares.
struct Sums {
  float scores[kScores] = {};
  float squares[kWarpRows] = {};

  template <class Source>
  __device__ __forceinline__ void add_step(const Source& source, int step) {
    float4 weights[kWarpExperts];
#pragma unroll
    for (int e = 0; e < kWarpExperts; ++e) weights[e] = *source.weight(warp_expert() + e, step);
#pragma unroll
    for (int r = 0; r < kWarpRows; ++r) {
      const float4 value = *source.value(warp_row() + r, step);
#pragma unroll
      for (int e = 0; e < kWarpExperts; ++e)
        add_product(scores[r * kWarpExperts + e], weights[e], value);
      if (kBiasedScores) add_product(squares[r], value, value);
    }
  }

  __device__ __forceinline__ void add_all_steps(const Operands& operands) {
    if constexpr (kStages == 0) {
#pragma unroll kDepth
      for (int step = 0; step < kSteps; ++step) add_step(operands, step);
    } else {
      const StagedOperands staged;
      for (int step = 0; step < kStages - 1; ++step) staged.fetch(operands, step);
#pragma unroll 1
      for (int step = 0; step < kSteps; ++step) {
        wait_for_copies<(kStages > 2 ? kStages - 2 : 0)>();
        __syncthreads();
        staged.fetch(operands, step + kStages - 1);
        add_step(staged, step);
      }
    }
  }
};

extern "C" __global__ void __launch_bounds__(kWarps * 32, 1)
    router(float* scores, int* counts, const float4* weights, const float4* residual,
           const int* row_count, float epsilon) {
  let_next_kernel_start();
  const int first_expert = blockIdx.x * kBlockExperts + warp_expert();
  const int first_row = blockIdx.y * kBlockRows + warp_row();
  const int rows = *row_count;
  if (blockIdx.y * kBlockRows >= rows) return;
  const int experts = min(kWarpExperts, kExperts - first_expert);  // there may be none
  if (first_row == 0 && experts > 0) {
    prefetch_to_l2(weights + first_expert * kRowWords, experts * kWidth * 4);
  }
  const int first_score = lane_index() * kScores / 32;
  float biases[kLaneScores];
#pragma unroll
  for (int i = 0; kBiasedScores && i < kLaneScores; ++i) {
    const float* all = reinterpret_cast<const float*>(weights + kExperts * kRowWords);
    biases[i] = all[min(first_expert + (first_score + i) % kWarpExperts, kExperts - 1)];
  }
  wait_for_previous_kernel();

  Sums sums;
  sums.add_all_steps({weights, residual, rows});
  sum_over_lanes<kScores>(sums.scores);
  if (kBiasedScores) {
    sum_over_lanes<kWarpRows>(sums.squares);  // a lane's scores are all of the row that it gets
    const float inverse_rms = fast_rsqrt(fmaf(sums.squares[0], 1.f / kHidden, epsilon));
#pragma unroll
    for (int i = 0; i < kLaneScores; ++i) {
      sums.scores[i] = fmaf(sums.scores[i], inverse_rms, biases[i]);
    }
  }
#pragma unroll
  for (int i = 0; i < kLaneScores; ++i) {
    const int row = first_row + (first_score + i) / kWarpExperts;
    const int expert = (first_score + i) % kWarpExperts;
    const bool is_first_holder = lane_index() * kScores % 32 == 0;
    if (is_first_holder && expert < experts && row < rows) {
      scores[row * kExperts + first_expert + expert] = sums.scores[i];
    }
  }
  if (first_row == 0 && lane_index() < experts) counts[first_expert + lane_index()] = 0;
}
