// Runs a kernel on the CPU: block after block, each thread a fiber. A warp runs until it reaches
// __syncthreads or ends, and its lanes take turns from one collective to the next. The last lane
// to arrive works out everyone's result. All state is global: one launch runs at a time.
#include "runtime.h"

#include <signal.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#include <algorithm>
#include <cstdarg>
#include <cstdio>
#include <vector>

#include "arithmetic.h"
#include "fibers.h"

using harness::Word;

#pragma GCC visibility push(default)
extern "C" {
uint3 threadIdx, blockIdx, blockDim, gridDim;
}
#pragma GCC visibility pop

namespace {

constexpr int kMaxThreads = 1024;
constexpr size_t kStackBytes = 256 << 10;
constexpr size_t kMaxSharedBytes = 256 << 10;
constexpr unsigned kAllLanes = ~0u;
constexpr int kPoison = 0xFF;

// A kind of collective. Only a plain barrier, with no result, may miss lanes that have returned.
struct Collective {
  const char* name;
  void (*complete)();
};

struct Copy {
  int4 data;
  int4* destination;
  int group;
};

struct CopyQueue {
  std::vector<Copy> pending;
  int open_group;
};

const harness::Kernel* kernel;
const Word* arguments;
char *dynamic_begin, *dynamic_end;
bool has_waited;  // for the previous kernel
char error[512];

void* host;
void* fibers[kMaxThreads];
char* stacks[kMaxThreads];
CopyQueue queues[kMaxThreads];

// Warps and lanes are numbered here by their turn, which `reversed` maps to the opposite thread.
bool reversed;
int warp;
unsigned live_lanes[kMaxThreads / 32];
unsigned lanes_to_run;      // of this warp, before its collective is complete
const Collective* meeting;  // where its earlier lanes wait
int meeting_line;
int barrier_line;  // where the earlier warps wait, or 0

Word values[32];
int sources[32];
Word results[32];
Product product;
int4 fragments[32];

int lane() { return threadIdx.x % 32; }

// Abandons the launch.
[[noreturn]] __attribute__((format(printf, 1, 2))) void fail(const char* format, ...) {
  const int used = snprintf(error, sizeof error, "block (%u, %u), thread %u: ", blockIdx.x,
                            blockIdx.y, threadIdx.x);
  va_list details;
  va_start(details, format);
  vsnprintf(error + used, sizeof error - used, format, details);
  va_end(details);
  void* abandoned;
  switch_fiber(&abandoned, &host);
  __builtin_unreachable();
}

inline void resume_next_lane(void** from) {
  const unsigned turn = warp * 32 + __builtin_ctz(lanes_to_run);
  lanes_to_run &= lanes_to_run - 1;
  threadIdx.x = reversed ? blockDim.x - 1 - turn : turn;
  switch_fiber(from, &fibers[threadIdx.x]);
}

const Collective kBlockBarrier{"__syncthreads", nullptr};
const Collective kWarpBarrier{"__syncwarp", nullptr};

// Every lane has arrived or returned: completes the collective, and picks the warp that runs next.
__attribute__((noinline)) void end_round() {
  const Collective* met = meeting;
  meeting = nullptr;
  if (met == &kBlockBarrier) {
    if (barrier_line && barrier_line != meeting_line) {
      fail("divergent __syncthreads: warps wait at lines %d and %d", barrier_line, meeting_line);
    }
    barrier_line = meeting_line;
  } else if (met && met->complete) {
    if (live_lanes[warp] != kAllLanes) {
      fail("divergent %s at line %d: some lanes have returned", met->name, meeting_line);
    }
    met->complete();
  }
  if (!met || met == &kBlockBarrier) {
    const int warps = blockDim.x / 32;
    for (int tried = 0;; ++tried) {
      if (tried == warps) switch_fiber(&fibers[threadIdx.x], &host);
      warp = (warp + 1) % warps;
      if (warp == 0) barrier_line = 0;
      if (live_lanes[warp]) break;
    }
  }
  lanes_to_run = live_lanes[warp];
}

inline void yield() {
  if (!lanes_to_run) end_round();
  resume_next_lane(&fibers[threadIdx.x]);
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

void run_thread() {
  kernel->run(arguments);
  live_lanes[warp] &= ~(1u << (reversed ? 31 - lane() : lane()));
  yield();
}

void run_block() {
  std::fill(kernel->shared_begin, kernel->shared_end, kPoison);
  std::fill(dynamic_begin, dynamic_end, kPoison);
  for (unsigned thread = 0; thread < blockDim.x; ++thread) {
    // The stagger keeps the tops of the stacks in different cache sets.
    if (!stacks[thread]) stacks[thread] = map_fenced(kStackBytes) - thread % 64 * 576;
    fibers[thread] = new_fiber(stacks[thread], run_thread);
    queues[thread].pending.clear();
    queues[thread].open_group = 0;
  }
  std::fill_n(live_lanes, blockDim.x / 32, kAllLanes);
  lanes_to_run = kAllLanes;
  meeting = nullptr;
  warp = barrier_line = 0;
  resume_next_lane(&host);
}

// While it lives, a fault or too long a run fails the launch, not the process.
class Watchdog {
 public:
  explicit Watchdog(double seconds) {
    static char* const stack_end = map_fenced(kStackBytes);
    const stack_t stack{stack_end - kStackBytes, 0, kStackBytes};
    sigaltstack(&stack, &old_stack_);
    struct sigaction action{};
    action.sa_sigaction = on_signal;
    action.sa_flags = SA_SIGINFO | SA_ONSTACK | SA_NODEFER;
    for (int i = 0; i < kCount; ++i) sigaction(kSignals[i], &action, &old_actions_[i]);
    sigevent event{};
    event.sigev_notify = SIGEV_THREAD_ID;
    event.sigev_signo = SIGVTALRM;
    event._sigev_un._tid = syscall(SYS_gettid);
    timer_create(CLOCK_THREAD_CPUTIME_ID, &event, &timer_);
    const long nanoseconds = seconds * 1e9;
    const itimerspec limit{{}, {nanoseconds / 1'000'000'000, nanoseconds % 1'000'000'000}};
    timer_settime(timer_, 0, &limit, nullptr);
  }

  ~Watchdog() {
    timer_delete(timer_);
    for (int i = 0; i < kCount; ++i) sigaction(kSignals[i], &old_actions_[i], nullptr);
    sigaltstack(&old_stack_, nullptr);
  }

 private:
  static void on_signal(int signal, siginfo_t* info, void*) {
    if (signal == SIGVTALRM) fail("out of time: a deadlock or an endless loop");
    if (signal == SIGFPE) fail("integer division by zero");
    if (signal == SIGILL) fail("illegal instruction");
    fail("illegal address %p", info->si_addr);
  }

  static constexpr int kCount = 5;
  static constexpr int kSignals[kCount] = {SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGVTALRM};
  struct sigaction old_actions_[kCount];
  stack_t old_stack_;
  timer_t timer_;
};

bool is_shared(const void* address) {
  return (address >= dynamic_begin && address < dynamic_end) ||
         (address >= kernel->shared_begin && address < kernel->shared_end);
}

void check_aligned(const void* address, const char* function) {
  if (bit_cast<Word>(address) % 16) fail("misaligned address %p in %s", address, function);
}

int4 multiply(const Collective& mma, int4 a, int b0, int b1, int4 start, int line) {
  product.put(lane(), a, b0, b1, start);
  meet(mma, line);
  return fragments[lane()];
}

template <float (*kWiden)(uint16_t)>
void multiply_halves(float4& sum, int4 a, int b0, int b1, int line) {
  static constexpr Collective kMma{"mma", [] {
                                     product.multiply<uint16_t, float>(
                                         fragments, [](uint16_t half) { return kWiden(half); });
                                   }};
  sum = bit_cast<float4>(multiply(kMma, a, b0, b1, bit_cast<int4>(sum), line));
}

struct SourceLocation {
  const char* file;
  unsigned line;
};

}  // namespace

void harness::sync_block(int line) { meet(kBlockBarrier, line); }
void harness::sync_warp() { meet(kWarpBarrier, 0); }

Word harness::shuffle(Word value, int source_lane, unsigned mask, int line) {
  static constexpr Collective kShuffle{"shuffle", [] {
                                         for (int i = 0; i < 32; ++i)
                                           results[i] = values[sources[i]];
                                       }};
  values[lane()] = value;
  sources[lane()] = source_lane;
  meet(kShuffle, line, mask);
  return results[lane()];
}

unsigned harness::ballot(bool vote, unsigned mask, int line) {
  static constexpr Collective kBallot{"vote", [] {
                                        results[0] = 0;
                                        for (int i = 0; i < 32; ++i) results[0] |= values[i] << i;
                                      }};
  values[lane()] = vote;
  meet(kBallot, line, mask);
  return results[0];
}

unsigned warp_max_unsigned(unsigned value, int line) {
  static constexpr Collective kMax{"warp_max_unsigned",
                                   [] { results[0] = *std::max_element(values, values + 32); }};
  values[lane()] = value;
  meet(kMax, line);
  return results[0];
}

int4 mma_int8(int4 a, int b0, int b1, int start, int line) {
  static constexpr Collective kMma{
      "mma", [] { product.multiply<int8_t, int>(fragments, [](int8_t byte) { return byte; }); }};
  return multiply(kMma, a, b0, b1, {start, start, start, start}, line);
}

void mma_f16(float4& sum, int4 a, int b0, int b1, int line) {
  multiply_halves<from_f16>(sum, a, b0, b1, line);
}

void mma_bf16(float4& sum, int4 a, int b0, int b1, int line) {
  multiply_halves<from_bf16>(sum, a, b0, b1, line);
}

int4* dynamic_shared() { return reinterpret_cast<int4*>(dynamic_begin); }

void wait_for_previous_kernel() { has_waited = true; }

int4 load_streaming(const int4* address) {
  check_aligned(address, "load_streaming");
  if (is_shared(address)) fail("load_streaming reads global memory only");
  return *address;
}

// A copy may land at any time before its wait, so until then the destination is poison.
void copy_async(int4* shared, const int4* global, bool wanted) {
  if (!wanted) return;
  check_aligned(shared, "copy_async");
  check_aligned(global, "copy_async");
  if (!is_shared(shared) || is_shared(global)) fail("copy_async goes from global to shared memory");
  CopyQueue& queue = queues[threadIdx.x];
  queue.pending.push_back({*global, shared, queue.open_group});
  std::memset(shared, kPoison, sizeof *shared);
}

void commit_copies() { ++queues[threadIdx.x].open_group; }

void wait_for_copies(int pending) {
  CopyQueue& queue = queues[threadIdx.x];
  auto copy = queue.pending.begin();
  for (; copy != queue.pending.end() && copy->group < queue.open_group - pending; ++copy) {
    *copy->destination = copy->data;
  }
  queue.pending.erase(queue.pending.begin(), copy);
}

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
                   int threads, int shared_bytes, bool overlap, bool reverse, double seconds) {
  static char* const shared_end = map_fenced(kMaxSharedBytes);
  kernel = launched;
  arguments = words;
  reversed = reverse;
  dynamic_end = shared_end;
  dynamic_begin = shared_end - (shared_bytes + 15) / 16 * 16;
  gridDim = {unsigned(grid_x), unsigned(grid_y), 1};
  blockDim = {unsigned(threads), 1, 1};
  has_waited = false;
  error[0] = 0;

  const Watchdog watchdog(seconds);
  const unsigned long mode = float_mode();
  set_float_mode(mode | kFlushToZero);
  const long blocks = long{grid_x} * grid_y;
  for (long turn = 0; turn < blocks && !error[0]; ++turn) {
    const long block = reverse ? blocks - 1 - turn : turn;
    blockIdx = {unsigned(block % grid_x), unsigned(block / grid_x), 0};
    run_block();
  }
  set_float_mode(mode);
  if (error[0]) return error;
  return overlap && !has_waited
             ? "launched with overlap, but no thread waited for the previous kernel"
             : nullptr;
}
}
#pragma GCC visibility pop
