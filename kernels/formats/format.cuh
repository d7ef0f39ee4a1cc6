// How weights and matmul inputs are stored and multiplied. Both formats offer the same names.
//
// A matrix is [tile of 16 rows][slice of 256 columns], padded with zeros, and each of these units
// is kUnitWords 16-byte words in mma fragment order. Quad g holds rows 2g and 2g + 1 of the tile.
// An input row is the value words of all its slices, then their scale words.
//
// Every matmul computes an output in one order: each slice is summed from zero, half by half, and
// the slices are added from first to last. So the bits do not depend on the kernel or the batch.
#pragma once
#include "common.cuh"

constexpr int kTileRows = 16;
constexpr int kSliceColumns = 256;

#if BF16_WEIGHTS
#include "format_bf16.cuh"
#else
#include "format_q8.cuh"
#endif

// The stride of input rows: whole 128-byte lines.
template <int kRowSlices>
constexpr int kInputRowWords = (kRowSlices * (kValueWords + kScaleWords) + 7) / 8 * 8;
