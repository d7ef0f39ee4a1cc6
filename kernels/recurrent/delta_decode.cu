// All of Gated DeltaNet between its two matmuls, for runs of one row. See delta.cuh.
// blockIdx.y is the run, and blockIdx.x a value head. The thread block holds that head's memory in
// registers, and loads it before the wait for the previous kernel. Three of its warps then convolve
// the query, the key and the value, while a fourth prepares the rates and the gates. Value heads
// that share a query and a key each convolve them, and the first of those heads extends their tail.
// The memory is stored only when its log is full.
#include "delta_convolution.cuh"
#include "delta_memory.cuh"

constexpr int kThreads = kValueSize / kLaneColumns * kColumnLanes;
constexpr int kValueOctets = kValueSize / 8;

enum Job { kQuery, kKey, kValue, kGates };  // by warp
static_assert(kThreads / 32 > kGates, "a warp for each job");
static_assert(kValueSize % Inputs::kBlockColumns == 0, "a head is rounded on its own");

struct __align__(16) Shared {
  float4 query[kKeyWords];
  float4 key[kKeyWords];
  float4 value[kValueSize / 4];
  Octet weights[kValueOctets];
  float results[kValueSize];
  Rates rates;
  Log log;
};

// For the first three jobs. It includes the wait. With a small head, spare lanes repeat the others.
__device__ __forceinline__ void convolve(Shared& shared, float* const* tails,
                                         const float* projected_row, const Parameters& parameters,
                                         const Run& run, int head, float unit_epsilon) {
  const int job = warp_index();
  const int word = lane_index() % (job == kValue ? kValueSize / 4 : kKeyWords);
  const int first_channel = job == kValue ? kFirstValueChannel + head * kValueSize
                                          : job * kKeyColumns + key_head_of(head) * kKeySize;
  const int channel = first_channel + word * 4;
  const Tail tail(tails, run.slot, channel);
  Convolution convolution(parameters, channel);
  convolution.start_at(run.first_position, tail);
  wait_for_previous_kernel();

  const float4 row = load_four(projected_row + channel);
  const float4 result = convolution.advance(row, unit_epsilon);
  if (word != lane_index()) return;
  float4* results = job == kQuery ? shared.query : job == kKey ? shared.key : shared.value;
  results[word] = result;
  const bool is_first_user = kTiledHeads ? head < kKeyHeads : head % (kValueHeads / kKeyHeads) == 0;
  if (job == kValue || is_first_user) tail.at(run.first_position) = row;
}

// The fourth job. It includes the wait.
__device__ __forceinline__ void prepare_gates(Shared& shared, const float* projected_row,
                                              const Parameters& parameters, int head) {
  const int column = lane_index() % kValueOctets * 8;
  const Octet norm = load_octet(parameters.head_norm + column);
  const float alpha_bias = parameters.alpha_biases[head];
  const float decay_rate = parameters.decay_rates[head];
  wait_for_previous_kernel();

  const Octet weights = gate_weights(norm, projected_row, head * kValueSize + column);
  const Rates rates = find_rates(projected_row, head, alpha_bias, decay_rate);
  if (lane_index() < kValueOctets) shared.weights[lane_index()] = weights;
  if (lane_index() == 0) shared.rates = rates;
}

__device__ __forceinline__ void copy_log(Log& copy, const Log& log) {
  for (int word = threadIdx.x; word < sizeof(Log) / 16; word += kThreads) {
    copy_async(reinterpret_cast<int4*>(&copy) + word, reinterpret_cast<const int4*>(&log) + word);
  }
  commit_copies();
}

__device__ __forceinline__ void write_correction(Correction& correction, const Shared& shared,
                                                 const LaneValues& errors) {
  if (threadIdx.x < kKeyWords) correction.key[threadIdx.x] = shared.key[threadIdx.x];
  if (threadIdx.x == 0) correction.decay = shared.rates.decay;
  if (column_lane() == 0)
    *reinterpret_cast<LaneValues*>(correction.errors + first_own_column()) = errors;
}

extern "C" __global__ void __launch_bounds__(kThreads, kResidentBlocks)
    delta_decode(int4* inputs, float4* const* memories, Log* const* logs, float* const* tails,
                 const float* projected, const Parameters* parameters, const Run* runs,
                 const int* run_count, float unit_epsilon, float epsilon) {
  __shared__ Shared shared;
  let_next_kernel_start();
  const Run run = runs[blockIdx.y];  // before the count is known, so that the loads overlap
  if (blockIdx.y >= *run_count) return;
  const int head = blockIdx.x;
  const float* projected_row = projected + static_cast<size_t>(run.first_row) * kProjectedWidth;
  Log& log = log_of(logs, run, head);
  Memory memory(memories, run, head, first_own_column());
  copy_log(shared.log, log);
  if (warp_index() < kGates) {
    convolve(shared, tails, projected_row, *parameters, run, head, unit_epsilon);
  } else if (warp_index() == kGates) {
    prepare_gates(shared, projected_row, *parameters, head);
  } else {
    wait_for_previous_kernel();
  }
  wait_for_copies<0>();
  __syncthreads();

  const int logged = memory.catch_up(shared.log, run, first_own_column());
  const LaneValues* values = reinterpret_cast<const LaneValues*>(shared.value);
  const LaneValues errors =
      memory.update(LaneVector::of(shared.key), values[threadIdx.x / kColumnLanes], shared.rates);
  float terms[kLaneColumns];
  memory.read(terms, LaneVector::of(shared.query));
#pragma unroll
  for (int i = 0; i < kLaneColumns; ++i) {
    const float result = reduce_lanes<kColumnLanes>(terms[i], Add());
    if (column_lane() == 0) shared.results[first_own_column() + i] = result;
  }
  __syncthreads();

  if (warp_index() == 0) {
    const int octet = lane_index() % kValueOctets;
    const Octet normalized =
        normalize_head(load_octet(shared.results + octet * 8), shared.weights[octet], epsilon);
    Inputs::store(input_row<Inputs, kInputSlices>(inputs, run.first_row), kInputSlices,
                  head * kValueSize + octet * 8, normalized, lane_index() < kValueOctets);
  }
  const bool stores = logged == kLogRows || run.first_position == 0;
  if (threadIdx.x == 0) log.length = stores ? 0 : logged + 1;
  if (stores) {
    memory.store();
  } else {
    write_correction(log.corrections[logged], shared, errors);
  }
}
