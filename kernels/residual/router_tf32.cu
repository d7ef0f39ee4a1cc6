// As router.cu without biases, on the tensor cores. They read only the leading 11 bits of each
// operand (tf32), which loses far less than rounding the experts' inputs to 8 bits does.
//
// A stretch is 128 columns. Its product is a chain of mma.sync from zero, and a score is the sum of
// its stretches from first to last. A warp owns kRowTiles x kExpertTiles tiles of 16 rows x 8
// experts. There are two ways to share out the work, with the same bits:
//   kStages = 0  For few rows. All the warps have the same scores, and each takes some stretches.
//   otherwise    Each warp has scores of its own, kRowWarps of them by rows and the rest by
//                experts. They share their operands through stages of shared memory.
#include "common.cuh"

constexpr int kRowWords = kWidth / 4;
constexpr int kStretchWords = 32;
constexpr int kStretches = kRowWords / kStretchWords;
constexpr int kQuadWords = 4;  // what a quad reads of a row at a time: two steps of mma.sync
constexpr int kWarpRows = kRowTiles * 16;
constexpr int kWarpExperts = kExpertTiles * 8;

// The thread block's operands. Those past its end repeat the last.
struct Operands {
  const float4* weights;
  const float4* residual;
  int first_expert;
  int first_row;
  int experts;
  int rows;

  __device__ __forceinline__ const float4* weight(int expert) const {
    return weights + (first_expert + min(expert, experts - 1)) * kRowWords;
  }

  __device__ __forceinline__ const float4* value(int row) const {
    return residual + (first_row + min(row, rows - 1)) * kRowWords;
  }

  __device__ __forceinline__ void store(float* scores, int row, int expert, float score) const {
    if (row < rows && expert < experts) {
      scores[(first_row + row) * kExperts + first_expert + expert] = score;
    }
  }
};

// A lane's share of the warp's scores.
struct Sums {
  float4 tiles[kRowTiles][kExpertTiles] = {};

  // Takes the lane's word of each of the quad's rows, 8 apart, and likewise of its experts.
  template <class Value, class Weight>
  __device__ __forceinline__ void add_words(Value value, Weight weight) {
    float4 weights[kExpertTiles];
#pragma unroll
    for (int e = 0; e < kExpertTiles; ++e) weights[e] = weight(e * 8);
#pragma unroll
    for (int r = 0; r < kRowTiles; ++r) {
      const float4 upper = value(r * 16);
      const float4 lower = kBlockRows > 8 ? value(r * 16 + 8) : upper;
#pragma unroll
      for (int e = 0; e < kExpertTiles; ++e) {
        mma_tf32(tiles[r][e], {upper.x, lower.x, upper.y, lower.y}, weights[e].x, weights[e].y);
      }
#pragma unroll
      for (int e = 0; e < kExpertTiles; ++e) {
        mma_tf32(tiles[r][e], {upper.z, lower.z, upper.w, lower.w}, weights[e].z, weights[e].w);
      }
    }
  }

  __device__ __forceinline__ void add(const Sums& later) {
#pragma unroll
    for (int i = 0; i < kRowTiles * kExpertTiles; ++i) {
      float4& own = tiles[i / kExpertTiles][i % kExpertTiles];
      const float4& more = later.tiles[i / kExpertTiles][i % kExpertTiles];
      own = {own.x + more.x, own.y + more.y, own.z + more.z, own.w + more.w};
    }
  }

  // Calls use(row, expert, score), counting both from the warp's first.
  template <class Use>
  __device__ __forceinline__ void for_each(Use use) const {
#pragma unroll
    for (int i = 0; i < kRowTiles * kExpertTiles; ++i) {
      const float4& own = tiles[i / kExpertTiles][i % kExpertTiles];
      const int row = i / kExpertTiles * 16 + quad_index();
      const int expert = i % kExpertTiles * 8 + quad_lane() * 2;
      use(row, expert, own.x);
      use(row, expert + 1, own.y);
      use(row + 8, expert, own.z);
      use(row + 8, expert + 1, own.w);
    }
  }
};

// A thread block of one score would waste most of each mma. There each quad takes another stretch
// of the row and of one expert, and the products lie on the diagonal.
constexpr bool kOnDiagonal = kBlockRows == 1 && kBlockExperts == 1;
constexpr int kWarpStretches = kOnDiagonal ? 8 : 1;

__device__ __forceinline__ Sums multiply_stretches(const Operands& operands, int first_stretch) {
  constexpr int kLaneWords = kStretchWords / kQuadWords;
  const int stretch = min(first_stretch + quad_index() % kWarpStretches, kStretches - 1);
  const int first = stretch * kStretchWords + quad_lane();
  float4 weights[kExpertTiles][kLaneWords];
#pragma unroll
  for (int tile = 0; tile < kExpertTiles; ++tile) {
    const float4* own = operands.weight(tile * 8 + quad_index()) + first;
#pragma unroll
    for (int i = 0; i < kLaneWords; ++i) weights[tile][i] = own[i * kQuadWords];
  }
  wait_for_previous_kernel();
  float4 values[(kBlockRows + 7) / 8][kLaneWords];
#pragma unroll
  for (int row = 0; row < kBlockRows; row += 8) {
    const float4* own = operands.value(row + quad_index()) + first;
#pragma unroll
    for (int i = 0; i < kLaneWords; ++i) values[row / 8][i] = own[i * kQuadWords];
  }
  __syncwarp();  // or the compiler starts some of those loads only after the first products
  Sums sums;
#pragma unroll
  for (int i = 0; i < kLaneWords; ++i) {
    sums.add_words([&](int row) { return values[kBlockRows > 8 ? row / 8 : 0][i]; },
                   [&](int expert) { return weights[expert / 8][i]; });
  }
  return sums;
}

