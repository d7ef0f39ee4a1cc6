// Inline assembly that only Hopper has: bulk copies, and wgmma. In a wgmma a team of four warps
// multiplies 64 rows by some columns, reading the operands from shared memory by itself.
#pragma once
#include "ptx_barriers.cuh"

// The block's dynamic shared memory, aligned as the operands of wgmma must be.
__device__ __forceinline__ int4* aligned_shared() {
  extern __shared__ __align__(1024) int4 aligned_words[];
  return aligned_words;
}

// A thread calls this between writing to shared memory and letting a bulk copy overwrite that.
__device__ __forceinline__ void publish_to_copies() {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
#endif
}

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
#define HAS_WGMMA 1

// True in one lane of the warp, always the same. Unlike a test of the lane's number, this lets the
// compiler keep the operands of bulk copies in the warp's uniform registers.
__device__ __forceinline__ bool is_chosen_lane() {
  int chosen;
  asm volatile("{.reg .pred p; elect.sync _|p, 0xffffffff; selp.b32 %0, 1, 0, p;}" : "=r"(chosen));
  return chosen;
}

// Arrives, and makes the phase wait for that many bytes of bulk copies.
__device__ __forceinline__ void arrive_expecting(Barrier* barrier, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(shared_address(barrier)),
               "r"(bytes)
               : "memory");
}

// One thread starts a copy of whole 16-byte words. Its bytes are counted at the barrier. What is
// `used_once` leaves L2 before anything else.
__device__ __forceinline__ void copy_bulk(void* shared, const void* global, int bytes,
                                          Barrier* barrier, bool used_once = false) {
#define COPY "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes"
#define OPERANDS "r"(shared_address(shared)), "l"(global), "r"(bytes), "r"(shared_address(barrier))
  if (used_once) {
    unsigned long long policy;
    asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
    asm volatile(COPY ".L2::cache_hint [%0], [%1], %2, [%3], %4;" ::OPERANDS, "l"(policy)
                 : "memory");
  } else {
    asm volatile(COPY " [%0], [%1], %2, [%3];" ::OPERANDS : "memory");
  }
#undef COPY
#undef OPERANDS
}

// A kernel that is declared IN_PAIRS has its thread blocks 2i and 2i + 1 on neighbouring
// multiprocessors, where they can share copies. Both blocks make the same calls of the next three
// functions.
#define IN_PAIRS __cluster_dims__(2, 1, 1)

// Waits for both blocks, which may then use each other's barriers. It orders no other access to
// memory, since that would take about a microsecond.
__device__ __forceinline__ void meet_in_pair() {
  asm volatile(
      "fence.mbarrier_init.release.cluster; barrier.cluster.arrive.relaxed; "
      "barrier.cluster.wait;" ::
          : "memory");
}

// The whole warp calls this. It arrives once at each block's barrier.
__device__ __forceinline__ void arrive_in_pair(Barrier* barrier) {
  if (threadIdx.x % 32 >= 2) return;
  asm volatile(
      "{.reg .b32 there; mapa.shared::cluster.u32 there, %0, %1; "
      "mbarrier.arrive.shared::cluster.b64 _, [there];}" ::"r"(shared_address(barrier)),
      "r"(threadIdx.x % 32)
      : "memory");
}

// As two of copy_bulk, end to end. Each block reads one, and both get both.
__device__ __forceinline__ void copy_two_to_pair(void* shared, const void* first,
                                                 const void* second, int bytes, Barrier* barrier) {
  const int own = blockIdx.x % 2;
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster "
      "[%0], [%1], %2, [%3], %4;" ::"r"(shared_address(shared) + own * bytes),
      "l"(own ? second : first), "r"(bytes), "r"(shared_address(barrier)),
      "h"(static_cast<unsigned short>(0b11))
      : "memory");
}

// Orders this thread's view of shared memory, copy_async's writes included, before later wgmmas.
__device__ __forceinline__ void publish_to_wgmma() { publish_to_copies(); }

// A whole team changes how many registers each of its threads has.
template <int kRegisters>
__device__ __forceinline__ void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
__device__ __forceinline__ void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

// A descriptor of an operand in shared memory: rows of the first operand, or columns of the second.
// Each is kRowBytes (64 or 128) of adjacent k, and eight of them, end to end, are a run, which is
// aligned to its size. The next eight are `run_stride` bytes on. The words of a run are swizzled:
// word w of row r lies at w ^ r / 2 in rows of 64 bytes, and at w ^ r in rows of 128.
// A wgmma reads 32 bytes of each row. `advance` moves to other bytes, or to another run.
struct Operand {
  unsigned long long bits;

  template <int kRowBytes>
  static __device__ __forceinline__ Operand describe(const void* run, int run_stride) {
    constexpr unsigned long long kSwizzle = kRowBytes == 128 ? 1 : 2;
    const unsigned long long stride = run_stride / 16;
    return {kSwizzle << 62 | stride << 32 | 1 << 16 | shared_address(run) / 16 % (1 << 14)};
  }

  __device__ __forceinline__ Operand advance(int bytes) const {
    return {bits >> 32 << 32 | static_cast<unsigned>(bits) + bytes / 16};
  }
};

