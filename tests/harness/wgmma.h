// wgmma. Each warp works out its own 16 rows, in the wait_for_wgmma that covers them, and that wait
// ends only when no other warp can run. An operand's word that has changed by then is poison.
#pragma once
#include <deque>
#include <list>
#include <tuple>
#include <vector>

#include "arithmetic.h"
#include "ptx_hopper.h"
#include "shared_memory.h"

namespace {

// Eight columns of sums that wgmmas are working on. The kernel's own variables hold poison.
struct HeldSums {
  int4 values[32];
  int4* homes[32];
  int users;
};

// What the lanes of a warp, and the warps of a team, must agree on.
struct TeamCall {
  const char* name;
  int line;
  int size;  // columns, pending runs or registers
  Word a, b;
  bool is_f16, adds, has_a_in_registers;

  bool operator==(const TeamCall& other) const {
    const auto key = [](const TeamCall& call) {
      return std::tie(call.name, call.line, call.size, call.a, call.b, call.is_f16, call.adds,
                      call.has_a_in_registers);
    };
    return key(*this) == key(other);
  }
};

using OperandRow = int[8];

struct Wgmma {
  TeamCall call;
  int run;
  int4 a_registers[32];
  OperandRow a[16], b[128];  // as they were at the start
  std::list<HeldSums>::iterator sums[16];
};

struct WgmmaQueue : Wait {
  std::deque<Wgmma> pending;
  std::list<HeldSums> held;
  int open_run;
  int covered_runs;
  bool has_begun;
  size_t team_calls;

