// What a kernel sees in the place of ptx_hopper.cuh.
#pragma once
#include "ptx_barriers.h"

inline int4* aligned_shared() { return dynamic_shared(); }  // build.py asks for the alignment

inline void publish_to_copies() {}

#if HARNESS_HAS_WGMMA
#define HAS_WGMMA 1

inline bool is_chosen_lane() { return harness::own_lane() == 0; }

#pragma GCC visibility push(default)
void arrive_expecting(Barrier* barrier, int bytes, int line = __builtin_LINE());
void copy_bulk(void* shared, const void* global, int bytes, Barrier* barrier,
               bool used_once = false, int line = __builtin_LINE());

namespace harness {

int whole_words(int bytes, int line);  // bytes / 16, which must be exact
void set_registers(int count, int line);
void begin_wgmma(int line);
// `a` describes the first operand, unless that is in `a_registers`.
void start_wgmma(bool is_f16, void* sums, int columns, const int4* a_registers, Word a, Word b,
                 bool adds, int line);
void commit_wgmma(int line);
void wait_for_wgmma(int pending, int line);

}  // namespace harness
#pragma GCC visibility pop

// Blocks run one at a time here, so each plays its partner's part too. That the two make the same
// calls is checked only on a GPU.
#define IN_PAIRS

#define meet_in_pair __syncthreads

inline void arrive_in_pair(Barrier* barrier, int line = __builtin_LINE()) {
  if (harness::own_lane() < 2) arrive(barrier, line);
}

inline void copy_two_to_pair(void* shared, const void* first, const void* second, int bytes,
                             Barrier* barrier, int line = __builtin_LINE()) {
  copy_bulk(shared, first, bytes, barrier, false, line);
  copy_bulk(static_cast<char*>(shared) + bytes, second, bytes, barrier, false, line);
}

inline void publish_to_wgmma() {}

template <int kRegisters>
inline void shrink_registers(int line = __builtin_LINE()) {
  harness::set_registers(kRegisters, line);
}

template <int kRegisters>
inline void grow_registers(int line = __builtin_LINE()) {
  harness::set_registers(kRegisters, line);
}

struct Operand {
  unsigned long long bits;

  template <int kRowBytes>
  static Operand describe(const void* run, int run_stride, int line = __builtin_LINE()) {
    static_assert(kRowBytes == 64 || kRowBytes == 128);
    constexpr harness::Word kSwizzle = kRowBytes == 128 ? 1 : 2;
    const harness::Word stride = harness::whole_words(run_stride, line);
    const unsigned start = harness::whole_words(shared_address(run), line);
    return {kSwizzle << 62 | stride << 32 | 1 << 16 | start};
  }

  Operand advance(int bytes, int line = __builtin_LINE()) const {
    return {bits >> 32 << 32 | (static_cast<unsigned>(bits) + harness::whole_words(bytes, line))};
  }
};

template <int kColumns>
inline void wgmma_int8(int4 (&sums)[kColumns], Operand a, Operand b, bool adds,
                       int line = __builtin_LINE()) {
  static_assert(16 % kColumns == 0);
  harness::start_wgmma(false, sums, kColumns, nullptr, a.bits, b.bits, adds, line);
}

inline void wgmma_f16(float4 (&sums)[16], Operand a, Operand b, bool adds,
                      int line = __builtin_LINE()) {
  harness::start_wgmma(true, sums, 16, nullptr, a.bits, b.bits, adds, line);
}

template <int kColumns>
inline void wgmma_f16(float4 (&sums)[kColumns], int4 a, Operand b, bool adds,
                      int line = __builtin_LINE()) {
  static_assert(kColumns == 8 || kColumns == 16);
  harness::start_wgmma(true, sums, kColumns, &a, 0, b.bits, adds, line);
}

inline void pin(int&) {}
inline void pin(int4&) {}
inline void pin(float4&) {}

template <class Sum, int kColumns>
inline void begin_wgmma(Sum (&)[kColumns], int line = __builtin_LINE()) {
  harness::begin_wgmma(line);
}

inline void continue_wgmma(int line = __builtin_LINE()) { harness::begin_wgmma(line); }

inline void commit_wgmma(int line = __builtin_LINE()) { harness::commit_wgmma(line); }

template <int kPending = 0, class Sum, int kColumns>
inline void wait_for_wgmma(Sum (&)[kColumns], int line = __builtin_LINE()) {
  harness::wait_for_wgmma(kPending, line);
}
#endif
