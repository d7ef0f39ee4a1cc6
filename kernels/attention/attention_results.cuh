// How attention's results leave a block: from a warp's fragments through shared memory, and then an
// octet a thread, either as a partial for attention_merge.cu or finished.
#pragma once
#include "attention.cuh"

template <int kQueries>
struct __align__(16) Results {
  // Of one band. The padding spreads the queries over the banks.
  float outputs[kQueries][kBandSize + 8];
  Softmax softmaxes[kQueries];

  // Puts one word of the quad's first or second query at `index`.
  __device__ __forceinline__ void store(int index, int word, const float4& output, int query) {
    reinterpret_cast<float2*>(outputs[index])[word * 4 + quad_lane()] =
        query ? float2{output.z, output.w} : float2{output.x, output.y};
  }
};

struct Destination {
  float* partial_outputs;      // [partials, kHeads, kHeadSize], not yet divided by the sum
  Softmax* partial_softmaxes;  // [partials, kHeads]
  int4* inputs;                // [rows] matmul input rows, or null to write partials
  const QkvValue* qkv;         // for its gates
  const float* parameters;     // for its sinks

  // Turns outputs over all of a row's positions into results.
  __device__ __forceinline__ Octet finish(int row, int head, int column, Octet output,
                                          const Softmax& softmax, bool live) const {
    const float sink = load_sink(parameters, head);
#pragma unroll
    for (int i = 0; i < 8; ++i) output.value[i] *= output_factor(softmax, sink);
    if (kOutputGate) {
      const int gated_row = live ? row : 0;  // a branch would keep several loads from overlapping
      OutputGates<8>::load(qkv, gated_row, head * kHeadSize + column).apply(output.value);
    }
    return output;
  }

  // The whole warp calls this. For `inputs`, adjacent lanes hold each block of the format.
  // attention_prefill.cu's round_results takes its place where a band is one block.
  __device__ __forceinline__ void write(int row, int partial, int head, int column, Octet output,
                                        const Softmax& softmax, bool live) const {
    if (inputs) {
      Inputs::store(input_row<Inputs, kInputSlices>(inputs, row), kInputSlices,
                    head * kHeadSize + column, finish(row, head, column, output, softmax, live),
                    live);
    } else if (live) {
      const size_t query = static_cast<size_t>(partial) * kHeads + head;
      store_octet(partial_outputs + query * kHeadSize + column, output);
      if (column == 0) partial_softmaxes[query] = softmax;
    }
  }
};
