// The project's inline assembly is here and in the other ptx_ files, each instruction behind a
// function. The kernels include no CUDA header, so NVRTC alone builds them. A 16-bit float is held
// as its bits; a pair is one `unsigned`, the first value in the low half.
#pragma once

// The block's dynamic shared memory.
__device__ __forceinline__ int4* dynamic_shared() {
  extern __shared__ int4 shared_words[];
  return shared_words;
}

__device__ __forceinline__ unsigned shared_address(const void* pointer) {
  return static_cast<unsigned>(__cvta_generic_to_shared(pointer));
}

// Tells the compiler that a pointer read from memory is to global memory.
template <class T>
__device__ __forceinline__ T* as_global(T* pointer) {
  size_t address;
  asm("cvta.to.global.u64 %0, %1;" : "=l"(address) : "l"(pointer));
  return static_cast<T*>(__cvta_global_to_generic(address));
}

// Hides how a pointer to shared memory was worked out, so that a constant which is added to it
// later becomes part of the instruction that uses it.
template <class T>
__device__ __forceinline__ T* as_shared(T* pointer) {
  unsigned address = shared_address(pointer);
  asm("" : "+r"(address));
  return static_cast<T*>(__cvta_shared_to_generic(address));
}

// Programmatic dependent launch. A kernel may start while earlier ones still run. Until it has
// waited it may write nothing, and read only what they do not write (but see matmul.cuh).
__device__ __forceinline__ void wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

__device__ __forceinline__ void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

// Reads data that is used once, leaving L1 to the data that is reused. It is not marked read-only
// (.nc), because the compiler would then move it past wait_for_previous_kernel.
__device__ __forceinline__ int4 load_streaming(const int4* address) {
  int4 word;
  asm volatile("ld.global.L1::no_allocate.L2::128B.v4.s32 {%0,%1,%2,%3}, [%4];"
               : "=r"(word.x), "=r"(word.y), "=r"(word.z), "=r"(word.w)
               : "l"(address));
  return word;
}

// Has one lane of the warp ask for whole 16-byte words to be brought into L2. Only a hint.
__device__ __forceinline__ void prefetch_to_l2(const void* start, int bytes) {
#if __CUDA_ARCH__ >= 900
  if (threadIdx.x % 32 == 0) {
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(start), "r"(bytes) : "memory");
  }
#endif
}

// The next four take their condition along. Under an `if`, the compiler branches around each call.
__device__ __forceinline__ void store_if(bool wanted, float2* global, float2 pair) {
  asm volatile(
      "{.reg .pred p; setp.ne.b32 p, %0, 0; @p st.global.v2.f32 [%1], {%2,%3};}" ::"r"(+wanted),
      "l"(global), "f"(pair.x), "f"(pair.y)
      : "memory");
}

__device__ __forceinline__ void store_if(bool wanted, unsigned* global, unsigned pair) {
  asm volatile("{.reg .pred p; setp.ne.b32 p, %0, 0; @p st.global.b32 [%1], %2;}" ::"r"(+wanted),
               "l"(global), "r"(pair)
               : "memory");
}

// Adds in memory, without waiting for the old values. No other thread may add to the same pair,
// since the order of two additions would show in the result.
__device__ __forceinline__ void add_if(bool wanted, float2* global, float2 pair) {
  asm volatile(
      "{.reg .pred p; setp.ne.b32 p, %0, 0; "
#if __CUDA_ARCH__ >= 900
      "@p red.global.add.v2.f32 [%1], {%2,%3};}"
#else
      "@p red.global.add.f32 [%1], %2; @p red.global.add.f32 [%1 + 4], %3;}"
#endif
      ::"r"(+wanted),
      "l"(global), "f"(pair.x), "f"(pair.y)
      : "memory");
}

// Starts a 16-byte copy from global to shared memory. Give it no cache hint: some versions of NVRTC
// then make an illegal instruction of it.
__device__ __forceinline__ void copy_async(int4* shared, const int4* global, bool wanted = true) {
  asm volatile(
      "{.reg .pred p; setp.ne.b32 p, %0, 0; @p cp.async.cg.shared.global [%1], [%2], 16;}" ::"r"(
          +wanted),
      "r"(shared_address(shared)), "l"(global)
      : "memory");
}

// Closes a group of this thread's copies. A group may be empty.
__device__ __forceinline__ void commit_copies() {
  asm volatile("cp.async.commit_group;" ::: "memory");
}

