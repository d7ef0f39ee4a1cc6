// Runs a kernel on the CPU, block after block. All state is global: one launch runs at a time.
#include "runtime.h"

#include "barriers.h"
#include "collectives.h"
#include "scheduler.h"
#include "shared_memory.h"
#include "watchdog.h"
#include "wgmma.h"

namespace {

const harness::Kernel* kernel;
const Word* arguments;
bool has_waited;  // for the previous kernel
unsigned running_threads;

void run_kernel() {
  kernel->run(arguments);
  check_wgmma_at_return();
  if (--running_threads) return;
  check_shared_memory_at_end();
  check_barriers_at_end();
  check_teams_at_end();
}

void run_block() {
  reset_shared_memory();
  reset_barriers();
  reset_wgmma();
  running_threads = blockDim.x;
  run_threads(run_kernel);
}

struct SourceLocation {
  const char* file;
  unsigned line;
};

}  // namespace

void wait_for_previous_kernel() { has_waited = true; }

#pragma GCC visibility push(default)
extern "C" {

// The compiler calls these from the checks that -fsanitize=alignment,bounds puts in a kernel.
void __ubsan_handle_type_mismatch_v1_abort(const SourceLocation* where, void* address) {
  fail("misaligned address %p at %s:%u", address, where->file, where->line);
}

void __ubsan_handle_out_of_bounds_abort(const SourceLocation* where, void*) {
  fail("array index out of bounds at %s:%u", where->file, where->line);
}

// Returns what went wrong, or null.
const char* launch(const harness::Kernel* launched, const Word* words, int grid_x, int grid_y,
                   int threads, int shared_bytes, int shared_alignment, bool overlap, bool reverse,
                   double seconds) {
  kernel = launched;
  arguments = words;
  reversed = reverse;
  place_shared_memory(*kernel, shared_bytes, shared_alignment);
  gridDim = {unsigned(grid_x), unsigned(grid_y), 1};
  blockDim = {unsigned(threads), 1, 1};
  has_waited = false;
  error_length = 0;

  const Watchdog watchdog(seconds);
  const unsigned long mode = float_mode();
  set_float_mode(mode | kFlushToZero);
  const long blocks = long{grid_x} * grid_y;
  for (long turn = 0; turn < blocks && !error_length; ++turn) {
    const long block = reverse ? blocks - 1 - turn : turn;
    blockIdx = {unsigned(block % grid_x), unsigned(block / grid_x), 0};
    run_block();
  }
  set_float_mode(mode);
  if (error_length) return error;
  return overlap && !has_waited
             ? "launched with overlap, but no thread waited for the previous kernel"
             : nullptr;
}
}
#pragma GCC visibility pop
