// Stacks, and a switch between them that makes no system call. A fiber is its saved stack pointer.
#pragma once
#include <sys/mman.h>

#include <cstddef>

// Saves the running fiber in `from` and resumes `to`, which may be the same one.
extern "C" __attribute__((visibility("hidden"))) void switch_fiber(void** from, void** to);

#if defined(__x86_64__)
constexpr int kFrameWords = 8;
constexpr int kReturnWord = 6;
asm(R"(
  .pushsection .text
  .p2align 4
switch_fiber:
  push %rbx; push %rbp; push %r12; push %r13; push %r14; push %r15
  mov %rsp, (%rdi)
  mov (%rsi), %rsp
  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbp; pop %rbx
  ret
  .popsection
)");

constexpr unsigned long kFlushToZero = 0x8040;  // results, and inputs too
inline unsigned long float_mode() { return __builtin_ia32_stmxcsr(); }
inline void set_float_mode(unsigned long mode) { __builtin_ia32_ldmxcsr(mode); }
#elif defined(__aarch64__)
constexpr int kFrameWords = 20;
constexpr int kReturnWord = 1;
asm(R"(
  .pushsection .text
  .p2align 4
switch_fiber:
  stp x29, x30, [sp, -160]!
  stp x19, x20, [sp, 16]; stp x21, x22, [sp, 32]; stp x23, x24, [sp, 48]
  stp x25, x26, [sp, 64]; stp x27, x28, [sp, 80]
  stp d8, d9, [sp, 96]; stp d10, d11, [sp, 112]; stp d12, d13, [sp, 128]; stp d14, d15, [sp, 144]
  mov x2, sp
  str x2, [x0]
  ldr x2, [x1]
  mov sp, x2
  ldp d8, d9, [sp, 96]; ldp d10, d11, [sp, 112]; ldp d12, d13, [sp, 128]; ldp d14, d15, [sp, 144]
  ldp x25, x26, [sp, 64]; ldp x27, x28, [sp, 80]
  ldp x19, x20, [sp, 16]; ldp x21, x22, [sp, 32]; ldp x23, x24, [sp, 48]
  ldp x29, x30, [sp], 160
  ret
  .popsection
)");

constexpr unsigned long kFlushToZero = 1 << 24;
inline unsigned long float_mode() { return __builtin_aarch64_get_fpcr(); }
inline void set_float_mode(unsigned long mode) { __builtin_aarch64_set_fpcr(mode); }
#else
#error "The kernel harness runs on x86-64 and aarch64 only."
#endif

// Maps memory with pages that fault on both sides of it, and returns its end.
inline char* map_fenced(size_t bytes) {
  constexpr size_t kFence = 64 << 10;
  void* start = mmap(nullptr, bytes + 2 * kFence, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  char* usable = static_cast<char*>(start) + kFence;
  mprotect(usable, bytes, PROT_READ | PROT_WRITE);
  return usable + bytes;
}

// A fiber that calls `body`, which must not return, when it is first resumed.
inline void* new_fiber(char* stack_end, void (*body)()) {
  void** frame = reinterpret_cast<void**>(stack_end) - kFrameWords;
  frame[kReturnWord] = reinterpret_cast<void*>(body);
  return frame;
}
