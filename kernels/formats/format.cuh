// How weights and matmul inputs are stored and multiplied.
//
// A matrix is [tile of 16 rows][slice of 256 columns], padded with zeros. Each of these units is
// some 16-byte words, in the order in which the lanes of a warp load them for mma.sync. Quad g
// holds rows 2g and 2g + 1 of the tile. An input row is the value words of all its slices, and then
// their scale words.
//
// Every matmul computes an output in one order. A unit gives one or two terms that depend on
// nothing else, and these are added from first to last. So the bits do not depend on the kernel or
// the batch.
//
// A format is a struct in a file of its own, which the launcher names (cudarun/model/formats/).
// An input format has:
//   kValueWords, kScaleWords, kSliceWords   the size of one slice of one row
//   kBlockColumns                           how many adjacent columns are rounded together
//   Half, load_half                         a lane's share of half a slice of 8 tokens
//   store, load                             an octet of a row, from floats and back
//   kHalfOctets, store_halves               if blocks are 128 columns: store, for half a block
// A weight format has:
//   Inputs, kUnitWords                      the format that it multiplies, and the size of a unit
//   Half, load_half                         a lane's share of half a unit
//   Unit, with fetch and half               a lane's share of a unit while its loads are in flight
//   multiply, and perhaps multiply_dp4a     the product of two such halves, into term half % kTerms
//   kTerms, add_terms                       how a unit's terms join the total
//   store, keep, or both                    a row of a unit, from floats or from a file's blocks
//   load                                    the same row, as floats
#pragma once
#include "common.cuh"

using Byte = unsigned char;

constexpr int kTileRows = 16;
constexpr int kSliceColumns = 256;

// The stride of input rows: whole 128-byte lines.
template <class Format, int kRowSlices>
constexpr int kInputRowWords = (kRowSlices * Format::kSliceWords + 7) / 8 * 8;

// Row `row` of input rows that have kRowSlices slices.
template <class Format, int kRowSlices, class Word>
__device__ __forceinline__ Word* input_row(Word* rows, size_t row) {
  return rows + row * kInputRowWords<Format, kRowSlices>;
}

// For load_half, where a unit is in shared memory or is needed at once. A lane's words lie at
// constant distances from its `first`.
struct LoadPlainly {
  __device__ int4 operator()(const int4* first, int distance = 0) const { return first[distance]; }
};

// The Unit of a format whose halves can be multiplied as they are loaded.
template <class Format>
struct TwoHalves {
  typename Format::Half halves[2];

  template <class Load>
  __device__ __forceinline__ void fetch(const int4* unit, Load load) {
    halves[0] = Format::load_half(unit, 0, load);
    halves[1] = Format::load_half(unit, 1, load);
  }

  __device__ __forceinline__ typename Format::Half half(int index) const { return halves[index]; }
};

// One slice of one row of a matrix as a file has it.
struct SourceSlice {
  const void* matrix;
  int columns;  // of the matrix
  int row;
  int first_column;

  __device__ __forceinline__ int width() const {
    return min(columns - first_column, kSliceColumns);
  }

  // Counts the matrix's values row by row.
  __device__ __forceinline__ size_t first_index() const {
    return static_cast<size_t>(row) * columns + first_column;
  }

  template <int kBlockColumns, int kBlockBytes>
  __device__ __forceinline__ const Byte* blocks() const {
    return static_cast<const Byte*>(matrix) + first_index() / kBlockColumns * kBlockBytes;
  }
};

// For formats whose one term is the sum over the slice, taken half by half from zero.
struct SumsEachSlice {
  static constexpr int kTerms = 1;

  static __device__ __forceinline__ void add_terms(float4& total, const float4 (&terms)[1],
                                                   const int4*, const int4*) {
    const float4 slice = terms[0];
    total = {total.x + slice.x, total.y + slice.y, total.z + slice.z, total.w + slice.w};
  }
};

template <class Vector>
__device__ __forceinline__ auto element(const Vector& vector, int index) {
  return index == 0 ? vector.x : index == 1 ? vector.y : index == 2 ? vector.z : vector.w;
}

__device__ __forceinline__ Octet from_bf16(const uint4& pairs) {
  Octet octet;
#pragma unroll
  for (int pair = 0; pair < 4; ++pair) {
    octet.value[2 * pair] = __uint_as_float(element(pairs, pair) << 16);
    octet.value[2 * pair + 1] = __uint_as_float(element(pairs, pair) & 0xffff0000u);
  }
  return octet;
}
