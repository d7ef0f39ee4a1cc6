// Shuffles, votes, ldmatrix and mma.sync.
#pragma once
#include "arithmetic.h"
#include "scheduler.h"
#include "shared_memory.h"

namespace {

Word values[32];
int sources[32];
Product product;

// Other warps may run before a warp reads its results.
Word results[kMaxWarps][32];
int4 fragments[kMaxWarps][32];

int4 multiply(const Collective& mma, int4 a, int b0, int b1, int4 start, int line) {
  product.put(lane(), a, b0, b1, start);
  meet(mma, line);
  return fragments[warp][lane()];
}

}  // namespace

Word harness::shuffle(Word value, int source_lane, unsigned mask, int line) {
  static constexpr Collective kShuffle{"shuffle", [] {
                                         for (int i = 0; i < 32; ++i)
                                           results[warp][i] = values[sources[i]];
                                       }};
  values[lane()] = value;
  sources[lane()] = source_lane;
  meet(kShuffle, line, mask);
  return results[warp][lane()];
}

unsigned harness::ballot(bool vote, unsigned mask, int line) {
  static constexpr Collective kBallot{"vote", [] {
                                        results[warp][0] = 0;
                                        for (int i = 0; i < 32; ++i)
                                          results[warp][0] |= values[i] << i;
                                      }};
  values[lane()] = vote;
  meet(kBallot, line, mask);
  return results[warp][0];
}

unsigned warp_max_unsigned(unsigned value, int line) {
  static constexpr Collective kMax{
      "warp_max_unsigned", [] { results[warp][0] = *std::max_element(values, values + 32); }};
  values[lane()] = value;
  meet(kMax, line);
  return results[warp][0];
}

int4 load_matrices(const void* row, int line) {
  static constexpr Collective kLoad{
      "load_matrices", [] {
        for (int i = 0; i < 32; ++i) {
          const auto pair = [=](int matrix) {
            return bit_cast<const int*>(values[matrix * 8 + i / 4])[i % 4];
          };
          fragments[warp][i] = {pair(0), pair(1), pair(2), pair(3)};
        }
      }};
  check_aligned(row, "load_matrices");
  if (!is_shared(row, 16)) fail("load_matrices reads shared memory only");
  values[lane()] = bit_cast<Word>(row);
  meet(kLoad, line);
  return fragments[warp][lane()];
}

int4 mma_int8(int4 a, int b0, int b1, int4 start, int line) {
  static constexpr Collective kMma{"mma", [] { product.multiply_int8(fragments[warp]); }};
  return multiply(kMma, a, b0, b1, start, line);
}

void mma_f16(float4& sum, int4 a, int b0, int b1, int line) {
  static constexpr Collective kMma{"mma", [] { product.multiply_f16(fragments[warp]); }};
  sum = bit_cast<float4>(multiply(kMma, a, b0, b1, bit_cast<int4>(sum), line));
}

void mma_tf32(float4& sum, float4 a, float b0, float b1, int line) {
  static constexpr Collective kMma{"mma", [] { product.multiply_tf32(fragments[warp]); }};
  sum = bit_cast<float4>(multiply(kMma, bit_cast<int4>(a), bit_cast<int>(b0), bit_cast<int>(b1),
                                  bit_cast<int4>(sum), line));
}

void mma_bf16(float4& sum, int4 a, int b0, int b1, int line) {
  static constexpr Collective kMma{"mma", [] { product.multiply_bf16(fragments[warp]); }};
  sum = bit_cast<float4>(multiply(kMma, a, b0, b1, bit_cast<int4>(sum), line));
}

int harness::own_lane() { return threadIdx.x % 32; }
