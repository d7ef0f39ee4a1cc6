// The twins that need no other thread, and the warp's matrix products.
#pragma once
#include <cmath>
#include <cstdint>
#include <cstring>

#include "runtime.h"

using harness::bit_cast;

// No step goes through a subnormal float, so flush-to-zero leaves subnormal f16 values alone.
static inline float from_f16(uint16_t half) {
  const unsigned magnitude = half & 0x7FFF;
  const unsigned normal = (magnitude << 13) + ((magnitude >= 0x7C00 ? 224u : 112u) << 23);
  const unsigned subnormal = bit_cast<unsigned>(static_cast<int>(magnitude) * 0x1p-24f);
  return bit_cast<float>((magnitude < 0x400 ? subnormal : normal) | (half & 0x8000u) << 16);
}

static inline float from_bf16(uint16_t half) { return bit_cast<float>(unsigned{half} << 16); }

static inline unsigned drop_bits_to_even(unsigned bits, int count) {
  return (bits + (1 << (count - 1)) - 1 + (bits >> count & 1)) >> count;
}

static inline unsigned to_f16(float x) {
  if (std::isnan(x)) return 0x7FFF;
  const unsigned sign = bit_cast<unsigned>(x) >> 16 & 0x8000;
  const float magnitude = std::fabs(x);
  if (magnitude >= 65520.f) return sign | 0x7C00;
  if (magnitude < 0x1p-14f) return sign | static_cast<unsigned>(std::rint(magnitude * 0x1p24f));
  return sign | drop_bits_to_even(bit_cast<unsigned>(magnitude) - (112u << 23), 13);
}

static inline unsigned to_bf16(float x) {
  return std::isnan(x) ? 0x7FFF : drop_bits_to_even(bit_cast<unsigned>(x), 16);
}

unsigned pack_f16(float first, float second) { return to_f16(first) | to_f16(second) << 16; }
unsigned pack_bf16(float first, float second) { return to_bf16(first) | to_bf16(second) << 16; }
float2 unpack_f16(unsigned pair) { return {from_f16(pair), from_f16(pair >> 16)}; }

// A float has enough bits that rounding twice gives what rounding once would.
unsigned subtract_f16(unsigned a, unsigned b) {
  return pack_f16(from_f16(a) - from_f16(b), from_f16(a >> 16) - from_f16(b >> 16));
}

float fast_exp2(float x) { return x < -126.f ? 0.f : std::exp2(x); }

int dp4a(int a, int b, int start) {
  for (int bit = 0; bit < 32; bit += 8) start += int8_t(a >> bit) * int8_t(b >> bit);
  return start;
}

unsigned __byte_perm(unsigned low, unsigned high, unsigned selector) {
  const uint64_t bytes = uint64_t{high} << 32 | low;
  unsigned word = 0;
  for (int i = 0; i < 4; ++i) word |= (bytes >> 8 * (selector >> 4 * i & 7) & 0xFF) << 8 * i;
  return word;
}

int __float2int_rn(float x) {
  if (std::isnan(x)) return 0;
  return x >= 0x1p31f ? INT32_MAX : x <= -0x1p31f ? INT32_MIN : static_cast<int>(std::rint(x));
}

unsigned long long __float2ull_rn(float x) {
  if (std::isnan(x)) return 1ull << 63;
  return x >= 0x1p64f ? UINT64_MAX : x <= 0 ? 0 : static_cast<uint64_t>(std::rint(x));
}

// The operands of one mma.sync as plain matrices. In PTX's layout, lane 4g + t holds word t of
// each 16-byte half of rows g and g + 8 of A and of column g of B, and columns 2t and 2t + 1 of
// rows g and g + 8 of the sums.
struct Product {
  alignas(64) int rows[16][8];
  alignas(64) int columns[8][8];
  alignas(64) int sums[16][8];  // the bits of floats, unless the operands are bytes

  void put(int lane, int4 a, int b0, int b1, int4 start) {
    const int g = lane / 4;
    const int t = lane % 4;
    rows[g][t] = a.x;
    rows[g + 8][t] = a.y;
    rows[g][t + 4] = a.z;
    rows[g + 8][t + 4] = a.w;
    columns[g][t] = b0;
    columns[g][t + 4] = b1;
    put_start(lane, start);
  }

  void put_start(int lane, int4 start) {
    const int g = lane / 4;
    const int t = lane % 4;
    sums[g][2 * t] = start.x;
    sums[g][2 * t + 1] = start.y;
    sums[g + 8][2 * t] = start.z;
    sums[g + 8][2 * t + 1] = start.w;
  }

