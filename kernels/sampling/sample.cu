// Picks each output's token and gives its logprob. See sampling.cuh.
//   results       [outputs]
//   top_results   [outputs, kMaxTopLogprobs], in no order
//   last_samples  [slots], for the next step's embedding
// One block per output. Nothing is sorted: top-k finds its threshold by radix selection, and top-p
// tests a draw against fixed-point mass, whose sum has no order.
#include "sampling.cuh"

constexpr int kSampleThreads = kSampleWarps * 32;

// Calls visit(logit, token) for the tokens below kLimit, shared among the block.
template <int kLimit, class Visit>
__device__ __forceinline__ void for_each_logit(const float* logits, Visit visit) {
#pragma unroll 1
  for (int first = threadIdx.x * 8; first < kLimit; first += kSampleThreads * 8) {
    const Octet octet = load_octet(logits + first);
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      if (kLimit % 8 == 0 || first + i < kLimit) visit(octet.value[i], first + i);
    }
  }
}

// A threshold that exactly `wanted` of the kLimit ranks reach, found digit by digit from the top.
template <int kLimit, class RankOf>
__device__ __forceinline__ Rank select_threshold(const float* logits, int wanted,
                                                 RankOf rank_of_token) {
  constexpr int kDigitBits = 11;
  constexpr int kDigits = 1 << kDigitBits;
  static_assert(kDigits == 2 * kSampleThreads && (32 + kIdBits) % kDigitBits == 0,
                "two digits each");
  __shared__ int histogram[kDigits];
  __shared__ int warp_totals[kSampleWarps];
  __shared__ int found_digit;
  __shared__ int still_wanted;
  const int high_digit = kDigits - 1 - 2 * threadIdx.x;
  Rank prefix = 0;
  for (int shift = 32 + kIdBits - kDigitBits;; shift -= kDigitBits) {
    histogram[high_digit] = histogram[high_digit - 1] = 0;
    __syncthreads();
    for_each_logit<kLimit>(logits, [&](float logit, int token) {
      const Rank digits = rank_of_token(logit, token) >> shift;
      if (digits >> kDigitBits == prefix) atomicAdd(&histogram[digits % kDigits], 1);
    });
    __syncthreads();
    const int own = histogram[high_digit] + histogram[high_digit - 1];
    int above = sum_up_to_lane(own) - own;
    if (lane_index() == 31) warp_totals[warp_index()] = above + own;
    __syncthreads();
    above += reduce_lanes(lane_index() < warp_index() ? warp_totals[lane_index()] : 0, Add());
    for (int digit = high_digit; digit > high_digit - 2; --digit) {
      if (above < wanted && wanted <= above + histogram[digit]) {
        found_digit = digit;
        still_wanted = above + histogram[digit] == wanted ? 0 : wanted - above;
      }
      above += histogram[digit];
    }
    __syncthreads();
    prefix = prefix << kDigitBits | found_digit;
    wanted = still_wanted;
    if (wanted == 0) return prefix << shift;
  }
}

// The draw among the tokens that pass the filters, given the best rank and the unfiltered draw.
// A draw that fails a filter rules out everything below it, so few rounds are needed.
__device__ __forceinline__ int draw_filtered(const float* logits, const Output& request, Rank best,
                                             int token) {
  constexpr float kMassBits = 40.f;
  const Noise noise(request);
  const auto score_rank = [&](float logit, int id) {
    return rank_of(score_of(request, logit, id), id);
  };
  const bool has_top_k = request.top_k > 0 && request.top_k < kSampledVocab;
  const Rank top_k_floor =
      has_top_k ? select_threshold<kSampledVocab>(logits, request.top_k, score_rank) : 0;
  Rank floor = top_k_floor;
  if (request.min_p > 0.f) {
    floor =
        Max()(floor, rank_of(value_of(best) + request.temperature * logf(request.min_p), kLastId));
  }
  while (true) {
    if (floor > best) return token_of(best);
    if (score_rank(logits[token], token) < floor) {
      Rank drawn = 0;
      for_each_logit<kSampledVocab>(logits, [&](float logit, int id) {
        const float score = score_of(request, logit, id);
        if (rank_of(score, id) >= floor) drawn = Max()(drawn, noise.rank(score, id));
      });
      token = token_of(reduce_block<kSampleWarps>(drawn, Max()));
    }
    const Rank candidate = score_rank(logits[token], token);
    if (request.top_p >= 1.f || candidate == best) return token;

    const float to_exponent = noise.inverse_temperature * kLog2E;
    Bits64 kept = 0;
    Bits64 better = 0;
    for_each_logit<kSampledVocab>(logits, [&](float logit, int id) {
      const float score = score_of(request, logit, id);
      const Rank rank = rank_of(score, id);
      const Bits64 mass =
          __float2ull_rn(fast_exp2(fmaf(score - value_of(best), to_exponent, kMassBits)));
      if (rank >= top_k_floor) kept += mass;
      if (rank > candidate) better += mass;
    });
    kept = reduce_block<kSampleWarps>(kept, Add());
    better = reduce_block<kSampleWarps>(better, Add());
    if (better < static_cast<double>(request.top_p) * kept) return token;
    floor = candidate + 1;
  }
}

extern "C" __global__ void __launch_bounds__(kSampleThreads)
    sample(Result* results, Result* top_results, int* last_samples, const float* logits,
           const Summary* summaries, const Request* requests, const int* output_count) {
  const size_t output = blockIdx.x;
  if (output >= *output_count) return;
  const Output request = {requests[output], requests + output};
  logits += output * kLogitWidth;
  summaries += output * kSegments;
  wait_for_previous_kernel();

  // Every warp folds the summaries for itself.
  float maximum = minus_infinity();
  Rank best = 0;
  Rank drawn = 0;
  for (int segment = lane_index(); segment < kSegments; segment += 32) {
    maximum = fmaxf(maximum, summaries[segment].maximum);
    best = Max()(best, summaries[segment].best);
    drawn = Max()(drawn, summaries[segment].drawn);
  }
  maximum = reduce_lanes(maximum, Max());
  best = reduce_lanes(best, Max());
  drawn = reduce_lanes(drawn, Max());
  float sum = 0.f;
  for (int segment = lane_index(); segment < kSegments; segment += 32) {
    sum = add_segment(sum, summaries[segment], maximum);
  }
  const float log_sum = logf(reduce_lanes(sum, Add()));
  const auto result_of = [&](int token) {
    return Result{token, logits[token] - maximum - log_sum};
  };

  int token = request.target;
  if (token < 0) {
    const bool draws = request.temperature > 0.f && log_sum == log_sum;
    token = draws ? draw_filtered(logits, request, best, token_of(drawn)) : token_of(best);
  }
  if (request.top_logprobs > 0) {
    __shared__ int written;
    if (threadIdx.x == 0) written = 0;
    const auto logit_rank = [](float logit, int id) { return rank_of(logit, id); };
    const Rank floor =
        select_threshold<kVocab>(logits, min(request.top_logprobs, kVocab), logit_rank);
    for_each_logit<kVocab>(logits, [&](float logit, int id) {
      if (rank_of(logit, id) < floor) return;
      top_results[output * kMaxTopLogprobs + atomicAdd(&written, 1)] = result_of(id);
    });
  }

  __syncthreads();  // nobody reads the counts any more
  if (threadIdx.x > 0) return;
  results[output] = result_of(token);
  if (kDrafted || request.target >= 0) return;
  last_samples[request.slot] = token;
  if (request.adjustments) request.adjustments[token].seen += 2;
}
