// The quantised types of GGUF files that format_stored.cuh keeps as they are.
//
// Each is a small code for every weight, which stands for an integer level, and a scale for every
// 32 or 16 columns: weight = scale * level, less a minimum in two of them. A type says:
//   kBits, kLevels              the size of a code, and how it gives its level
//   kBlockColumns               of a block in the file
//   kScaleOffset, kScaleBytes   which bytes of such a block are not codes
//   kGroupColumns               how many columns share a scale
//   code                        of one column of a block in the file; only packing needs it
//   scale                       of one group of a slice
#pragma once
#include "format.cuh"

enum Levels {
  kSigned,    // the code is the level
  kUnsigned,  // the same; such a type has minimums, and says what they are
  kLookedUp,  // the code is an index into the type's table of 16 signed bytes
};

// All that a row's blocks in one slice have besides their codes, in the file's order.
struct Scales {
  int4 words;
  unsigned tail;  // bytes 16 and 17
  float unit;     // a power of two, by which the f16 factors are multiplied

  __device__ __forceinline__ unsigned word(int index) const { return element(words, index); }
  __device__ __forceinline__ Byte byte(int index) const { return word(index / 4) >> index % 4 * 8; }
  __device__ __forceinline__ float f16(int index) const {
    const float2 pair = unpack_f16(word(index / 2));
    return (index % 2 ? pair.y : pair.x) * unit;
  }
};

// factor * (byte `index` of `four`, less kOffset), exactly. Moving the byte into a float's mantissa
// is quicker than converting it.
template <int kOffset = 0>
__device__ __forceinline__ float times_byte(float factor, unsigned four, int index) {
  const float raised = __uint_as_float(__byte_perm(four, 0x47000000u, 0x7404 + 16 * index));
  return fmaf(raised, factor, -(32768.f + kOffset) * factor);
}

// Files hold runs of kRun bytes. A run's lowest kBits bits are kRun columns, its next bits the next
// kRun columns, and so on.
template <int kBits, int kRun>
__device__ __forceinline__ int read_bits(const Byte* runs, int column) {
  constexpr int kRunColumns = kRun * 8 / kBits;
  const int shift = column % kRunColumns / kRun * kBits;
  const Byte byte = runs[column / kRunColumns * kRun + column % kRun];
  return (byte >> shift) & ((1 << kBits) - 1);
}

// Blocks of 32 columns, which start with an f16 scale.
template <int kCodeBits, Levels kCodeLevels>
struct SmallBlocks {
  static constexpr int kBits = kCodeBits;
  static constexpr Levels kLevels = kCodeLevels;
  static constexpr int kBlockColumns = 32;
  static constexpr int kScaleOffset = 0;
  static constexpr int kScaleBytes = 2;
  static constexpr int kGroupColumns = 32;

  static __device__ __forceinline__ float scale(const Scales& scales, int group) {
    return scales.f16(group);
  }
};

// Blocks of a whole slice. A group's scale is a small integer times the block's f16 factor.
template <int kCodeBits, Levels kCodeLevels>
struct LargeBlocks {
  static constexpr int kBits = kCodeBits;
  static constexpr Levels kLevels = kCodeLevels;
  static constexpr int kBlockColumns = kSliceColumns;
  static constexpr int kScaleOffset = 0;
  static constexpr int kGroupColumns = 32;
};

// Only for rows that alternate with another type's. A whole matrix takes format_q8.cuh.
struct Q8_0 : SmallBlocks<8, kSigned> {
  static __device__ int code(const Byte* block, int column) {
    return static_cast<signed char>(block[2 + column]);
  }
};

struct Q4_0 : SmallBlocks<4, kSigned> {
  static __device__ int code(const Byte* block, int column) {
    return read_bits<4, 16>(block + 2, column) - 8;
  }
};

struct Q5_0 : SmallBlocks<5, kSigned> {
  static __device__ int code(const Byte* block, int column) {
    return read_bits<4, 16>(block + 6, column) + 16 * read_bits<1, 1>(block + 2, column) - 16;
  }
};

