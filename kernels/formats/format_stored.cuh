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
  static constexpr bool kHalvesShareWords = true;
  // How many scales a block of 32 columns has.
  static constexpr int kGroups =
      EvenType::kGroupColumns == 16 || OddType::kGroupColumns == 16 ? 2 : 1;

  // The whole unit, of which a caller that multiplies one half never loads the rest.
  struct Half {
    Even even;
    Odd odd;
    int first_block;

    __device__ __forceinline__ Half second() const { return {even, odd, 4}; }

    // Of the even row and of the odd one.
    __device__ __forceinline__ float2 scales(int block, int group) const {
      const int column = (first_block + block) * 32 + group * 16;
      return {even.scale(column), odd.scale(column)};
    }

    // Lane t brings block t: its minimum twice, for the two parts of the inputs' sum.
    __device__ __forceinline__ float4 minimums_times(const BlockInputsHalf& inputs) const {
      const float of_even = even.minimum(first_block + quad_lane());
      const float of_odd = odd.minimum(first_block + quad_lane());
      const int4 minimums = {static_cast<int>(pack_bf16(of_even, of_even)),
                             static_cast<int>(pack_bf16(of_odd, of_odd)), 0, 0};
      float4 product = {};
      mma_bf16(product, minimums, inputs.sum, 0);
      return product;
    }
  };

  template <class Load>
  static __device__ __forceinline__ Half load_half(const int4* unit, int half, Load load) {
    Half weights;
    weights.even.fetch(unit, lane_index(), load);
    weights.odd.fetch(unit + Even::kWords, lane_index(), load);
    weights.first_block = half * 4;
    return weights;
  }

  // A quad's first two lanes hold a block's first 16 columns.
  static __device__ __forceinline__ int if_in_group(int value, int group) {
    return kGroups == 1 || quad_lane() / 2 == group ? value : 0;
  }

  static __device__ __forceinline__ void multiply(float4& sum, const Half& weights,
                                                  const BlockInputsHalf& inputs) {
#pragma unroll
    for (int block = 0; block < 4; ++block) {
      const int2 even = weights.even.levels(weights.first_block + block);
      const int2 odd = weights.odd.levels(weights.first_block + block);
      const int2 values = inputs.block_values(block);
#pragma unroll
      for (int group = 0; group < kGroups; ++group) {
        const int2 own = {if_in_group(values.x, group), if_in_group(values.y, group)};
        const int4 dots = Q8Weights::biased_dots({even.x, odd.x, even.y, odd.y}, own);
        Q8Weights::add_blocks(sum, dots, weights.scales(block, group), inputs, block);
      }
    }
    if (kHasMinimums) {
      const float4 product = weights.minimums_times(inputs);
      const float even = -weights.even.minimum_factor();
      const float odd = -weights.odd.minimum_factor();
      sum = {fmaf(product.x, even, sum.x), fmaf(product.y, even, sum.y),
             fmaf(product.z, odd, sum.z), fmaf(product.w, odd, sum.w)};
    }
  }

  // For one token, as in Q8Weights: even lanes add up the even row, and odd lanes the odd one.
  static __device__ __forceinline__ void multiply_dp4a(float4& sum, const Half& weights,
                                                       const BlockInputsHalf& inputs) {
    const auto of_own_row = [](float2 rows) { return quad_lane() % 2 ? rows.y : rows.x; };
    float own = sum.x;
#pragma unroll
    for (int block = 0; block < 4; ++block) {
      const int2 values = inputs.block_values(block);
      const int even = dot_octets(weights.even.levels(weights.first_block + block), values);
      const int odd = dot_octets(weights.odd.levels(weights.first_block + block), values);
#pragma unroll
      for (int group = 0; group < kGroups; ++group) {
        const int dot = sum_rows_over_quad(if_in_group(even, group), if_in_group(odd, group));
        Q8Weights::add_block(own, dot + __float_as_int(Q8Weights::kDotBias),
                             of_own_row(weights.scales(block, group)),
                             element(inputs.even_scales, block));
      }
    }
    if (kHasMinimums) {
      const float4 product = weights.minimums_times(inputs);
      const float factor =
          of_own_row({weights.even.minimum_factor(), weights.odd.minimum_factor()});
      own = fmaf(of_own_row({product.x, product.z}), -factor, own);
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
