// What the matmuls for few tokens share. There, reading the weights is all that takes time.
// The kWarps warps of a thread block take its units in turn, straight into registers, kDepth ahead.
// Each unit's terms go to shared memory, and are then added in slice order.
#pragma once
#include "writer.cuh"

enum InputPath {
  kInPlace,  // every warp reads the tokens from global memory
  kCopied,   // the block first copies them to shared memory, which pays when several tiles use each
  kRounded,  // the inputs are float32 rows, which the block first rounds into shared memory
};

constexpr int kRowWords = kSlices * Inputs::kSliceWords;
constexpr int kSharedRowWords = kRowWords | 1;  // an odd stride spreads the tokens over the banks
constexpr int kFirstScaleWord = kSlices * kValueWords;

// as_global keeps the compiler from adding `distance` to the lane's index, which would cost each
// load its own 64-bit address.
struct LoadStreaming {
  __device__ int4 operator()(const int4* first, int distance = 0) const {
    return load_streaming(as_global(first) + distance);
  }
};

// A warp's share of the thread block's kUnits units. address_of(unit) says where one lies.
template <int kUnits, class AddressOf>
class UnitRing {
 public:
  // Starts the first loads.
  __device__ __forceinline__ explicit UnitRing(AddressOf address_of) : address_of_(address_of) {
#pragma unroll
    for (int round = 0; round < kDepth; ++round) fetch(round);
  }

  // Calls visit(unit, its two halves).
  template <class Visit>
  __device__ __forceinline__ void for_each(Visit visit) {
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      if (!has_unit(round)) break;
      const Weights::Unit& unit = units_[round % kDepth];
      const Weights::Half halves[2] = {unit.half(0), unit.half(1)};
      visit(round * kWarps + warp_index(), halves);
      fetch(round + kDepth);
    }
  }

 private:
  static constexpr int kRounds = (kUnits + kWarps - 1) / kWarps;

  static __device__ __forceinline__ bool has_unit(int round) {
    return (round + 1) * kWarps <= kUnits || round * kWarps + warp_index() < kUnits;
  }

  __device__ __forceinline__ void fetch(int round) {
    if (round >= kRounds || !has_unit(round)) return;
    units_[round % kDepth].fetch(address_of_(round * kWarps + warp_index()), LoadStreaming());
  }

  AddressOf address_of_;
  Weights::Unit units_[kDepth];
};

template <int kUnits, class AddressOf>
__device__ __forceinline__ UnitRing<kUnits, AddressOf> start_units(AddressOf address_of) {
  return UnitRing<kUnits, AddressOf>(address_of);
}

// Adds up one tile's terms. `terms` is the lane's first, and the next is kStride on.
template <int kStride>
__device__ __forceinline__ float4 add_up(const float4* terms, const int4* even_row,
                                         const int4* odd_row) {
  float4 total = {};
#pragma unroll
  for (int slice = 0; slice < kSlices; ++slice) {
    float4 own[Weights::kTerms];
#pragma unroll
    for (int i = 0; i < Weights::kTerms; ++i)
      own[i] = terms[(slice * Weights::kTerms + i) * kStride];
    const int scales = kFirstScaleWord + slice * kScaleWords;
    Weights::add_terms(total, own, even_row + scales, odd_row + scales);
  }
  return total;
}

// For kRounded, by the whole block, and a barrier must follow. Lane i has the number of token i's
// row.
__device__ __forceinline__ void round_rows(int4* shared, const void* values, int own_row,
                                           int tokens) {
  for (int job = warp_index(); job < tokens * kSlices; job += kWarps) {
    const size_t row = __shfl_sync(kAllLanes, own_row, job / kSlices);
    const int column = job % kSlices * kSliceColumns + lane_index() * 8;
    const Octet octet =
        load_octet(static_cast<const float*>(values) + row * kSlices * kSliceColumns + column);
    Inputs::store(shared + job / kSlices * kSharedRowWords, kSlices, column, octet);
  }
}