struct IQ4_NL : SmallBlocks<4, kLookedUp> {
  // -127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113
  static __device__ __forceinline__ uint4 table() {
    return {0xbfad9881u, 0xf6eaddcfu, 0x26190d01u, 0x71594535u};
  }

  static __device__ int code(const Byte* block, int column) {
    return read_bits<4, 16>(block + 2, column);
  }
};

// 4-bit floats, doubled to make them integers, and a scale that is a power of two.
struct MXFP4 : SmallBlocks<4, kLookedUp> {
  static constexpr int kScaleBytes = 1;

  // 0, 1, 2, 3, 4, 6, 8, 12, and their negatives
  static __device__ __forceinline__ uint4 table() {
    return {0x03020100u, 0x0c080604u, 0xfdfeff00u, 0xf4f8fafcu};
  }

  static __device__ int code(const Byte* block, int column) {
    return read_bits<4, 16>(block + 1, column);
  }

  // The two smallest scales are below float32's normal range, and become zero.
  static __device__ __forceinline__ float scale(const Scales& scales, int group) {
    return 0.5f * __uint_as_float(static_cast<unsigned>(scales.byte(group)) << 23);
  }
};

// Two f16 factors, then eight scales and eight minimums of 6 bits. Words 1 and 2 have the first
// four of each, and in their spare bits the tops of the last four, whose rest is in word 3.
template <int kCodeBits>
struct WithMinimums : LargeBlocks<kCodeBits, kUnsigned> {
  static constexpr int kScaleBytes = 16;

  // Those of four groups, a byte each.
  static __device__ __forceinline__ unsigned six_bits(unsigned first, unsigned rest, int half) {
    return half == 0 ? first & 0x3f3f3f3fu : (rest & 0x0f0f0f0fu) | (first >> 2 & 0x30303030u);
  }

  static __device__ __forceinline__ float scale(const Scales& scales, int group) {
    return times_byte(scales.f16(0), six_bits(scales.word(1), scales.word(3), group / 4),
                      group % 4);
  }

  // A group's minimum is the product of these two.
  static __device__ __forceinline__ float minimum_factor(const Scales& scales) {
    return scales.f16(1);
  }

  static __device__ __forceinline__ float minimum(const Scales& scales, int group) {
    return times_byte(1.f, six_bits(scales.word(2), scales.word(3) >> 4, group / 4), group % 4);
  }
};

struct Q4_K : WithMinimums<4> {
  static __device__ int code(const Byte* block, int column) {
    return read_bits<4, 32>(block + 16, column);
  }
};

struct Q5_K : WithMinimums<5> {
  static __device__ int code(const Byte* block, int column) {
    return read_bits<4, 32>(block + 48, column) + 16 * read_bits<1, 32>(block + 16, column);
  }
};

// The codes come first, then sixteen signed scales and the factor.
struct Q6_K : LargeBlocks<6, kSigned> {
  static constexpr int kScaleOffset = 192;
  static constexpr int kScaleBytes = 18;
  static constexpr int kGroupColumns = 16;

  static __device__ int code(const Byte* block, int column) {
    return read_bits<4, 64>(block, column) + 16 * read_bits<2, 32>(block + 128, column) - 32;
  }

  static __device__ __forceinline__ float scale(const Scales& scales, int group) {
    const float factor = unpack_f16(scales.tail).x * scales.unit;
    return times_byte<128>(factor, scales.word(group / 4) ^ 0x80808080u, group % 4);
  }
};

// The factor, then the top two bits of eight scales, then their other four.
struct IQ4_XS : LargeBlocks<4, kLookedUp> {
  static constexpr int kScaleBytes = 8;

  static __device__ __forceinline__ uint4 table() { return IQ4_NL::table(); }

  static __device__ int code(const Byte* block, int column) {
    return read_bits<4, 16>(block + 8, column);
  }

  static __device__ __forceinline__ float scale(const Scales& scales, int group) {
    const int top = (scales.word(0) >> (16 + 2 * group)) & 3;
    const int rest = (scales.word(1) >> (4 * group)) & 15;
    return scales.f16(0) * (16 * top + rest - 32);
  }
};
