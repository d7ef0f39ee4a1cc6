// What a kernel sees in the place of ptx_barriers.cuh.
#pragma once
#include "runtime.h"

struct Barrier {
  unsigned long long state;
};

#pragma GCC visibility push(default)
void init_barrier(Barrier* barrier, int arrivals);
void arrive(Barrier* barrier, int line = __builtin_LINE());
void arrive_after_copies(Barrier* barrier, int line = __builtin_LINE());
void wait_for_phase(Barrier* barrier, int phase, int line = __builtin_LINE());
void copy_scalar_async(void* shared, const void* global, bool wanted = true);
void meet_at(int name, int threads, int line = __builtin_LINE());
void pass_by(int name, int threads, int line = __builtin_LINE());
#pragma GCC visibility pop
