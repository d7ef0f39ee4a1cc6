// The last of Gated DeltaNet's three kernels for runs of rows: normalises and gates each head's
// results, and writes them as a matmul input row. See delta.cuh.
//   convolved  from delta_prefill.cu, with the results in the place of the values
// blockIdx.x is a passage, and blockIdx.y a slice. The warps take the rows in turn.
// It also empties the logs, which several thread blocks of delta_prefill.cu had to read.
#include "delta.cuh"

extern "C" __global__ void __launch_bounds__(kWarps * 32)
    delta_norm(int4* inputs, Log* const* logs, const float* convolved, const float* projected,
               const Parameters* parameters, const Passage* passages, const int* passage_count,
               float epsilon) {
  let_next_kernel_start();
  if (blockIdx.x >= *passage_count) return;
  const Passage passage = passages[blockIdx.x];
  const int column = blockIdx.y * kSliceColumns + lane_index() * 8;
  const Octet norm = load_octet(parameters->head_norm + column % kValueSize);
  wait_for_previous_kernel();

  if (passage.start == 0 && blockIdx.y == 0) {
    for (int head = threadIdx.x; head < kValueHeads; head += kWarps * 32)
      log_of(logs, passage.run, head).length = 0;
  }
  for (int i = warp_index(); i < passage.rows(); i += kWarps) {
    const size_t row = passage.first_row() + i;
    Octet results = {};
    Octet weights = {};
    if (column < kValueColumns) {
      results = load_octet(convolved + row * kChannels + kFirstValueChannel + column);
      weights = gate_weights(norm, projected + row * kProjectedWidth, column);
    }
    const Octet normalized = normalize_head(results, weights, epsilon);
    Inputs::store(input_row<Inputs, kInputSlices>(inputs, row), kInputSlices, column,
                  column < kValueColumns ? normalized : Octet{});
  }
}