// Waits for all but this thread's newest kPending groups.
template <int kPending>
__device__ __forceinline__ void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

// Reads four matrices of 8 x 8 16-bit values from shared memory. Lane i points to row i % 8 of
// matrix i / 8. From each matrix, lane t of quad g gets values 2t and 2t + 1 of row g.
__device__ __forceinline__ int4 load_matrices(const void* row) {
  int4 pairs;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(pairs.x), "=r"(pairs.y), "=r"(pairs.z), "=r"(pairs.w)
               : "r"(shared_address(row))
               : "memory");
  return pairs;
}

// start + the dot product of four signed bytes.
__device__ __forceinline__ int dp4a(int a, int b, int start) {
  int sum;
  asm("dp4a.s32.s32 %0, %1, %2, %3;" : "=r"(sum) : "r"(a), "r"(b), "r"(start));
  return sum;
}

// start + the warp's 16 x 32 by 32 x 8 product of signed bytes.
__device__ __forceinline__ int4 mma_int8(int4 a, int b0, int b1, int4 start) {
  int4 d;
  asm("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, "
      "{%10,%11,%12,%13};"
      : "=r"(d.x), "=r"(d.y), "=r"(d.z), "=r"(d.w)
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1), "r"(start.x), "r"(start.y),
        "r"(start.z), "r"(start.w));
  return d;
}

// sum += the warp's 16 x 16 by 16 x 8 product of f16 values.
__device__ __forceinline__ void mma_f16(float4& sum, int4 a, int b0, int b1) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, "
      "{%0,%1,%2,%3};"
      : "+f"(sum.x), "+f"(sum.y), "+f"(sum.z), "+f"(sum.w)
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1));
}

// sum += the warp's 16 x 16 by 16 x 8 product of bf16 values.
__device__ __forceinline__ void mma_bf16(float4& sum, int4 a, int b0, int b1) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, "
      "{%0,%1,%2,%3};"
      : "+f"(sum.x), "+f"(sum.y), "+f"(sum.z), "+f"(sum.w)
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1));
}

// sum += the warp's 16 x 8 by 8 x 8 product of floats, each cut off after its leading 11 bits.
__device__ __forceinline__ void mma_tf32(float4& sum, float4 a, float b0, float b1) {
  asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, "
      "{%0,%1,%2,%3};"
      : "+f"(sum.x), "+f"(sum.y), "+f"(sum.z), "+f"(sum.w)
      : "r"(__float_as_uint(a.x)), "r"(__float_as_uint(a.y)), "r"(__float_as_uint(a.z)),
        "r"(__float_as_uint(a.w)), "r"(__float_as_uint(b0)), "r"(__float_as_uint(b1)));
}

// Both round to the nearest, ties to even.
__device__ __forceinline__ unsigned pack_f16(float first, float second) {
  unsigned pair;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
  return pair;
}

__device__ __forceinline__ unsigned pack_bf16(float first, float second) {
  unsigned pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
  return pair;
}

__device__ __forceinline__ float2 unpack_f16(unsigned pair) {
  float2 values;
  asm("{.reg .f16 low, high; mov.b32 {low, high}, %2; cvt.f32.f16 %0, low; cvt.f32.f16 %1, high;}"
      : "=f"(values.x), "=f"(values.y)
      : "r"(pair));
  return values;
}

__device__ __forceinline__ unsigned subtract_f16(unsigned a, unsigned b) {
  unsigned pair;
  asm("sub.rn.f16x2 %0, %1, %2;" : "=r"(pair) : "r"(a), "r"(b));
  return pair;
}

// 2^x to about 22 bits. Results below the normal range are zero.
__device__ __forceinline__ float fast_exp2(float x) {
  float power;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(x));
  return power;
}

// 1 / x and 1 / sqrt(x) to about 22 bits, without the branches of the exact forms.
__device__ __forceinline__ float fast_reciprocal(float x) {
  float reciprocal;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(reciprocal) : "f"(x));
  return reciprocal;
}

__device__ __forceinline__ float fast_rsqrt(float x) {
  float root;
  asm("rsqrt.approx.ftz.f32 %0, %1;" : "=f"(root) : "f"(x));
  return root;
}

// The greatest of the warp's values.
__device__ __forceinline__ unsigned warp_max_unsigned(unsigned value) {
  unsigned greatest;
  asm volatile("redux.sync.max.u32 %0, %1, 0xffffffff;" : "=r"(greatest) : "r"(value));
  return greatest;
}