  void multiply_int8(int4 (&fragments)[32]) const {
    multiply<int8_t, int>(fragments, [](int8_t byte) { return byte; });
  }

  void multiply_bf16(int4 (&fragments)[32]) const {
    multiply<uint16_t, float>(fragments, [](uint16_t half) { return from_bf16(half); });
  }

  void multiply_tf32(int4 (&fragments)[32]) const {
    multiply<uint32_t, float>(fragments,
                              [](uint32_t bits) { return bit_cast<float>(bits >> 13 << 13); });
  }

  // The order of k cannot show, as the products add up exactly. They span 2^-48 to 2^32, too much
  // for one double, so `high` gathers multiples of 2^-8 and `low` what it rounds away.
  void multiply_f16(int4 (&fragments)[32]) const {
    uint16_t a_bits[16 * 16], b_bits[8 * 16];
    std::memcpy(a_bits, rows, sizeof rows);
    std::memcpy(b_bits, columns, sizeof columns);
    double a[16 * 16];
    float b_columns[8 * 16];
    for (int i = 0; i < 16 * 16; ++i) a[i] = from_f16(a_bits[i]);
    for (int i = 0; i < 8 * 16; ++i) b_columns[i] = from_f16(b_bits[i]);

    typedef double Row __attribute__((vector_size(8 * sizeof(double))));
    constexpr double kOffset = 0x1.8p44;
    Row b[16];
    for (int k = 0; k < 16; ++k) {
      const float* p = b_columns + k;
      b[k] = Row{p[0], p[16], p[32], p[48], p[64], p[80], p[96], p[112]};
    }
    double highs[16 * 8], lows[16 * 8];
    for (int row = 0; row < 16; ++row) {
      Row high = Row{} + kOffset, low = {};
      for (int k = 0; k < 16; ++k) {
        const Row term = a[row * 16 + k] * b[k];
        const Row next = high + term;
        low += term - (next - high);
        high = next;
      }
      std::memcpy(highs + row * 8, &high, sizeof high);
      std::memcpy(lows + row * 8, &low, sizeof low);
    }

    int d[16 * 8];
    std::memcpy(d, sums, sizeof sums);
    for (int i = 0; i < 16 * 8; ++i) {
      const double low = lows[i] == lows[i] ? lows[i] : 0;  // an infinite term leaves NaN there
      const double total = highs[i] - kOffset + low;
      const float sum = total + bit_cast<float>(d[i]);
      const int bits = sum == sum ? bit_cast<int>(sum) : INT32_MAX;
      d[i] = total == 0 ? d[i] : bits;
    }
    hand_out(d, fragments);
  }

 private:
  static void hand_out(const int* d, int4 (&fragments)[32]) {
    for (int lane = 0; lane < 32; ++lane) {
      const int* top = d + 2 * lane;
      fragments[lane] = {top[0], top[1], top[64], top[65]};
    }
  }

  // Adds up each element's products in floats, in the order of k, and then its start value.
  // That is exact for bytes, whose sums stay below 2^24.
  template <class Element, class Sum, class Widen>
  void multiply(int4 (&fragments)[32], Widen widen) const {
    constexpr int kDepth = 32 / sizeof(Element);
    Element a_bits[16 * kDepth], b_bits[8 * kDepth];
    std::memcpy(a_bits, rows, sizeof rows);
    std::memcpy(b_bits, columns, sizeof columns);
    float a[16 * kDepth], b[8 * kDepth];
    for (int i = 0; i < 16 * kDepth; ++i) a[i] = widen(a_bits[i]);
    for (int i = 0; i < 8 * kDepth; ++i) b[i] = widen(b_bits[i]);

    typedef float Row __attribute__((vector_size(8 * sizeof(float))));
    Row total[16] = {};
    for (int k = 0; k < kDepth; ++k) {
      const float* p = b + k;
      const Row b_row = {p[0],          p[kDepth],     p[2 * kDepth], p[3 * kDepth],
                         p[4 * kDepth], p[5 * kDepth], p[6 * kDepth], p[7 * kDepth]};
      for (int row = 0; row < 16; ++row) total[row] += a[row * kDepth + k] * b_row;
    }

    int d[16 * 8];
    for (int row = 0; row < 16; ++row) {
      for (int column = 0; column < 8; ++column) {
        const Sum start = bit_cast<Sum>(sums[row][column]);
        d[row * 8 + column] = bit_cast<int>(start + static_cast<Sum>(total[row][column]));
      }
    }
    hand_out(d, fragments);
  }
};
