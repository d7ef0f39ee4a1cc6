// What the matmul kernels share: finding a thread block's tokens and weights.
//   weights  [max(kExperts, 1)][kRows / 16][kSlices] units, and with kBiased, then
//            [max(kExperts, 1)][kRows] f32, which are added to the products
//   inputs   matmul input rows
//   counts   the tokens of each expert; for a dense matrix (kExperts = 0), the one token count
//   members  [kExperts, capacity]: each token's output row. Its input row is that / kFanOut.
// Results are written for the first kWrittenRows rows: all of them, unless another matrix's follow.
// A group is up to kGroupSize tokens that use the same matrix.
#pragma once
#include "format.cuh"

using Inputs = Weights::Inputs;
constexpr int kUnitWords = Weights::kUnitWords;
constexpr int kValueWords = Inputs::kValueWords;
constexpr int kScaleWords = Inputs::kScaleWords;

enum Epilogue {
  kStore,       // output [tokens, kOutputWidth] f32 = scale * product
  kAccumulate,  // output += scale * product
  kSwiGlu,  // even rows gate odd rows, by kActivation; output is input rows in the format Outputs
  kSwiGluFloats,  // the same before rounding: output [tokens, kOutputWidth] f32
  kStoreBf16,     // as kStore, in bf16
  kStoreCapped,   // output [tokens, kOutputWidth] f32 = scale * tanh(product / scale)
  kStoreF16,      // as kStore, in f16
};

constexpr bool kStores16Bits = kEpilogue == kStoreBf16 || kEpilogue == kStoreF16;

// The kernel just before the gate and up matmul writes the routing. The down matmul starts only
// once that one has waited, so it can find its experts, and load them, before its own wait.
constexpr bool kWaitsForRouting =
    kExperts > 0 && (kEpilogue == kSwiGlu || kEpilogue == kSwiGluFloats);

// The matrices of a stack read the same inputs, so their kernels run side by side. The first lets
// the others start only once the inputs are there. They wait for it at their end, so that the
// kernel after the stack waits for all.
enum StackPlace { kAlone, kFirstInStack, kLaterInStack };

// A kernel calls these in turn: before it reads the routing, before the inputs, and at its end.
__device__ __forceinline__ void begin_matmul() {
  if (kWaitsForRouting) wait_for_previous_kernel();
  if (kStackPlace != kFirstInStack) let_next_kernel_start();
}

__device__ __forceinline__ void wait_for_inputs() {
  if (kStackPlace != kLaterInStack) wait_for_previous_kernel();
  if (kStackPlace == kFirstInStack) let_next_kernel_start();
}

__device__ __forceinline__ void end_matmul() {
  if (kStackPlace == kLaterInStack) wait_for_previous_kernel();
}

// On Hopper, experts get small groups only where most have just one.
constexpr bool kWeightsAreUsedOnce = kExperts > 0 && kGroupSize <= 32;

struct Operands {
  void* output;
  const int4* weights;
  const int4* inputs;
  const int* counts;
  const int* members;
  int capacity;
  float scale;
};

struct Group {
  int expert;
  int first;  // among the expert's tokens
  int size;   // at most 0 if this block has no work
};

// Groups are numbered expert by expert. Every warp works this out for itself.
class Groups {
 public:
  __device__ __forceinline__ explicit Groups(const int* counts) {
#pragma unroll
    for (int i = 0; i < kLaneExperts; ++i) {
      const int expert = kExperts > 0 ? lane_index() * kLaneExperts + i : 0;
      tokens_[i] = expert < max(kExperts, 1) ? counts[expert] : 0;
      own_groups_ += groups_for(tokens_[i]);
    }
  }

  __device__ __forceinline__ int count() const {
    return kExperts > 0 ? reduce_lanes(own_groups_, Add()) : own_groups_;
  }

  __device__ __forceinline__ Group find(int wanted) const {
    if (kExperts == 0) {
      return {0, wanted * kGroupSize, min(tokens_[0] - wanted * kGroupSize, kGroupSize)};
    }
    int first = (wanted - (sum_up_to_lane(own_groups_) - own_groups_)) * kGroupSize;
    Group own = {0, 0, 0};
#pragma unroll
    for (int i = 0; i < kLaneExperts; ++i) {
      if (first >= 0 && first < tokens_[i]) {
        own = {lane_index() * kLaneExperts + i, first, min(tokens_[i] - first, kGroupSize)};
      }
      first -= groups_for(tokens_[i]) * kGroupSize;
    }
    // At most one lane has found it, and the others hold zeros.
    return {static_cast<int>(warp_max_unsigned(own.expert)),
            static_cast<int>(warp_max_unsigned(own.first)),
            static_cast<int>(warp_max_unsigned(own.size))};
  }

 private:
  static __device__ __forceinline__ int groups_for(unsigned tokens) {
    return (tokens + kGroupSize - 1) / kGroupSize;
  }

  static constexpr int kLaneExperts = kExperts > 32 ? (kExperts + 31) / 32 : 1;
  int tokens_[kLaneExperts];
  int own_groups_ = 0;
};

// The output row of a group's token. Tokens past the end repeat the last one.
__device__ __forceinline__ int member(const Operands& operands, const Group& group, int token) {
  const int index = group.first + min(token, group.size - 1);
  return kExperts > 0 ? operands.members[group.expert * operands.capacity + index] : index;
}

__device__ __forceinline__ int input_offset(int output_row) {
  return static_cast<unsigned>(output_row) / kFanOut * kInputRowWords<Inputs, kSlices>;
}

__device__ __forceinline__ const int4* tile_weights(const Operands& operands, const Group& group,
                                                    int tile) {
  const size_t index = static_cast<size_t>(group.expert) * (kRows / kTileRows) + tile;
  return operands.weights + index * kSlices * kUnitWords;
}
