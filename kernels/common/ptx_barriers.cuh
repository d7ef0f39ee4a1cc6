// Inline assembly for barriers that only some of a block's threads use, or that count copies.
#pragma once
#include "ptx.cuh"

// An mbarrier, in shared memory. A phase ends once its arrivals, and any bytes that it has been
// told to expect, have all come. The next phase then begins. Phases count from zero.
struct Barrier {
  unsigned long long state;
};

// One thread calls this. Any other that uses the barrier must first synchronise with it.
__device__ __forceinline__ void init_barrier(Barrier* barrier, int arrivals) {
  asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(shared_address(barrier)), "r"(arrivals)
               : "memory");
#if __CUDA_ARCH__ >= 900
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
#endif
}

__device__ __forceinline__ void arrive(Barrier* barrier) {
  asm volatile(
      "{.reg .b64 state; mbarrier.arrive.shared.b64 state, [%0];}" ::"r"(shared_address(barrier))
      : "memory");
}

// Arrives later, once all of this thread's copies so far have landed.
__device__ __forceinline__ void arrive_after_copies(Barrier* barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(shared_address(barrier))
               : "memory");
}

// The whole warp waits until a phase has ended. It must be the current phase or the one before, as
// only its parity counts. Phase -1 has ended from the start.
__device__ __forceinline__ void wait_for_phase(Barrier* barrier, int phase) {
#if __CUDA_ARCH__ >= 900
#define POLL "try_wait"
#else
#define POLL "test_wait"
#endif
  asm volatile(
      "{.reg .pred ended; again: mbarrier." POLL
      ".parity.shared.b64 ended, [%0], %1; @!ended bra again;}" ::"r"(shared_address(barrier)),
      "r"(phase & 1)
      : "memory");
#undef POLL
}

// As copy_async, for four bytes.
__device__ __forceinline__ void copy_scalar_async(void* shared, const void* global,
                                                  bool wanted = true) {
  asm volatile(
      "{.reg .pred p; setp.ne.b32 p, %0, 0; @p cp.async.ca.shared.global [%1], [%2], 4;}" ::"r"(
          +wanted),
      "r"(shared_address(shared)), "l"(global)
      : "memory");
}

// Named barriers, from 1 to 15, for whole warps. One opens when `threads` threads have come to it:
// those that meet there wait, and those that pass by go on at once.
__device__ __forceinline__ void meet_at(int name, int threads) {
  asm volatile("barrier.sync %0, %1;" ::"r"(name), "r"(threads) : "memory");
}

__device__ __forceinline__ void pass_by(int name, int threads) {
  asm volatile("barrier.arrive %0, %1;" ::"r"(name), "r"(threads) : "memory");
}
