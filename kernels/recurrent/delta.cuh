// Gated DeltaNet, whose arithmetic cudarun/model/blocks/delta_net.py states. A row passes through a
// short convolution (delta_convolution.cuh), updates each value head's memory and reads it
// (delta_memory.cuh), and is then normalised and gated. delta_decode.cu does all three for a single
// row. Longer runs take delta_convolve.cu, delta_prefill.cu and delta_norm.cu. Either way a row
// meets the same functions, after the row before it, so no bit depends on where steps begin.
//
//   projected   [rows, kProjectedWidth] f32: the convolution's channels (the query heads, the key
//               heads, the value heads), and from their own columns on, the output gates, and a
//               beta and an alpha for each value head
//   parameters  Parameters
//
// A sequence's state is in pieces, which three tables of addresses find by slot. Copies of states,
// and earlier steps, end before a step's first kernel starts. Within the step only this layer's
// kernels write it, and a slot has one run, so a kernel may read it before its wait. At position 0
// it may hold anything, and is not read.
#pragma once
#include "format.cuh"
#include "gates.cuh"
#include "octet_norm.cuh"

constexpr int kKeyColumns = kKeyHeads * kKeySize;
constexpr int kValueColumns = kValueHeads * kValueSize;
constexpr int kFirstValueChannel = 2 * kKeyColumns;
constexpr int kChannels = kFirstValueChannel + kValueColumns;
constexpr int kInputSlices = (kValueColumns + kSliceColumns - 1) / kSliceColumns;

struct __align__(16) Parameters {
  float taps[kTaps][kChannels];  // the last one takes the newest row
  float head_norm[kValueSize];
  float alpha_biases[kValueHeads];
  float decay_rates[kValueHeads];
};

// A sequence's rows in this step.
struct Run {
  int first_row;
  int rows;
  int slot;
  int first_position;
};

// Up to kPassageRows rows of a run, for the kernels that can share a run out.
struct Passage {
  Run run;
  int start;  // counted from the run's first row

  __device__ __forceinline__ size_t first_row() const { return run.first_row + start; }
  __device__ __forceinline__ int rows() const { return min(run.rows - start, kPassageRows); }
};

// What a row does to a value head's memory. See delta_memory.cuh.
struct __align__(16) Correction {
  float4 key[kKeySize / 4];
  float errors[kValueSize];
  float decay;
};

// The corrections that a stored memory still lacks. Making them again gives the same bits, and is
// quicker than storing the memory in every step.
struct Log {
  int length;
  Correction corrections[kLogRows];
};

static_assert(sizeof(Log) == kLogBytes, "the size that the host assumes");

// `logs` is [slots, kValueHeads] addresses.
__device__ __forceinline__ Log& log_of(Log* const* logs, const Run& run, int head) {
  return *as_global(logs[run.slot * kValueHeads + head]);
}

// Which query and key a value head uses.
__device__ __forceinline__ int key_head_of(int value_head) {
  return kTiledHeads ? value_head % kKeyHeads : value_head / (kValueHeads / kKeyHeads);
}

// How much of a head's memory outlasts a row, and how far the row corrects it.
struct __align__(8) Rates {
  float decay;
  float strength;
};

__device__ __forceinline__ Rates find_rates(const float* projected_row, int head, float alpha_bias,
                                            float decay_rate) {
  const float interval = softplus(projected_row[kAlphaColumn + head] + alpha_bias);
  return {expf(-decay_rate * interval), sigmoid(projected_row[kBetaColumn + head])};
}

// 1 / sqrt(squares + epsilon). Adding 0 * squares makes an overflow NaN, where it would be zero.
__device__ __forceinline__ float inverse_root(float squares, float epsilon) {
  return fmaf(0.f, squares, fast_rsqrt(squares + epsilon));
}

// What multiplies an octet of normalised results: the norm's weights, and the output gates.
__device__ __forceinline__ Octet gate_weights(Octet weights, const float* projected_row,
                                              int column) {
  const Octet gates = load_octet(projected_row + kGateColumn + column);
#pragma unroll
  for (int i = 0; i < 8; ++i) weights.value[i] *= silu(gates.value[i]);
  return weights;
}

// The RMSNorm of each head. The whole warp calls this, and adjacent lanes hold a head.
__device__ __forceinline__ Octet normalize_head(Octet results, const Octet& weights,
                                                float epsilon) {
  const float squares = reduce_lanes<kValueSize / 8>(sum_of_squares(results), Add());
  return apply_norm(results, inverse_root(squares * (1.f / kValueSize), epsilon), weights);
}
