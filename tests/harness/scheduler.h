// Runs the threads of one block, each a fiber. A warp runs until it has to wait or ends, and its
// lanes take turns from one collective to the next. The last lane to arrive works out the result.
#pragma once
#include <algorithm>
#include <cstdarg>
#include <cstdio>

#include "fibers.h"
#include "runtime.h"

using harness::bit_cast;
using harness::Word;

#pragma GCC visibility push(default)
extern "C" {
uint3 threadIdx, blockIdx, blockDim, gridDim;
}
#pragma GCC visibility pop

namespace {

constexpr int kMaxThreads = 1024;
constexpr int kMaxWarps = kMaxThreads / 32;
constexpr size_t kStackBytes = 256 << 10;
constexpr unsigned kAllLanes = ~0u;

// A kind of collective. Only a plain barrier may miss lanes that have returned.
struct Collective {
  const char* name;
  void (*complete)();
  bool is_plain = false;
};

// What keeps a warp from going on after a collective.
struct Wait {
  virtual bool is_over() const = 0;
  virtual bool is_put_off() const { return false; }  // until no other warp can run
  virtual void finish() {}                           // just before the warp goes on
  virtual void explain() const {}                    // adds to the report of a deadlock
};

struct Warp {
  unsigned live_lanes;
  Wait* wait;
  const char* waits_in;
  int line;
};

char error[8192];
size_t error_length;

void* host;
void* fibers[kMaxThreads];
char* stacks[kMaxThreads];
void (*thread_body)();

// Warps and lanes are numbered here by their turn, which `reversed` maps to the opposite thread.
bool reversed;
int warp;
Warp warps[kMaxWarps];
int live_warps;
unsigned lanes_to_run;      // of this warp, before its collective is complete
const Collective* meeting;  // where its earlier lanes wait
int meeting_line;
bool gives_way;  // after its next collective, to any warps that it has let go

int lane() { return threadIdx.x % 32; }
int warp_count() { return blockDim.x / 32; }

// A warp's number in the kernel from its turn, or the other way round.
int number_of(int turn) { return reversed ? warp_count() - 1 - turn : turn; }

void report_list(const char* format, va_list details) {
  error_length += vsnprintf(error + error_length, sizeof error - error_length, format, details);
  error_length = std::min(error_length, sizeof error - 1);
}

__attribute__((format(printf, 1, 2))) void report(const char* format, ...) {
  va_list details;
  va_start(details, format);
  report_list(format, details);
  va_end(details);
}

[[noreturn]] void leave_block() {
  void* abandoned;
  switch_fiber(&abandoned, &host);
  __builtin_unreachable();
}

// Abandons the launch.
[[noreturn]] __attribute__((format(printf, 1, 2))) void fail(const char* format, ...) {
  report("block (%u, %u), thread %u: ", blockIdx.x, blockIdx.y, threadIdx.x);
  va_list details;
  va_start(details, format);
  report_list(format, details);
  va_end(details);
  leave_block();
}

[[noreturn]] void fail_in_deadlock() {
  report("block (%u, %u): deadlock", blockIdx.x, blockIdx.y);
  for (int number = 0; number < warp_count(); ++number) {
    const Warp& stuck = warps[number_of(number)];
    if (stuck.live_lanes) {
      report("\n  warp %d waits in %s at line %d", number, stuck.waits_in, stuck.line);
      stuck.wait->explain();
    } else {
      report("\n  warp %d has returned", number);
    }
  }
  leave_block();
}

// A barrier that counts warps: that of __syncthreads, or a named one.
struct Gate {
  unsigned arrived;  // a bit for each warp
  int openings;

  int count() const { return __builtin_popcount(arrived); }

  void open_at(int wanted) {
    if (count() < wanted) return;
    arrived = 0;
    ++openings;
  }
};

struct GateWait : Wait {
  const Gate* gate;
  int openings;

  bool is_over() const override { return gate->openings != openings; }

