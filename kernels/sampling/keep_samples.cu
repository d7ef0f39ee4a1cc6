// In a step with drafts, does what sample.cu otherwise does last: gives each slot its samples.
//   results       [outputs], from sample.cu
//   last_samples  [slots]
// A sample is kept if every draft that its row assumed is what was sampled in that place.
// One thread per output.
#include "sampling.cuh"

extern "C" __global__ void __launch_bounds__(kThreads)
    keep_samples(int* last_samples, const Result* results, const Request* requests,
                 const int* output_count) {
  const int output = blockIdx.x * kThreads + threadIdx.x;
  wait_for_previous_kernel();
  if (output >= *output_count || requests[output].target >= 0) return;
  const auto is_right = [&](int of_draft) {
    return requests[of_draft].draft == results[of_draft - 1].token;
  };
  const Request& request = requests[output];
  for (int back = 0; back < request.drafts; ++back) {
    if (!is_right(output - back)) return;
  }
  const int token = results[output].token;
  if (request.adjustments) atomicAdd(&request.adjustments[token].seen, 2);
  const int next = output + 1;
  const bool goes_on = next < *output_count && requests[next].drafts > 0 && is_right(next);
  if (!goes_on) last_samples[request.slot] = token;
}
