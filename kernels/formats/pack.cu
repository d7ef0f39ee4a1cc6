// Puts checkpoint rows into a packed matrix, quantising them if need be.
//   source  [count, columns] of type kSource; absent for random weights
//   packed  [experts][padded_rows / 16][slices] units, zeroed beforehand
// The source is rows first to first + count of a stack of matrices with `rows` rows each. Row r of
// one lands on row offset + r * stride, which joins q, k and v and interleaves gate and up.
// If the source starts with a whole matrix, `gap` rows that are not wanted may follow each one, as
// the up rows follow the gate rows where a tensor stacks both for every expert.
// One warp per slice of a row.
#include "format_q8.cuh"

enum Source {
  kFloat32,
  kFloat16,
  kBfloat16,
  kQ8,  // blocks of Q8_0, for a format that rounds them again
  kRandom,
  kKept,  // blocks that the format keeps as they are
};

__device__ __forceinline__ float read_value(const void* source, size_t index, int seed, float std) {
  const Bits16* halves = static_cast<const Bits16*>(source);
  if (kSource == kFloat32) return static_cast<const float*>(source)[index];
  if (kSource == kFloat16) return unpack_f16(halves[index]).x;
  if (kSource == kBfloat16) return __uint_as_float(static_cast<unsigned>(halves[index]) << 16);
  if (kSource == kQ8) {
    const Bits16* block = halves + index / 32 * kQ8BlockBytes / 2;
    return reinterpret_cast<const signed char*>(block + 1)[index % 32] * unpack_f16(block[0]).x;
  }
  constexpr float kUnitVariance = 1.7320508f / 2147483648.f;  // of a uniform int32
  return static_cast<int>(hash(hash(0, seed), index) >> 32) * kUnitVariance * std;
}

template <class Format>
__device__ __forceinline__ void pack_row(int4* unit, int row, const SourceSlice& source, int seed,
                                         float std) {
  if constexpr (kSource == kKept) {
    Format::keep(unit, row, source);
  } else {
    Octet octet;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int column = lane_index() * 8 + i;
      const size_t index = source.first_index() + column;
      octet.value[i] = column < source.width() ? read_value(source.matrix, index, seed, std) : 0.f;
    }
    Format::store(unit, row, octet);
  }
}

extern "C" __global__ void __launch_bounds__(kWarps * 32)
    pack(int4* packed, const void* source, int first, int count, int rows, int columns,
         int padded_rows, int offset, int stride, int seed, float std, int gap) {
  const int index = blockIdx.x * kWarps + warp_index();
  if (index >= count) return;
  const int source_row = index + index / rows * gap;
  const int expert = (first + index) / rows;
  const int row = offset + (first + index) % rows * stride;
  const size_t tile = (static_cast<size_t>(expert) * padded_rows + row) / kTileRows;
  int4* unit = packed + (tile * gridDim.y + blockIdx.y) * Weights::kUnitWords;
  const int first_column = blockIdx.y * kSliceColumns;
  pack_row<Weights>(unit, row % kTileRows, {source, columns, source_row, first_column}, seed, std);
}
