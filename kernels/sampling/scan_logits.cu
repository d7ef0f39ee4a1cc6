// Summarises the logits for sample.cu: the softmax, the best token and an unfiltered draw.
//   summaries  [outputs, kSegments]
// One block per segment, so that a single sequence's vocabulary spreads over the GPU.
#include "sampling.cuh"

extern "C" __global__ void __launch_bounds__(kSegmentThreads)
    scan_logits(Summary* summaries, const float* logits, const Request* requests,
                const int* output_count) {
  constexpr int kSegmentWarps = kSegmentThreads / 32;
  let_next_kernel_start();
  const size_t output = blockIdx.y;
  if (output >= *output_count) return;
  const Request request = requests[output];
  const Noise noise(request);
  const int first = blockIdx.x * kSegmentTokens + threadIdx.x * 8;
  wait_for_previous_kernel();

  const Octet own = first < kVocab ? load_octet(logits + output * kLogitWidth + first) : Octet{};
  float maximum = minus_infinity();
  Rank best = 0;
  Rank drawn = 0;
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    if (first + i < kVocab) maximum = fmaxf(maximum, own.value[i]);
    if (first + i >= kSampledVocab || request.target >= 0) continue;
    const float score = score_of(request, own.value[i], first + i);
    best = Max()(best, rank_of(score, first + i));
    if (request.temperature > 0.f) drawn = Max()(drawn, noise.rank(score, first + i));
  }
  maximum = reduce_block<kSegmentWarps>(maximum, Max());
  float sum = 0.f;
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    if (first + i >= kVocab) break;
    const float logit = own.value[i];
    sum += logit > minus_infinity() ? fast_exp2((logit - maximum) * kLog2E) : not_a_number();
  }
  sum = reduce_block<kSegmentWarps>(sum, Add());
  best = reduce_block<kSegmentWarps>(best, Max());
  drawn = reduce_block<kSegmentWarps>(drawn, Max());
  if (threadIdx.x == 0) summaries[output * kSegments + blockIdx.x] = {maximum, sum, best, drawn};
}
