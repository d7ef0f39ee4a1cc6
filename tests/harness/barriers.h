// Named barriers, mbarriers, and the copies that mbarriers count. Arrivals and bytes count at once,
// but a copy lands only when a warp has waited for the end of its phase.
#pragma once
#include <tuple>
#include <vector>

#include "ptx_hopper.h"
#include "shared_memory.h"

namespace {

struct NamedGate : Gate {
  int threads;
};

struct NamedWait : GateWait {
  int name;
  void explain() const override;
};

NamedGate named_gates[16];
std::tuple<int, int> gate_arguments;

void NamedWait::explain() const {
  report(" for barrier %d, which has %d of %d threads", name, gate->count() * 32,
         named_gates[name].threads);
}

template <bool kWaits>
void come_to_gate() {
  static NamedWait waits[kMaxWarps];
  const auto [name, threads] = gate_arguments;
  if (name < 1 || name > 15 || threads < 32 || threads % 32) {
    fail("line %d: barriers 1 to 15 take whole warps; this is barrier %d with %d threads",
         meeting_line, name, threads);
  }
  NamedGate& gate = named_gates[name];
  if (gate.arrived && gate.threads != threads) {
    fail("line %d: barrier %d is told both %d and %d threads", meeting_line, name, gate.threads,
         threads);
  }
  if (gate.arrived >> warp & 1) {
    fail("too many arrivals at line %d: the warp comes to barrier %d twice before it opens",
         meeting_line, name);
  }
  if (kWaits) {
    waits[warp].name = name;
    waits[warp].hold_warp_at(gate);
  }
  gate.threads = threads;
  gate.arrived |= 1u << warp;
  gate.open_at(threads / 32);
  gives_way = true;
}

struct BulkCopy {
  void* shared;
  const void* global;
  int bytes;
  int line;
};

// The copies that one phase counts.
struct Cargo {
  std::vector<BulkCopy> bulk;
  std::vector<std::tuple<int, long>> queued;  // a thread, and how many copies it had started
};

// The state of one mbarrier.
struct Phases {
  const Barrier* barrier;
  int arrivals;
  int missing_arrivals;
  int missing_bytes = 0;  // negative while copies are ahead of their arrive_expecting
  int current = 0;
  bool is_unseen = false;  // no warp has waited for the phase before the current one
  Cargo flying, ended;

  void end_if_complete() {
    if (missing_arrivals || missing_bytes) return;
    missing_arrivals = arrivals;
    ++current;
    is_unseen = true;
    std::swap(flying, ended);
    gives_way = true;
  }

  // PTX requires a successful wait for each phase before any arrival in the next.
  void arrive(int bytes, int line) {
    if (is_unseen) {
      fail("too many arrivals at line %d: phase %d has had its %d, and no warp has waited for it",
           line, current - 1, arrivals);
    }
    if (!missing_arrivals) {
      fail("too many arrivals at line %d: phase %d has had its %d, and lacks %d bytes", line,
           current, arrivals, missing_bytes);
    }
    --missing_arrivals;
    missing_bytes += bytes;
    end_if_complete();
  }

  void land() {
    for (const BulkCopy& copy : ended.bulk) std::memcpy(copy.shared, copy.global, copy.bytes);
    for (const auto& [thread, count] : ended.queued) queues[thread].land(count);
    ended.bulk.clear();
    ended.queued.clear();
    is_unseen = false;
  }
};

// A Barrier holds this plus its index in `mbarriers`, so that overwriting it shows.
constexpr Word kBarrierMark = 0xFFBA'7FFF'FFBA'0000;
constexpr int kMaxBarrierCount = (1 << 20) - 1;
std::vector<Phases> mbarriers;

Phases* find_phases(const Barrier* barrier) {
  const Word index = barrier->state - kBarrierMark;
  const bool is_valid = index < mbarriers.size() && mbarriers[index].barrier == barrier;
  return is_valid ? &mbarriers[index] : nullptr;
}

Phases& phases_of(const Barrier* barrier, int line) {
  Phases* phases = find_phases(barrier);
  if (!phases) fail("the barrier at line %d is not initialised, or has been overwritten", line);
  return *phases;
}

struct PhaseWait : Wait {
  size_t index;
  int phase;

