// Tells the recurrent layers where the states of new sequences lie. A state is a list of pages, cut
// into pieces, and each layer has tables with the address of each of its pieces for every slot.
//
// blockIdx.y chooses the state, and each thread writes the address of one piece.
#include "common.cuh"

struct Piece {
  Bits64* entry;  // in its table, for slot 0
  Bits64 entries_per_slot;
  Bits64 page;    // which of the state's pages holds it
  Bits64 offset;  // in bytes, from the start of that page
};

// Each of `states` is a slot, and then the addresses of `state_pages` pages.
extern "C" __global__ void __launch_bounds__(kThreads)
    place_states(const Piece* pieces, int piece_count, const Bits64* states, int state_pages) {
  const int index = blockIdx.x * kThreads + threadIdx.x;
  if (index >= piece_count) return;
  const Piece piece = pieces[index];
  const Bits64* state = states + blockIdx.y * (1 + state_pages);
  const Bits64 slot = state[0];
  piece.entry[slot * piece.entries_per_slot] = state[1 + piece.page] + piece.offset;
}
