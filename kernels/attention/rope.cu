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

extern "C" __global__ void __launch_bounds__(kWarps * 32)
    rope(Bits16* queries, char* const* page_table, int pages_per_slot, int page_offset,
         const float* qkv, const float* parameters, const float2* angles, const Row* rows,
         const int* row_count, float epsilon) {
  let_next_kernel_start();
  const int index = blockIdx.x * kWarps + warp_index();
  if (index >= *row_count) return;
  const size_t row = rows[index].row;
  const int kv_head = blockIdx.y;
  const int position = rows[index].position;
  const Cache cache = {page_table, pages_per_slot, page_offset};
  CacheTile* tile = cache.tile(rows[index].slot, position / kPageTokens, kv_head);
  const Rotation rotation(parameters, angles, position);
  wait_for_previous_kernel();
  prepare_heads<1, kPaddedHead>(queries + (row * kHeads + kv_head * kGroup) * kPaddedHead, tile,
                                qkv + row * kQkvWidth, parameters, rotation, kv_head, position, 0,
                                epsilon);
}
