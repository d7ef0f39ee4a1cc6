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
    int2 minimums;  // of block t, in quad lane t: each as two bf16, for the two parts of a sum
    float2 minimum_factors;
  };

  struct Unit {
    Even even;
    Odd odd;

    template <class Load>
    __device__ __forceinline__ void fetch(const int4* unit, Load load) {
      even.fetch(unit, lane_index(), load);
      odd.fetch(unit + Even::kWords, lane_index(), load);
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

  static __device__ __forceinline__ float4 minimums_times_sums(const Half& weights,
                                                               const BlockInputsHalf& inputs) {
    float4 product = {};
    mma_bf16(product, {weights.minimums.x, weights.minimums.y, 0, 0}, inputs.sum, 0);
    return product;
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
    if (kHasMinimums) {
      const float4 product = minimums_times_sums(weights, inputs);
      const float2 factors = weights.minimum_factors;
      sum = {fmaf(product.x, -factors.x, sum.x), fmaf(product.y, -factors.x, sum.y),
             fmaf(product.z, -factors.y, sum.z), fmaf(product.w, -factors.y, sum.w)};
    }
  }

  // For one token, as in Q8Weights: even lanes add up the even row, and odd lanes the odd one.
  static __device__ __forceinline__ void multiply_dp4a(float4& sum, const Half& weights,
                                                       const BlockInputsHalf& inputs) {
    const auto of_own_row = [](float2 rows) { return quad_lane() % 2 ? rows.y : rows.x; };
    float own = sum.x;
#pragma unroll
    for (int block = 0; block < 4; ++block) {
      const int4 fragment = weights.fragment[block];
      const int even = dot_octets({fragment.x, fragment.z}, inputs.block_values(block));
      const int odd = dot_octets({fragment.y, fragment.w}, inputs.block_values(block));
#pragma unroll
      for (int group = 0; group < kGroups; ++group) {
        const int dot = sum_rows_over_quad(if_in_group(even, group), if_in_group(odd, group));
        Q8Weights::add_block(own, dot + __float_as_int(Q8Weights::kDotBias),
                             of_own_row(weights.scales[block][group]),
                             element(inputs.even_scales, block));
      }
    }
    if (kHasMinimums) {
      const float4 product = minimums_times_sums(weights, inputs);
      own = fmaf(of_own_row({product.x, product.z}), -of_own_row(weights.minimum_factors), own);
    }
    sum.x = own;
    sum.z = __shfl_xor_sync(kAllLanes, own, 1);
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