// A wgmma names each of its sums. SUMS_n lists the registers of n columns of 8, and BIND_n binds
// them.
#define SUMS_1 "%0,%1,%2,%3"
#define SUMS_2 SUMS_1 ",%4,%5,%6,%7"
#define SUMS_4 SUMS_2 ",%8,%9,%10,%11,%12,%13,%14,%15"
#define SUMS_8 SUMS_4 ",%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31"
#define SUMS_16                                                       \
  SUMS_8                                                              \
  ",%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47," \
  "%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63"
#define BIND_1(kind, s) kind((s)->x), kind((s)->y), kind((s)->z), kind((s)->w)
#define BIND_2(kind, s) BIND_1(kind, s), BIND_1(kind, s + 1)
#define BIND_4(kind, s) BIND_2(kind, s), BIND_2(kind, s + 2)
#define BIND_8(kind, s) BIND_4(kind, s), BIND_4(kind, s + 4)
#define BIND_16(kind, s) BIND_8(kind, s), BIND_8(kind, s + 8)
#define WGMMA(form, columns, adds, rest)                                                \
  "{.reg .pred adds; setp.ne.b32 adds, " adds ", 0; wgmma.mma_async.sync.aligned." form \
  " {" SUMS_##columns "}, " rest ";}"

// Each of these starts sums = a x b or, with `adds`, sums += a x b. As in mma.sync, a warp has 16
// rows, and sums[i] is the lane's share of columns 8i to 8i + 7.

// 32 signed bytes deep.
#define DEFINE_WGMMA_INT8(columns, n, adds_operand, operands)                               \
  __device__ __forceinline__ void wgmma_int8(int4(&sums)[columns], Operand a, Operand b,    \
                                             bool adds) {                                   \
    asm volatile(WGMMA("m64n" #n "k32.s32.s8.s8", columns, adds_operand, operands ", adds") \
                 : BIND_##columns("+r", sums)                                               \
                 : "r"(+adds), "l"(a.bits), "l"(b.bits));                                   \
  }
DEFINE_WGMMA_INT8(1, 8, "%4", "%5, %6")
DEFINE_WGMMA_INT8(2, 16, "%8", "%9, %10")
DEFINE_WGMMA_INT8(4, 32, "%16", "%17, %18")
DEFINE_WGMMA_INT8(8, 64, "%32", "%33, %34")
DEFINE_WGMMA_INT8(16, 128, "%64", "%65, %66")

// 16 f16 values deep.
__device__ __forceinline__ void wgmma_f16(float4 (&sums)[16], Operand a, Operand b, bool adds) {
  asm volatile(WGMMA("m64n128k16.f32.f16.f16", 16, "%64", "%65, %66, adds, 1, 1, 0, 0")
               : BIND_16("+f", sums)
               : "r"(+adds), "l"(a.bits), "l"(b.bits));
}

// The same with `a` in registers, as mma_f16 takes it. Keep no such `a` from one pass of a loop to
// the next: NVRTC 13.0 overwrites it.
#define DEFINE_WGMMA_F16(columns, n, adds_operand, operands)                                  \
  __device__ __forceinline__ void wgmma_f16(float4(&sums)[columns], int4 a, Operand b,        \
                                            bool adds) {                                      \
    asm volatile(                                                                             \
        WGMMA("m64n" #n "k16.f32.f16.f16", columns, adds_operand, operands ", adds, 1, 1, 0") \
        : BIND_##columns("+f", sums)                                                          \
        : "r"(+adds), "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "l"(b.bits));                   \
  }
DEFINE_WGMMA_F16(8, 64, "%32", "{%33,%34,%35,%36}, %37")
DEFINE_WGMMA_F16(16, 128, "%64", "{%65,%66,%67,%68}, %69")

// Keeps the compiler from moving uses of these registers past this point.
__device__ __forceinline__ void pin(int& value) { asm volatile("" : "+r"(value)); }
__device__ __forceinline__ void pin(int4& sum) { asm volatile("" : BIND_1("+r", &sum)::"memory"); }
__device__ __forceinline__ void pin(float4& sum) {
  asm volatile("" : BIND_1("+f", &sum)::"memory");
}

// With a range-based loop here, NVRTC leaves the sums of a large kernel in local memory.
template <class Sum, int kColumns>
__device__ __forceinline__ void pin(Sum (&sums)[kColumns]) {
#pragma unroll
  for (int i = 0; i < kColumns; ++i) pin(sums[i]);
}

// Lets a run of wgmmas go on with operands in registers that were worked out since it began.
__device__ __forceinline__ void continue_wgmma() {
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

// A run of wgmmas goes between begin_wgmma and commit_wgmma. Nothing else may touch their sums, or
// write their operands, until wait_for_wgmma, which waits for all but the newest kPending runs.
template <class Sum, int kColumns>
__device__ __forceinline__ void begin_wgmma(Sum (&sums)[kColumns]) {
  pin(sums);
  continue_wgmma();
}

__device__ __forceinline__ void commit_wgmma() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

template <int kPending = 0, class Sum, int kColumns>
__device__ __forceinline__ void wait_for_wgmma(Sum (&sums)[kColumns]) {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
  pin(sums);
}
#endif
