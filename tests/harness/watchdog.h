// Turns signals into failures of the launch.
#pragma once
#include <signal.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#include "scheduler.h"

namespace {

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

}  // namespace
