// Prepares the queries of prefill rows, and writes their keys and values to the cache. See
// rope.cuh.
//   queries  [rows, kHeads, kPaddedHead] f16
// One warp per row and KV head. Decode rows do the same inside attention_decode.cu.
#include "rope.cuh"

constexpr int kRopeWarps = 4;

extern "C" __global__ void __launch_bounds__(kRopeWarps * 32)
    rope(Bits16* queries, CacheTile* const* page_table, const float* qkv, const float* parameters,
         const float2* angles, const int* rows, const int* slots, const int* positions,
         const int* row_count, int pages_per_slot, int layer, float epsilon) {
  let_next_kernel_start();
  const int index = blockIdx.x * kRopeWarps + warp_index();
  if (index >= *row_count) return;
  const size_t row = rows[index];
  const int kv_head = blockIdx.y;
  const int position = positions[row];
  const Cache cache = {page_table, pages_per_slot, layer};
  CacheTile* tile = cache.tile(slots[row], position / kPageTokens, kv_head);
  const Rotation rotation(parameters, angles, position);
  wait_for_previous_kernel();
  prepare_heads<1>(queries + (row * kHeads + kv_head * kGroup) * kPaddedHead, tile,
                   qkv + row * kQkvWidth, parameters, rotation, kv_head, position, 0, epsilon);
}
