// Prepares the queries of prefill rows, and writes their keys and values to the cache. See
// rope.cuh.
//   queries  [rows, kHeads, kPaddedHead] f16
// One warp per row and KV head. Decode rows do the same inside attention_decode.cu.
#include "rope.cuh"

struct Row {
  int row;
  int slot;
  int position;
};

// One warp's value, and where it belongs. `tile` is null if the warp has no row.
struct Staged {
  NewValue entry;
  CacheTile* tile;
  int position;
};

// The cache keeps values by dimension, so one row's lie far apart. Here adjacent lanes take
// adjacent rows, whose stores mostly join up.
__device__ __forceinline__ void store_values(const Staged (&rows)[kWarps]) {
  const Staged& own = rows[threadIdx.x % kWarps];
  if (!own.tile) return;
  CacheTile* tile = as_global(own.tile);
#pragma unroll
  for (int first = 0; first < kHeadSize; first += 32) {
    const int dimension = first + threadIdx.x / kWarps;
    if (dimension >= kHeadSize) break;
    cached_value(tile, own.position, dimension) = own.entry.value[dimension];
  }
}

extern "C" __global__ void __launch_bounds__(kWarps * 32)
    rope(Bits16* queries, char* const* page_table, int pages_per_slot, int page_offset,
         const QkvValue* qkv, const float* parameters, const float2* angles, const Row* rows,
         const int* row_count, float epsilon) {
  __shared__ Staged staged[kWarps];
  let_next_kernel_start();
  const int index = blockIdx.x * kWarps + warp_index();
  CacheTile* tile = nullptr;
  Staged& own = staged[warp_index()];
  if (index < *row_count) {
    const size_t row = rows[index].row;
    const int kv_head = blockIdx.y;
    const int position = rows[index].position;
    const Cache cache = {page_table, pages_per_slot, page_offset};
    tile = cache.tile(rows[index].slot, position / kPageTokens, kv_head);
    if (lane_index() == 0) own.position = position;
    const Rotation rotation(parameters, angles, position);
    wait_for_previous_kernel();
    prepare_heads<1, kPaddedHead>(queries + (row * kHeads + kv_head * kGroup) * kPaddedHead,
                                  &own.entry, tile, qkv + row * kQkvWidth, parameters, rotation,
                                  kv_head, position, 0, epsilon);
  }
  if (lane_index() == 0) own.tile = tile;
  __syncthreads();
  store_values(staged);
}