  void hold_warp_at(const Gate& closed) {
    gate = &closed;
    openings = closed.openings;
    warps[warp].wait = this;
    gives_way = true;
  }
};

Gate block_gate;
int block_gate_line;

void meet_block() {
  static GateWait waits[kMaxWarps];
  if (block_gate.arrived && block_gate_line != meeting_line) {
    fail("divergent __syncthreads: warps wait at lines %d and %d", block_gate_line, meeting_line);
  }
  block_gate_line = meeting_line;
  waits[warp].hold_warp_at(block_gate);
  block_gate.arrived |= 1u << warp;
  block_gate.open_at(live_warps);
}

// The first warp that can run, counting from turn `first`.
int pick_warp(int first) {
  int put_off = -1;
  for (int i = 0; i < warp_count(); ++i) {
    const int turn = (first + i) % warp_count();
    const Wait* wait = warps[turn].wait;
    if (!warps[turn].live_lanes || (wait && !wait->is_over())) continue;
    if (!wait || !wait->is_put_off()) return turn;
    if (put_off < 0) put_off = turn;
  }
  if (put_off < 0) fail_in_deadlock();
  return put_off;
}

// Every lane has arrived or returned: completes the collective, and picks the warp that runs next.
__attribute__((noinline)) void end_round() {
  Warp& current = warps[warp];
  if (meeting) {
    if (!meeting->is_plain && current.live_lanes != kAllLanes) {
      fail("divergent %s at line %d: some lanes have returned", meeting->name, meeting_line);
    }
    current.waits_in = meeting->name;
    current.line = meeting_line;
    meeting->complete();
    meeting = nullptr;
  } else {
    if (--live_warps == 0) leave_block();
    block_gate.open_at(live_warps);
    gives_way = true;
  }
  if (gives_way || current.wait) {
    warp = pick_warp(warp + gives_way);
    gives_way = false;
    threadIdx.x = number_of(warp) * 32;
    if (warps[warp].wait) warps[warp].wait->finish();
    warps[warp].wait = nullptr;
  }
  lanes_to_run = warps[warp].live_lanes;
}

inline void resume_next_lane(void** from) {
  const unsigned turn = warp * 32 + __builtin_ctz(lanes_to_run);
  lanes_to_run &= lanes_to_run - 1;
  threadIdx.x = reversed ? blockDim.x - 1 - turn : turn;
  switch_fiber(from, &fibers[threadIdx.x]);
}

inline void yield() {
  void** const from = &fibers[threadIdx.x];
  if (!lanes_to_run) end_round();
  resume_next_lane(from);
}

inline void meet(const Collective& collective, int line, unsigned mask = kAllLanes) {
  if (mask != kAllLanes) fail("%s at line %d needs the full mask", collective.name, line);
  if (!meeting) {
    meeting = &collective;
    meeting_line = line;
  } else if (meeting != &collective || meeting_line != line) {
    fail("divergent %s at line %d: other lanes wait in %s at line %d", collective.name, line,
         meeting->name, meeting_line);
  }
  yield();
}

// Meets with arguments that all lanes must agree on. `shared` holds them for the completion.
template <class Arguments>
void meet_alike(const Collective& collective, int line, Arguments& shared, const Arguments& own) {
  if (meeting != &collective) {
    shared = own;
  } else if (meeting_line == line && !(shared == own)) {
    fail("the lanes give %s different arguments at line %d", collective.name, line);
  }
  meet(collective, line);
}

void run_thread() {
  thread_body();
  warps[warp].live_lanes &= ~(1u << (reversed ? 31 - lane() : lane()));
  yield();
}

// Has every thread of the block call `body`. It returns when all have, or on a failure.
void run_threads(void (*body)()) {
  thread_body = body;
  for (unsigned thread = 0; thread < blockDim.x; ++thread) {
    // The stagger keeps the tops of the stacks in different cache sets.
    if (!stacks[thread]) stacks[thread] = map_fenced(kStackBytes) - thread % 64 * 576;
    fibers[thread] = new_fiber(stacks[thread], run_thread);
  }
  live_warps = warp_count();
  std::fill_n(warps, live_warps, Warp{kAllLanes});
  lanes_to_run = kAllLanes;
  meeting = nullptr;
  block_gate = {};
  gives_way = false;
  warp = 0;
  resume_next_lane(&host);
}

}  // namespace

void harness::sync_block(int line) {
  static constexpr Collective kBlockBarrier{"__syncthreads", meet_block, true};
  meet(kBlockBarrier, line);
}

void harness::sync_warp() {
  static constexpr Collective kWarpBarrier{"__syncwarp", [] {}, true};
  meet(kWarpBarrier, 0);
}
