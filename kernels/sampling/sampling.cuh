// What the sampling kernels share.
//   logits  [outputs, kLogitWidth] f32; kVocab of them count, and kSampledVocab can be drawn
// A token is drawn as the best of score / temperature + Gumbel noise. The noise is a hash of the
// seed, the position and the token, so a draw depends on nothing else.
// A mask gives the tokens that it bars a score of minus infinity, and leaves the logits as they
// are. Steps without masks run kernels that are compiled with kMasked off.
// With kDrafted, a slot's adjacent outputs are a run whose later rows hold guessed tokens. Their
// penalties count those drafts, and keep_samples.cu decides afterwards which samples stand.
#pragma once
#include "common.cuh"

constexpr int kSegmentThreads = kSegmentTokens / 8;
constexpr int kSegments = (kVocab + kSegmentTokens - 1) / kSegmentTokens;

struct __align__(8) Adjustment {
  float bias;
  int seen;  // twice the token's count in the output, plus one if it is in the prompt
};

struct __align__(16) Request {
  Bits64 seed;
  Adjustment* adjustments;  // [kLogitWidth], or null without a bias or penalty
  const unsigned* mask;     // bit t % 32 of word t / 32 allows token t; null allows all
  int slot;
  int position;
  int target;  // a token to score, or negative to draw one
  int top_logprobs;
  int top_k;
  float temperature;  // zero takes the best token
  float top_p;
  float min_p;
  float repetition_penalty;
  float presence_penalty;
  float frequency_penalty;
  int draft;   // the token of its row, if drafts > 0
  int drafts;  // how many it assumes: its own, and those of the requests just before it
  int named;   // how many tokens named_logprobs.cu reports
};

// A request in registers, and where it lies among the step's.
struct Output : Request {
  const Request* place;
};

struct Result {
  int token;
  float logprob;
};

// Orders tokens by value, with ties to the lower id. No token has rank zero.
using Rank = Bits64;
constexpr int kIdBits = 23;
constexpr int kLastId = (1 << kIdBits) - 1;
static_assert(kVocab < kLastId, "ids fit a rank");

__device__ __forceinline__ Rank rank_of(float value, int token) {
  return static_cast<Rank>(to_ordered(value)) << kIdBits | (kLastId - token);
}
__device__ __forceinline__ int token_of(Rank rank) { return kLastId - (rank & kLastId); }
__device__ __forceinline__ float value_of(Rank rank) { return from_ordered(rank >> kIdBits); }

// The summary of a segment of the logits.
struct Summary {
  float maximum;
  float sum;  // of exp(logit - maximum); NaN if a logit is not finite
  Rank best;  // by score
  Rank drawn;
};

// Adds a segment to a sum of exp(logit - maximum). Lane i adds segments i, i + 32 and so on, and
// the lanes are then summed, so that a logprob has the same bits in every kernel.
__device__ __forceinline__ float add_segment(float sum, const Summary& summary, float maximum) {
  return fmaf(summary.sum, fast_exp2((summary.maximum - maximum) * kLog2E), sum);
}

__device__ __forceinline__ int count_drafts(const Output& request, int token) {
  int count = 0;
#pragma unroll 1
  for (int back = 0; back < request.drafts; ++back) count += request.place[-back].draft == token;
  return count;
}

// A logit after the mask, the bias and the penalties.
__device__ __forceinline__ float score_of(const Output& request, float logit, int token) {
  if (kMasked && request.mask) {
    const unsigned word = as_global(request.mask)[token / 32];
    if (!(word >> token % 32 & 1)) return minus_infinity();
  }
  if (!request.adjustments) return logit;
  Adjustment adjustment = as_global(request.adjustments)[token];
  if (kDrafted) adjustment.seen += 2 * count_drafts(request, token);
  float score = logit + adjustment.bias;
  if (adjustment.seen == 0) return score;
  score = score > 0.f ? score / request.repetition_penalty : score * request.repetition_penalty;
  const int count = adjustment.seen / 2;
  return count ? score - (request.presence_penalty + request.frequency_penalty * count) : score;
}

struct Noise {
  Bits64 key;
  float inverse_temperature;

  __device__ __forceinline__ explicit Noise(const Request& request)
      : key(hash(request.seed, request.position)), inverse_temperature(1.f / request.temperature) {}

  __device__ __forceinline__ unsigned bits(int token) const { return hash(key, token) >> 32; }

  __device__ __forceinline__ Rank rank(float score, int token, unsigned bits) const {
    const float uniform = fminf((bits + 0.5f) * 0x1p-32f, 1.f - 0x1p-24f);
    return rank_of(score * inverse_temperature - logf(-log1pf(-uniform)), token);
  }

  __device__ __forceinline__ Rank rank(float score, int token) const {
    return rank(score, token, bits(token));
  }

  // At least the value of the token's rank, without a logarithm: the noise is at most
  // -log(uniform), and 0.7 is a little over log(2).
  __device__ __forceinline__ float bound(float score, unsigned bits) const {
    return score * inverse_temperature + 0.7f * (__clz(bits) + 1);
  }
};
