// The second of Gated DeltaNet's three kernels for runs of rows: the delta rule, one row after
// another. See delta.cuh and delta_memory.cuh.
//   convolved, rates  from delta_convolve.cu. Each result takes the place of its value.
// blockIdx.y is the run, and blockIdx.x kBlockColumns columns of a value head, which stay in
// registers throughout. Rows come through two stages of shared memory.
//
// A lone run has about one warp for each scheduler, so nothing else hides that warp's latencies.
// The rows of a batch are therefore straight-line code, in which loads can run ahead, and their
// results are summed over the lanes together, at the end. A row then waits only for its error.
#include "delta_memory.cuh"
#include "lane_sums.cuh"
#include "ptx_barriers.cuh"

constexpr int kThreads = kBlockColumns / kLaneColumns * kColumnLanes;
constexpr int kHeadBlocks = kValueSize / kBlockColumns;
constexpr int kBatchResults = kBatchRows * kLaneColumns;
constexpr int kLaneResults = kBatchResults / kColumnLanes;
static_assert(kStageRows % kBatchRows == 0, "whole batches");
static_assert(kBatchResults % kColumnLanes == 0, "each lane ends with as many results");

struct __align__(16) Stage {
  float4 queries[kStageRows][kKeyWords];
  float4 keys[kStageRows][kKeyWords];
  LaneValues values[kStageRows][kBlockColumns / kLaneColumns];
  Rates rates[kStageRows];
};

// Starts to copy the same channels of a stage's rows. Rows past the last repeat it.
template <class Row>
__device__ __forceinline__ void copy_channels(Row (&rows)[kStageRows], const float* first,
                                              int last_row) {
  constexpr int kRowWords = sizeof(Row) / 16;
#pragma unroll
  for (int done = 0; done < kStageRows * kRowWords; done += kThreads) {
    const int word = done + threadIdx.x;
    const float* row = first + min(word / kRowWords, last_row) * kChannels;
    copy_async(reinterpret_cast<int4*>(rows) + word,
               reinterpret_cast<const int4*>(row) + word % kRowWords,
               word < kStageRows * kRowWords);
  }
}

// What a thread block reads of its run.
struct Source {
  const float* queries;
  const float* values;
  const Rates* rates;
  int rows;

  // Rows past the end neither decay the memory nor correct it.
  __device__ __forceinline__ void fetch(Stage& stage, int start) const {
    const int last_row = rows - 1 - start;
    const size_t offset = static_cast<size_t>(start) * kChannels;
    copy_channels(stage.queries, queries + offset, last_row);
    copy_channels(stage.keys, queries + kKeyColumns + offset, last_row);
    copy_channels(stage.values, values + offset, last_row);
    const int row = threadIdx.x;
    if (row < kStageRows && row <= last_row) {
      const Rates& own = rates[(start + row) * kValueHeads];
      copy_scalar_async(&stage.rates[row].decay, &own.decay);
      copy_scalar_async(&stage.rates[row].strength, &own.strength);
    } else if (row < kStageRows) {
      stage.rates[row] = {1.f, 0.f};
    }
    commit_copies();
  }
};

// Takes a batch from row `first` of the stage. `results` is where that row's go, for the lane's
// first column, and `rows` counts from there to the end of the run.
__device__ __forceinline__ void run_batch(float* results, Memory& memory, const Stage& stage,
                                          int first, int rows) {
  float terms[kBatchResults];
#pragma unroll
  for (int i = 0; i < kBatchRows; ++i) {
    const int row = first + i;
    memory.update(LaneVector::of(stage.keys[row]), stage.values[row][threadIdx.x / kColumnLanes],
                  stage.rates[row]);
    memory.read(terms + i * kLaneColumns, LaneVector::of(stage.queries[row]));
  }
  sum_over_lanes<kBatchResults, kColumnLanes>(terms);
#pragma unroll
  for (int i = 0; i < kLaneResults; ++i) {
    const int result = column_lane() * kLaneResults + i;
    const int row = result / kLaneColumns;
    if (row < rows) results[row * kChannels + result % kLaneColumns] = terms[i];
  }
}

extern "C" __global__ void __launch_bounds__(kThreads, kResidentBlocks)
    delta_prefill(float* convolved, float4* const* memories, Log* const* logs, const Rates* rates,
                  const Run* runs, const int* run_count) {
  __shared__ Stage stages[2];
  let_next_kernel_start();
  if (blockIdx.y >= *run_count) return;
  const Run run = runs[blockIdx.y];
  const int head = blockIdx.x / kHeadBlocks;
  const int first_column = blockIdx.x % kHeadBlocks * kBlockColumns + first_own_column();
  Memory memory(memories, run, head, first_column);
  memory.catch_up(log_of(logs, run, head), run, first_column);
  const size_t first_row = run.first_row;
  float* channels = convolved + first_row * kChannels;
  float* values = channels + kFirstValueChannel + blockIdx.x * kBlockColumns;
  const Source source = {channels + key_head_of(head) * kKeySize, values,
                         rates + first_row * kValueHeads + head, run.rows};
  wait_for_previous_kernel();

  source.fetch(stages[0], 0);
  for (int start = 0, turn = 0; start < run.rows; start += kStageRows, turn ^= 1) {
    wait_for_copies<0>();
    __syncthreads();
    if (start + kStageRows < run.rows) source.fetch(stages[turn ^ 1], start + kStageRows);
#pragma unroll 1
    for (int first = 0; first < min(kStageRows, run.rows - start); first += kBatchRows) {
      float* results = values + static_cast<size_t>(start + first) * kChannels + first_own_column();
      run_batch(results, memory, stages[turn], first, run.rows - start - first);
    }
  }
  memory.store();
}
