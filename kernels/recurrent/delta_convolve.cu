// The first of Gated DeltaNet's three kernels for runs of rows: all that needs no memory. See
// delta.cuh and delta_convolution.cuh.
//   convolved  [rows, kChannels] f32: the queries, keys and values
//   rates      [rows, kValueHeads]
// blockIdx.x is a passage, and blockIdx.y a range of channels. Only a run's first passage reads the
// tail, so it also writes the new one, and each thread replaces just what it has read itself.
#include "delta_convolution.cuh"

static_assert(kPassageRows >= kTaps - 1, "later passages find their earlier rows in the run");

__device__ __forceinline__ void write_rates(Rates* rates, const float* projected,
                                            const Parameters& parameters, const Passage& passage) {
  for (int index = threadIdx.x; index < passage.rows() * kValueHeads; index += kThreads) {
    const size_t row = passage.first_row() + index / kValueHeads;
    const int head = index % kValueHeads;
    rates[row * kValueHeads + head] =
        find_rates(projected + row * kProjectedWidth, head, parameters.alpha_biases[head],
                   parameters.decay_rates[head]);
  }
}

extern "C" __global__ void __launch_bounds__(kThreads)
    delta_convolve(float* convolved, Rates* rates, float* const* tails, const float* projected,
                   const Parameters* parameters, const Passage* passages, const int* passage_count,
                   float unit_epsilon) {
  let_next_kernel_start();
  if (blockIdx.x >= *passage_count) return;
  const Passage passage = passages[blockIdx.x];
  const Run& run = passage.run;
  const int wanted_channel = (blockIdx.y * kThreads + threadIdx.x) * 4;
  const bool live = wanted_channel < kChannels;
  const int channel = live ? wanted_channel : 0;
  const Tail tail(tails, run.slot, channel);
  const bool has_tail = live && passage.start == 0;
  Convolution convolution(*parameters, channel);
  wait_for_previous_kernel();

  const auto load_row = [&](int index) {
    const size_t row = run.first_row + min(index, run.rows - 1);
    return load_four(projected + row * kProjectedWidth + channel);
  };
  if (has_tail) {
    convolution.start_at(run.first_position, tail);
  } else {
    convolution.start_after([&](int age) { return load_row(max(passage.start - age, 0)); });
  }
  float4 rows[kPassageRows];
#pragma unroll
  for (int i = 0; i < kPassageRows; ++i) rows[i] = load_row(passage.start + i);
#pragma unroll
  for (int i = 0; i < kPassageRows; ++i) {
    const float4 result = convolution.advance(rows[i], unit_epsilon);
    float* place = convolved + (passage.first_row() + i) * kChannels + channel;
    if (live && i < passage.rows()) *reinterpret_cast<float4*>(place) = result;
  }

  for (int index = max(run.rows - (kTaps - 1), 0); has_tail && index < run.rows; ++index) {
    tail.at(run.first_position + index) = load_row(index);
  }
  if (blockIdx.y == 0) write_rates(rates, projected, *parameters, passage);
}
