// Products of single tokens and an 8-bit matrix, with dp4a. See split_k.cuh.
// The integer dot products are exact, so the results equal the tensor cores' to the bit.
#pragma once
#include "split_k.cuh"

static_assert(kGroupSize == 1, "every lane holds the same token");

// The dynamic shared memory of a thread block that has kBlockTiles tiles and keeps kInputRows rows.
template <int kBlockTiles, int kInputRows>
struct GemvShared {
  static constexpr int kUnits = kBlockTiles * kSlices;
  static constexpr int kUnitTerms = Weights::kTerms * 8;  // one for each quad

  static __device__ __forceinline__ float4* terms() {
    return reinterpret_cast<float4*>(dynamic_shared()) + quad_index();
  }
  static __device__ __forceinline__ int4* rows() { return dynamic_shared() + kUnits * kUnitTerms; }
  static __device__ __forceinline__ float* staged() {
    return reinterpret_cast<float*>(rows() + kInputRows * kSharedRowWords);
  }

  // By the whole block. row_of(tile) gives the input row that a tile multiplies.
  template <class Units, class RowOf>
  static __device__ __forceinline__ void multiply(Units& units, RowOf row_of) {
    units.for_each([&](int unit, const Weights::Half(&halves)[2]) {
      const int4* row = row_of(unit / kSlices);
      const int4* values = row + unit % kSlices * kValueWords;
      const int4* scales = row + kFirstScaleWord + unit % kSlices * kScaleWords;
      float4 own[Weights::kTerms] = {};
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        Weights::multiply_dp4a(own[half % Weights::kTerms], halves[half],
                               Inputs::load_half(values, scales, scales, scales, half));
      }
#pragma unroll
      for (int i = 0; i < Weights::kTerms; ++i) {
        if (quad_lane() == 0) terms()[unit * kUnitTerms + i * 8] = own[i];
      }
    });
    __syncthreads();
  }

  // Afterwards, the quad's two rows of a tile are x and z of this.
  static __device__ __forceinline__ float4 total(int tile, const int4* row) {
    return add_up<8>(terms() + tile * kSlices * kUnitTerms, row, row);
  }

  // Multiplies every tile by one row, and writes the results.
  template <class Units>
  static __device__ __forceinline__ void multiply_and_write(
      Units& units, const int4* row, const Writer<kBlockTiles, 1, kWarps * 32>& writer) {
    multiply(units, [=](int) { return row; });
    for (int tile = warp_index(); tile < kBlockTiles; tile += kWarps) {
      writer.put(staged(), blockIdx.x * kBlockTiles, tile, 0, total(tile, row));
    }
    writer.finish(staged(), blockIdx.x * kBlockTiles);
  }
};
