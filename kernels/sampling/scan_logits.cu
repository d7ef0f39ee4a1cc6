// Summarises the logits for sample.cu: the softmax, the best token and an unfiltered draw.
//   summaries  [outputs, kSegments]
// One block per segment, so that a single sequence's vocabulary spreads over the GPU.
#include "sampling.cuh"

constexpr int kSegmentWarps = kSegmentThreads / 32;

// The best noisy rank among the warp's octets is among those that its lanes return. The logarithms
// are the slow part, so a lane tries its most promising token, and then only those that could still
// win.
__device__ __forceinline__ Rank draw_octet(const Octet& scores, int first, const Noise& noise) {
  unsigned bits[8];
  float bounds[8];
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    bits[i] = noise.bits(first + i);
    bounds[i] = noise.bound(scores.value[i], bits[i]);
  }
  Rank drawn = 0;
  unsigned untried = first < kSampledVocab ? (1u << min(kSampledVocab - first, 8)) - 1 : 0;
  while (__any_sync(kAllLanes, untried)) {
    int chosen = -1;
    float bound = 0.f;
    float score = 0.f;
    unsigned own_bits = 0;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      if (!(untried >> i & 1) || (chosen >= 0 && bounds[i] <= bound)) continue;
      chosen = i;
      bound = bounds[i];
      score = scores.value[i];
      own_bits = bits[i];
    }
    if (chosen >= 0) {
      drawn = Max()(drawn, noise.rank(score, first + chosen, own_bits));
      untried ^= 1u << chosen;
    }
    const float leader = from_ordered(warp_max_unsigned(drawn >> kIdBits));
#pragma unroll
    for (int i = 0; i < 8; ++i) untried &= ~((bounds[i] < leader) << i);
  }
  return drawn;
}

// As reduce_lanes with Max, in two instructions.
__device__ __forceinline__ Rank warp_best(Rank rank) {
  const unsigned high = warp_max_unsigned(rank >> 32);
  return static_cast<Rank>(high) << 32 | warp_max_unsigned(rank >> 32 == high ? rank : 0);
}

// The block reduces four values. These two functions do so with one barrier each, where
// reduce_block would take eight in all.
__device__ __forceinline__ float block_maximum(float value) {
  __shared__ unsigned maxima[kSegmentWarps];
  const unsigned warp_maximum = warp_max_unsigned(to_ordered(value));
  if (lane_index() == 0) maxima[warp_index()] = warp_maximum;
  __syncthreads();
  return from_ordered(warp_max_unsigned(maxima[lane_index() % kSegmentWarps]));
}

// Joins the threads' summaries, which all have the block's maximum, and stores the result.
__device__ __forceinline__ void store_summary(Summary* summaries, size_t output, Summary own) {
  __shared__ Summary of_warps[kSegmentWarps];
  own = {own.maximum, reduce_lanes(own.sum, Add()), warp_best(own.best), warp_best(own.drawn)};
  if (lane_index() == 0) of_warps[warp_index()] = own;
  __syncthreads();
  if (threadIdx.x > 0) return;
#pragma unroll
  for (int warp = 1; warp < kSegmentWarps; ++warp) {
    const Summary& other = of_warps[warp];
    own = {own.maximum, own.sum + other.sum, Max()(own.best, other.best),
           Max()(own.drawn, other.drawn)};
  }
  summaries[output * kSegments + blockIdx.x] = own;
}

extern "C" __global__ void __launch_bounds__(kSegmentThreads)
    scan_logits(Summary* summaries, const float* logits, const Request* requests,
                const int* output_count) {
  let_next_kernel_start();
  const size_t output = blockIdx.y;
  if (output >= *output_count) return;
  const Output request = {requests[output], requests + output};
  const Noise noise(request);
  const int first = blockIdx.x * kSegmentTokens + threadIdx.x * 8;
  wait_for_previous_kernel();

  const Octet own = first < kVocab ? load_octet(logits + output * kLogitWidth + first) : Octet{};
  float maximum = minus_infinity();
  Rank best = 0;
  Octet scores;
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    if (first + i < kVocab) maximum = fmaxf(maximum, own.value[i]);
    scores.value[i] = minus_infinity();
    if (first + i >= kSampledVocab || request.target >= 0) continue;
    scores.value[i] = score_of(request, own.value[i], first + i);
    best = Max()(best, rank_of(scores.value[i], first + i));
  }
  Rank drawn =
      request.temperature > 0.f && request.target < 0 ? draw_octet(scores, first, noise) : 0;
  maximum = block_maximum(maximum);
  float sum = 0.f;
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    if (first + i >= kVocab) break;
    const float logit = own.value[i];
    sum += logit > minus_infinity() ? fast_exp2((logit - maximum) * kLog2E) : not_a_number();
  }
  store_summary(summaries, output, {maximum, sum, best, drawn});
}
