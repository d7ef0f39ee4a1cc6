// Weights that keep a GGUF file's own bits. See format.cuh.
//   unit  its even rows, then its odd rows; see stored_rows.cuh
// The two may differ in type, as a SwiGLU's gate and up rows alternate and each has its own.
//
// In registers the codes become signed bytes, and from there the arithmetic is Q8_0's: an exact
// integer dot product for every 32 or 16 columns, then two scales. A minimum is the same for all 32
// columns of a block, so its share is the minimum times the sum of their inputs. One small bf16
// product works that out for the four blocks of a half, and it is subtracted after them.
#pragma once
#include "format_q8.cuh"
#include "stored_rows.cuh"

template <class EvenType, class OddType>
struct StoredWeights : SumsEachSlice {
  using Even = StoredRows<EvenType>;
  using Odd = StoredRows<OddType>;
  static constexpr bool kHasMinimums = Even::kHasMinimums || Odd::kHasMinimums;
  using Inputs = BlockInputs<kHasMinimums>;
  static constexpr int kUnitWords = Even::kWords + Odd::kWords;
  // How many scales a block of 32 columns has.
  static constexpr int kGroups =
      EvenType::kGroupColumns == 16 || OddType::kGroupColumns == 16 ? 2 : 1;

  // Every pair is of the even row and the odd one.
  struct Half {
    int4 fragment[4];
    float2 scales[4][kGroups];
    float2 own_scales[kGroups];  // of block t, in quad lane t, as are the next
    int2 minimums;               // each as two bf16, for the two parts of a sum
    float2 minimum_factors;
  };

  struct Unit {
    Even even;
    Odd odd;

    template <class Load>
    __device__ __forceinline__ void fetch(const int4* unit, Load load) {
      even.fetch(unit, 0, lane_index(), load);
      odd.fetch(unit, Even::kWords, lane_index(), load);
    }

    __device__ __forceinline__ Half half(int index) const {
      Half weights;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int block = index * 4 + i;
        const int2 of_even = even.levels(block);
        const int2 of_odd = odd.levels(block);
        weights.fragment[i] = {of_even.x, of_odd.x, of_even.y, of_odd.y};
#pragma unroll
        for (int group = 0; group < kGroups; ++group) {
          const int column = block * 32 + group * 16;
          weights.scales[i][group] = {even.scale(column), odd.scale(column)};
        }
      }
      const auto twice = [](float value) -> int { return pack_bf16(value, value); };
      const int own_block = index * 4 + quad_lane();
#pragma unroll
      for (int group = 0; group < kGroups; ++group) {
        const int column = own_block * 32 + group * 16;
        weights.own_scales[group] = {even.scale(column), odd.scale(column)};
      }
      weights.minimums = {twice(even.minimum(own_block)), twice(odd.minimum(own_block))};
      weights.minimum_factors = {even.minimum_factor(), odd.minimum_factor()};
      return weights;
    }
  };

  // The compiler drops the loads that only the other half needs.
  template <class Load>
  static __device__ __forceinline__ Half load_half(const int4* unit, int half, Load load) {
    Unit whole;
    whole.fetch(unit, load);
    return whole.half(half);
  }

  // A quad's first two lanes hold a block's first 16 columns.
  static __device__ __forceinline__ int if_in_group(int value, int group) {
    return kGroups == 1 || quad_lane() / 2 == group ? value : 0;
  }

  static __device__ __forceinline__ void subtract_minimums(float4& sum, const Half& weights,
                                                           const BlockInputsHalf& inputs) {
    if (!kHasMinimums) return;
    float4 product = {};
    mma_bf16(product, {weights.minimums.x, weights.minimums.y, 0, 0}, inputs.sum, 0);
    const float2 factors = weights.minimum_factors;
    sum = {fmaf(product.x, -factors.x, sum.x), fmaf(product.y, -factors.x, sum.y),
           fmaf(product.z, -factors.y, sum.z), fmaf(product.w, -factors.y, sum.w)};
  }

  static __device__ __forceinline__ void multiply(float4& sum, const Half& weights,
                                                  const BlockInputsHalf& inputs) {
#pragma unroll
    for (int block = 0; block < 4; ++block) {
      const int2 values = inputs.block_values(block);
#pragma unroll
      for (int group = 0; group < kGroups; ++group) {
        const int2 own = {if_in_group(values.x, group), if_in_group(values.y, group)};
        const int4 dots = Q8Weights::biased_dots(weights.fragment[block], own);
        Q8Weights::add_blocks(sum, dots, weights.scales[block][group], inputs, block);
      }
    }
    subtract_minimums(sum, weights, inputs);
  }

  // For one token, which every quad holds. Decoding scales is most of the work, so the lanes share
  // it: the mma's columns stand for blocks instead of tokens, which leaves block t in quad lane t.
  static __device__ __forceinline__ void multiply_dp4a(float4& sum, const Half& weights,
                                                       const BlockInputsHalf& inputs) {
    const int bias = __float_as_int(Q8Weights::kDotBias);
    int4 dots = {bias, bias, bias, bias};
#pragma unroll
    for (int block = 0; block < 4; ++block) {
      const int2 values = inputs.block_values(block);
      const bool is_own = quad_index() == 2 * block + (kGroups == 1 ? 0 : quad_lane() / 2);
      dots = mma_int8(weights.fragment[block], is_own ? values.x : 0, is_own ? values.y : 0, dots);
    }
    float2 scaled[kGroups];
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      scaled[group] = {Q8Weights::scale_dot(element(dots, group), weights.own_scales[group].x),
                       Q8Weights::scale_dot(element(dots, 2 + group), weights.own_scales[group].y)};
    }
#pragma unroll
    for (int i = 0; i < 4 * kGroups; ++i) {
      const float input_scale = element(inputs.even_scales, i / kGroups);
      sum.x =
          fmaf(__shfl_sync(kAllLanes, scaled[i % kGroups].x, i / kGroups, 4), input_scale, sum.x);
      sum.z =
          fmaf(__shfl_sync(kAllLanes, scaled[i % kGroups].y, i / kGroups, 4), input_scale, sum.z);
    }
    subtract_minimums(sum, weights, inputs);
  }

  // These two move one row of a unit; lane i holds octet i.
  static __device__ __forceinline__ void keep(int4* unit, int row, const SourceSlice& source) {
    if (row % 2) {
      Odd::keep(unit + Even::kWords, row / 2, source);
    } else {
      Even::keep(unit, row / 2, source);
    }
  }

  static __device__ __forceinline__ Octet load(const int4* unit, int row) {
    return row % 2 ? Odd::load(unit + Even::kWords, row / 2) : Even::load(unit, row / 2);
  }
};