  bool is_over() const override { return true; }
  bool is_put_off() const override { return true; }
  void finish() override;
};

WgmmaQueue wgmma_queues[kMaxWarps];
std::vector<TeamCall> team_calls[kMaxWarps / 4];
TeamCall team_call;
int4* lane_sums[32];
int4 lane_registers[32];

// Calls `visit(row, half, word)` for both 16-byte words of some rows of an operand.
template <class Visit>
void visit_operand(Word descriptor, int first_row, int rows, int line, Visit visit) {
  const unsigned swizzle = descriptor >> 62;
  if ((swizzle != 1 && swizzle != 2) || descriptor & 0x3FFF'C000'C000'C000) {
    fail("the wgmma at line %d has a malformed descriptor, %#llx", line, descriptor);
  }
  const unsigned row_bytes = swizzle == 1 ? 128 : 64;
  const unsigned start = (descriptor & 0x3FFF) * 16;
  const unsigned stride = (descriptor >> 32 & 0x3FFF) * 16;
  if (start % (8 * row_bytes) + 32 > row_bytes || (rows > 8 && stride % (8 * row_bytes))) {
    fail("misaligned run in the wgmma at line %d: address %u and stride %u, with rows of %u bytes",
         line, start, stride, row_bytes);
  }
  for (int i = 0; i < rows; ++i) {
    const unsigned row = first_row + i;
    for (int half = 0; half < 2; ++half) {
      const unsigned plain = start + row / 8 * stride + row % 8 * row_bytes + half * 16;
      const char* word = shared_word_at(plain ^ (plain >> 3 & (row_bytes - 16)));
      if (!word) fail("the wgmma at line %d reads row %u outside shared memory", line, row);
      visit(i, half, word);
    }
  }
}

template <class Visit>
void visit_operands(Wgmma& wgmma, Visit visit) {
  const TeamCall& call = wgmma.call;
  if (!call.has_a_in_registers) {
    visit_operand(
        call.a, number_of(warp) % 4 * 16, 16, call.line,
        [&](int row, int half, const char* word) { visit(wgmma.a[row] + 4 * half, word); });
  }
  visit_operand(call.b, 0, call.size * 8, call.line,
                [&](int row, int half, const char* word) { visit(wgmma.b[row] + 4 * half, word); });
}

void release_sums(const HeldSums& sums, int line) {
  for (int i = 0; i < 32; ++i) {
    int4& home = *sums.homes[i];
    if ((home.x & home.y & home.z & home.w) != -1) {
      fail("the sums of the wgmma at line %d were written before its wait", line);
    }
    home = sums.values[i];
  }
}

void WgmmaQueue::finish() {
  for (; !pending.empty() && pending.front().run < covered_runs; pending.pop_front()) {
    Wgmma& wgmma = pending.front();
    visit_operands(wgmma, [](int* early, const char* word) {
      int late[4];
      std::memcpy(late, word, 16);
      for (int i = 0; i < 4; ++i) early[i] |= -(early[i] != late[i]);
    });
    Product step;
    if (wgmma.call.has_a_in_registers) {
      for (int i = 0; i < 32; ++i) step.put(i, wgmma.a_registers[i], 0, 0, {});
    } else {
      std::memcpy(step.rows, wgmma.a, sizeof step.rows);
    }
    for (int column = 0; column < wgmma.call.size; ++column) {
      HeldSums& sums = *wgmma.sums[column];
      std::memcpy(step.columns, wgmma.b + 8 * column, sizeof step.columns);
      for (int i = 0; i < 32; ++i) step.put_start(i, wgmma.call.adds ? sums.values[i] : int4{});
      if (wgmma.call.is_f16) {
        step.multiply_f16(sums.values);
      } else {
        step.multiply_int8(sums.values);
      }
      if (--sums.users) continue;
      release_sums(sums, wgmma.call.line);
      held.erase(wgmma.sums[column]);
    }
  }
}

// Holds the warp's call against those of its team.
WgmmaQueue& join_team() {
  const int team = number_of(warp) / 4;
  if (team * 4 + 4 > warp_count()) {
    fail("%s at line %d needs a whole team of four warps", team_call.name, team_call.line);
  }
  WgmmaQueue& queue = wgmma_queues[warp];
  std::vector<TeamCall>& calls = team_calls[team];
  if (queue.team_calls == calls.size()) calls.push_back(team_call);
  const TeamCall& first = calls[queue.team_calls++];
  if (!(first == team_call)) {
    fail("the warps of a team differ in calls or arguments: %s at line %d, and %s at line %d",
         first.name, first.line, team_call.name, team_call.line);
  }
  return queue;
}

std::list<HeldSums>::iterator hold_sums(std::list<HeldSums>& held, int column) {
  auto sums = std::find_if(held.begin(), held.end(), [&](const HeldSums& other) {
    return other.homes[0] == lane_sums[0] + column;
  });
  if (sums == held.end()) {
    sums = held.emplace(held.end());
    for (int i = 0; i < 32; ++i) {
      sums->homes[i] = lane_sums[i] + column;
      sums->values[i] = *sums->homes[i];
      std::memset(sums->homes[i], kPoison, sizeof(int4));
    }
  }
  ++sums->users;
  return sums;
}

void queue_wgmma() {
  WgmmaQueue& queue = join_team();
  if (!queue.has_begun) fail("no begin_wgmma comes before the wgmma at line %d", team_call.line);
  Wgmma& wgmma = queue.pending.emplace_back();
  wgmma.call = team_call;
  wgmma.run = queue.open_run;
  std::copy_n(lane_registers, 32, wgmma.a_registers);
  visit_operands(wgmma, [](int* early, const char* word) { std::memcpy(early, word, 16); });
  for (int i = 0; i < team_call.size; ++i) wgmma.sums[i] = hold_sums(queue.held, i);
}

void hold_for_wgmma() {
  WgmmaQueue& queue = join_team();
  queue.covered_runs = queue.open_run - team_call.size;
  queue.has_begun = false;
  warps[warp].wait = &queue;
  gives_way = true;
}

void meet_team(const Collective& collective, int line, TeamCall call = {}) {
  call.name = collective.name;
  call.line = line;
  meet_alike(collective, line, team_call, call);
}

void reset_wgmma() {
  for (int turn = 0; turn < warp_count(); ++turn) {
    WgmmaQueue& queue = wgmma_queues[turn];
    queue.pending.clear();
    queue.held.clear();
    queue.open_run = queue.team_calls = 0;
    queue.has_begun = false;
    team_calls[turn / 4].clear();
  }
}

void check_wgmma_at_return() {
  const std::deque<Wgmma>& pending = wgmma_queues[warp].pending;
  if (!pending.empty()) fail("no wait covers the wgmma at line %d", pending.front().call.line);
}

void check_teams_at_end() {
  for (int number = 0; number < warp_count(); ++number) {
    const std::vector<TeamCall>& calls = team_calls[number / 4];
    const size_t made = wgmma_queues[number_of(number)].team_calls;
    if (made == calls.size()) continue;
    fail("warp %d misses its team's %s at line %d", number, calls[made].name, calls[made].line);
  }
}

}  // namespace

int harness::whole_words(int bytes, int line) {
  if (bytes % 16) fail("misaligned operand at line %d: %d is no multiple of 16", line, bytes);
  return bytes / 16;
}

void harness::set_registers(int count, int line) {
  static constexpr Collective kSet{"a change of registers", [] { join_team(); }};
  if (count < 24 || count > 256 || count % 8) fail("line %d asks for %d registers", line, count);
  meet_team(kSet, line, {.size = count});
}

void harness::begin_wgmma(int line) {
  static constexpr Collective kBegin{"begin_wgmma", [] { join_team().has_begun = true; }};
  meet_team(kBegin, line);
}

void harness::start_wgmma(bool is_f16, void* sums, int columns, const int4* a_registers, Word a,
                          Word b, bool adds, int line) {
  static constexpr Collective kStart{"wgmma", queue_wgmma};
  lane_sums[lane()] = static_cast<int4*>(sums);
  if (a_registers) lane_registers[lane()] = *a_registers;
  meet_team(kStart, line, {nullptr, line, columns, a, b, is_f16, adds, a_registers != nullptr});
}

void harness::commit_wgmma(int line) {
  static constexpr Collective kCommit{"commit_wgmma", [] { ++join_team().open_run; }};
  meet_team(kCommit, line);
}

void harness::wait_for_wgmma(int pending, int line) {
  static constexpr Collective kWait{"wait_for_wgmma", hold_for_wgmma};
  meet_team(kWait, line, {.size = pending});
}
