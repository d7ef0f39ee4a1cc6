// Puts checkpoint rows into a packed matrix, quantising them if need be.
//   source  [count, columns] of type kSource; absent for random weights
//   packed  [experts][padded_rows / 16][slices] units, zeroed beforehand
// The source is rows first to first + count of a stack of matrices with `rows` rows each. Row r of
// one lands on row offset + r * stride, which joins q, k and v and interleaves gate and up.
// One warp per slice of a row.
#include "format.cuh"

enum Source { kFloat32, kFloat16, kBfloat16, kQ8, kRandom };

constexpr int kPackWarps = 8;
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

extern "C" __global__ void __launch_bounds__(kPackWarps * 32)
    pack(int4* packed, const void* source, int first, int count, int rows, int columns,
         int padded_rows, int offset, int stride, int seed, float std) {
  const int source_row = blockIdx.x * kPackWarps + warp_index();
  if (source_row >= count) return;
  const int expert = (first + source_row) / rows;
  const int row = offset + (first + source_row) % rows * stride;
  const size_t tile = (static_cast<size_t>(expert) * padded_rows + row) / kTileRows;
  int4* unit = packed + (tile * gridDim.y + blockIdx.y) * kUnitWords;
  const int column = blockIdx.y * kSliceColumns + lane_index() * 8;
  const size_t index = static_cast<size_t>(source_row) * columns + column;

#if !BF16_WEIGHTS
  if (kSource == kQ8) {  // moved without rounding
    if (column >= columns) return;
    const Bits16* block = static_cast<const Bits16*>(source) + index / 32 * kQ8BlockHalves;
    const Bits16* pairs = block + 1 + quad_lane() * 4;
    store_quantized(unit, row % kTileRows, {pairs[0] | pairs[1] << 16, pairs[2] | pairs[3] << 16},
                    block[0]);
    return;
  }
#endif
  Octet octet;
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    octet.value[i] = column + i < columns ? read_value(source, index + i, seed, std) : 0.f;
  }
  store_weights(unit, row % kTileRows, octet);
}