using Products = float[kBlockRows][kBlockExperts];

__device__ __forceinline__ void score_by_stretches(float* scores, const Operands& operands) {
  Products* of_stretch = reinterpret_cast<Products*>(dynamic_shared());
#pragma unroll 1
  for (int first = warp_index() * kWarpStretches; first < kStretches;
       first += kWarps * kWarpStretches) {
    multiply_stretches(operands, first).for_each([&](int row, int expert, float product) {
      if (kOnDiagonal && row == expert && first + row < kStretches) {
        of_stretch[first + row][0][0] = product;
      } else if (!kOnDiagonal && row < kBlockRows && expert < kBlockExperts) {
        of_stretch[first][row][expert] = product;
      }
    });
  }
  __syncthreads();
#pragma unroll 1
  for (int index = threadIdx.x; index < kBlockRows * kBlockExperts; index += kWarps * 32) {
    const int row = index / kBlockExperts;
    const int expert = index % kBlockExperts;
    float score = 0.f;
#pragma unroll
    for (int stretch = 0; stretch < kStretches; ++stretch)
      score += of_stretch[stretch][row][expert];
    operands.store(scores, row, expert, score);
  }
}

// A step is kStepWords of each expert and then of each row, and its copies are a group. Odd lines
// are swizzled, so that two quads read from different banks.
struct Stages {
  static constexpr int kStepWords = 2 * kQuadWords;
  static constexpr int kSteps = kRowWords / kStepWords;
  static constexpr int kLinesAtOnce = kWarps * 32 / kStepWords;

  static __device__ __forceinline__ int4* word(unsigned step, int line, int index) {
    const int first_line = step % max(kStages, 1) * (kBlockExperts + kBlockRows);
    return dynamic_shared() + (first_line + line) * kStepWords + (index ^ line % 2 * kQuadWords);
  }

  static __device__ __forceinline__ void fetch(const Operands& operands, int step) {
    const int own_line = threadIdx.x / kStepWords;
    const int index = threadIdx.x % kStepWords;
#pragma unroll
    for (int first = 0; first < kBlockExperts + kBlockRows; first += kLinesAtOnce) {
      const float4* source = first < kBlockExperts
                                 ? operands.weight(first + own_line)
                                 : operands.value(first - kBlockExperts + own_line);
      copy_async(word(step, own_line, index) + first * kStepWords,
                 reinterpret_cast<const int4*>(source) + step * kStepWords + index, step < kSteps);
    }
    commit_copies();
  }

  // Reads the lane's words, by the distance from the first of the quad's lines.
  static __device__ __forceinline__ auto reader(int step, int first_line, int first_word) {
    const int4* own = word(step, quad_index(), first_word + quad_lane()) + first_line * kStepWords;
    return [=](int line) { return reinterpret_cast<const float4*>(own)[line * kStepWords]; };
  }
};

static_assert(kStages == 0 || (kBlockExperts % Stages::kLinesAtOnce == 0 &&
                               kBlockRows % Stages::kLinesAtOnce == 0),
              "the warps share the copies evenly");
static_assert(kSharedBytes == (kStages > 0 ? kStages * (kBlockExperts + kBlockRows) *
                                                 Stages::kStepWords * sizeof(int4)
                                           : kStretches * sizeof(Products)),
              "the size that the host assumes");

__device__ __forceinline__ void score_in_stages(float* scores, const Operands& operands) {
  constexpr int kStretchSteps = kStretchWords / Stages::kStepWords;
  const int warp_row = warp_index() % kRowWarps * kWarpRows;
  const int warp_expert = warp_index() / kRowWarps * kWarpExperts;
  wait_for_previous_kernel();
  for (int step = 0; step < kStages - 1; ++step) Stages::fetch(operands, step);
  Sums totals;
#pragma unroll 1
  for (int first_step = 0; first_step < Stages::kSteps; first_step += kStretchSteps) {
    Sums sums;
#pragma unroll
    for (int i = 0; i < kStretchSteps; ++i) {
      const int step = first_step + i;
      wait_for_copies<(kStages > 2 ? kStages - 2 : 0)>();
      __syncthreads();
      Stages::fetch(operands, step + kStages - 1);
#pragma unroll
      for (int word = 0; word < Stages::kStepWords; word += kQuadWords) {
        sums.add_words(Stages::reader(step, kBlockExperts + warp_row, word),
                       Stages::reader(step, warp_expert, word));
      }
    }
    totals.add(sums);
  }
  totals.for_each([&](int row, int expert, float score) {
    operands.store(scores, warp_row + row, warp_expert + expert, score);
  });
}

extern "C" __global__ void __launch_bounds__(kWarps * 32, 1)
    router_tf32(float* scores, int* counts, const float4* weights, const float4* residual,
                const int* row_count) {
  let_next_kernel_start();
  const int first_expert = blockIdx.x * kBlockExperts;
  const int first_row = blockIdx.y * kBlockRows;
  const int experts = min(kExperts - first_expert, kBlockExperts);
  const int rows = min(*row_count - first_row, kBlockRows);
  if (rows <= 0) return;
  const Operands operands = {weights, residual, first_expert, first_row, experts, rows};
  if constexpr (kStages == 0) {
    score_by_stretches(scores, operands);
  } else {
    score_in_stages(scores, operands);
  }
  if (first_row == 0 && threadIdx.x < experts) counts[first_expert + threadIdx.x] = 0;
}
