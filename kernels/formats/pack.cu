// Puts checkpoint rows into a packed matrix, quantising them if need be.
//   source  [count, columns] of type kSource; absent for random weights
//   packed  [experts][padded_rows / 16][slices] units, zeroed beforehand
// The source is rows first to first + count of a stack of matrices with `rows` rows each. Row r of
// one lands on row offset + r * stride, which joins q, k and v and interleaves gate and up.
// One warp per slice of a row.
#include "format.cuh"

enum Source { kFloat32, kFloat16, kBfloat16, kQ8, kRandom };

constexpr int kQ8BlockHalves = 17;  // a scale and 32 bytes

__device__ __forceinline__ float read_value(const void* source, size_t index, int seed, float std) {
  const Bits16* halves = static_cast<const Bits16*>(source);
  if (kSource == kFloat32) return static_cast<const float*>(source)[index];
  if (kSource == kFloat16) return unpack_f16(halves[index]).x;
  if (kSource == kBfloat16) return __uint_as_float(static_cast<unsigned>(halves[index]) << 16);
  if (kSource == kQ8) {
    const Bits16* block = halves + index / 32 * kQ8BlockHalves;
    return reinterpret_cast<const signed char*>(block + 1)[index % 32] * unpack_f16(block[0]).x;
  }
  constexpr float kUnitVariance = 1.7320508f / 2147483648.f;  // of a uniform int32
  return static_cast<int>(hash(hash(0, seed), index) >> 32) * kUnitVariance * std;
}

// Moves the lane's octet of a Q8_0 source without rounding, if the format can hold that.
template <class Format>
__device__ __forceinline__ bool move_q8(int4* unit, int row, const void* source, size_t index,
                                        bool live) {
  if constexpr (Format::kHoldsQ8) {
    if (live) {
      const Bits16* block = static_cast<const Bits16*>(source) + index / 32 * kQ8BlockHalves;
      const Bits16* pairs = block + 1 + quad_lane() * 4;
      Format::store_q8(unit, row, {pairs[0] | pairs[1] << 16, pairs[2] | pairs[3] << 16}, block[0]);
    }
  }
  return Format::kHoldsQ8;
}

extern "C" __global__ void __launch_bounds__(kWarps * 32)
    pack(int4* packed, const void* source, int first, int count, int rows, int columns,
         int padded_rows, int offset, int stride, int seed, float std) {
  const int source_row = blockIdx.x * kWarps + warp_index();
  if (source_row >= count) return;
  const int expert = (first + source_row) / rows;
  const int row = offset + (first + source_row) % rows * stride;
  const size_t tile = (static_cast<size_t>(expert) * padded_rows + row) / kTileRows;
  int4* unit = packed + (tile * gridDim.y + blockIdx.y) * Weights::kUnitWords;
  const int column = blockIdx.y * kSliceColumns + lane_index() * 8;
  const size_t index = static_cast<size_t>(source_row) * columns + column;

  if (kSource == kQ8 && move_q8<Weights>(unit, row % kTileRows, source, index, column < columns)) {
    return;
  }
  Octet octet;
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    octet.value[i] = column + i < columns ? read_value(source, index + i, seed, std) : 0.f;
  }
  Weights::store(unit, row % kTileRows, octet);
}
