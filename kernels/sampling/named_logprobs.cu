// The logprobs of the tokens that each output's sequence has named, with the bits that sample.cu
// would give them.
//   logprobs  [outputs, width]
//   tokens    [slots, kMaxNamed]; an output has `request.named` of them, which is at most `width`
// One warp per output.
#include "sampling.cuh"

extern "C" __global__ void __launch_bounds__(32)
    named_logprobs(float* logprobs, const int* tokens, const float* logits,
                   const Summary* summaries, const Request* requests, int width) {
  const size_t output = blockIdx.x;
  const Request& request = requests[output];
  summaries += output * kSegments;
  wait_for_previous_kernel();

  float maximum = minus_infinity();
  for (int segment = lane_index(); segment < kSegments; segment += 32) {
    maximum = fmaxf(maximum, summaries[segment].maximum);
  }
  maximum = reduce_lanes(maximum, Max());
  float sum = 0.f;
  for (int segment = lane_index(); segment < kSegments; segment += 32) {
    sum = add_segment(sum, summaries[segment], maximum);
  }
  const float log_sum = logf(reduce_lanes(sum, Add()));
  for (int index = lane_index(); index < request.named; index += 32) {
    const int token = tokens[request.slot * kMaxNamed + index];
    logprobs[output * width + index] = logits[output * kLogitWidth + token] - maximum - log_sum;
  }
}