  bool is_over() const override { return (mbarriers[index].current ^ phase) & 1; }
  void finish() override { mbarriers[index].land(); }

  void explain() const override {
    const Phases& phases = mbarriers[index];
    report(" for phase %d of the barrier at shared address %u, whose phase %d lacks ", phase,
           shared_address(phases.barrier), phases.current);
    report("%d of %d arrivals and %d bytes", phases.missing_arrivals, phases.arrivals,
           phases.missing_bytes);
  }
};

std::tuple<Barrier*, int> phase_arguments;

void hold_for_phase() {
  static PhaseWait waits[kMaxWarps];
  const auto [barrier, phase] = phase_arguments;
  waits[warp].index = &phases_of(barrier, meeting_line) - mbarriers.data();
  waits[warp].phase = phase;
  warps[warp].wait = &waits[warp];
}

void reset_barriers() {
  std::fill_n(named_gates, 16, NamedGate{});
  mbarriers.clear();
}

// On a GPU such a copy could land in the shared memory of the next block.
void check_barriers_at_end() {
  for (const Phases& phases : mbarriers) {
    for (const Cargo* cargo : {&phases.ended, &phases.flying}) {
      if (cargo->bulk.empty()) continue;
      fail("the block ends with no wait for the copy_bulk at line %d", cargo->bulk[0].line);
    }
  }
}

}  // namespace

void meet_at(int name, int threads, int line) {
  static constexpr Collective kMeet{"meet_at", come_to_gate<true>};
  meet_alike(kMeet, line, gate_arguments, {name, threads});
}

void pass_by(int name, int threads, int line) {
  static constexpr Collective kPass{"pass_by", come_to_gate<false>};
  meet_alike(kPass, line, gate_arguments, {name, threads});
}

void init_barrier(Barrier* barrier, int arrivals) {
  check_aligned(barrier, "init_barrier", 8);
  if (!is_shared(barrier, 8)) fail("a barrier must be in shared memory");
  if (arrivals < 1 || arrivals > kMaxBarrierCount) fail("a barrier of %d arrivals", arrivals);
  barrier->state = kBarrierMark + mbarriers.size();
  mbarriers.push_back({barrier, arrivals, arrivals});
}

void arrive(Barrier* barrier, int line) { phases_of(barrier, line).arrive(0, line); }

void arrive_expecting(Barrier* barrier, int bytes, int line) {
  if (bytes < 0 || bytes > kMaxBarrierCount) fail("line %d expects %d bytes", line, bytes);
  phases_of(barrier, line).arrive(bytes, line);
}

void arrive_after_copies(Barrier* barrier, int line) {
  Phases& phases = phases_of(barrier, line);
  phases.flying.queued.emplace_back(threadIdx.x, queues[threadIdx.x].started());
  phases.arrive(0, line);
}

void wait_for_phase(Barrier* barrier, int phase, int line) {
  static constexpr Collective kWait{"wait_for_phase", hold_for_phase};
  meet_alike(kWait, line, phase_arguments, {barrier, phase});
}

void copy_bulk(void* shared, const void* global, int bytes, Barrier* barrier, bool, int line) {
  if (bytes < 0 || bytes % 16) fail("misaligned size %d in copy_bulk at line %d", bytes, line);
  check_copy(shared, global, bytes, 16, "copy_bulk");
  Phases& phases = phases_of(barrier, line);
  if (!bytes) return;
  if (phases.is_unseen) {
    fail("too many bytes at line %d: phase %d has ended, and no warp has waited for it", line,
         phases.current - 1);
  }
  // A bad source faults here, in the thread that names it.
  static_cast<const volatile char*>(global)[0];
  static_cast<const volatile char*>(global)[bytes - 1];
  std::memset(shared, kPoison, bytes);
  phases.flying.bulk.push_back({shared, global, bytes, line});
  phases.missing_bytes -= bytes;
  phases.end_if_complete();
}
