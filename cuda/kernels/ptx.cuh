// All the inline PTX, but for Hopper's warpgroup instructions.
#ifndef TFBS_CUDA_KERNELS_PTX_CUH_
#define TFBS_CUDA_KERNELS_PTX_CUH_

#include "cuda/kernels/parameters.h"

#define TFBS_DEVICE __device__ __forceinline__

// Defines a kernel from a line of a catalog; the rest of the line is the function that it calls.
// A kernel that the launcher never picks for this target gets no body, which saves build time.
#define TFBS_DEFINE_KERNEL(name, Parameters, max_threads, min_blocks, ...) \
  extern "C" __global__ void __launch_bounds__(max_threads, min_blocks)    \
      name(const __grid_constant__ Parameters parameters) {                \
    constexpr bool kRuns = RunsOn(#name, __CUDA_ARCH__ / 10);              \
    kRuns ? __VA_ARGS__(parameters) : __trap();                            \
  }

namespace tfbs::cuda {

// All shared memory is dynamic.
TFBS_DEVICE char* SharedMemory() {
  extern __shared__ __align__(1024) char shared_memory[];
  return shared_memory;
}

TFBS_DEVICE uint32_t SharedAddress(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

TFBS_DEVICE float HalfToFloat(uint16_t bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

// Two values rounded to nearest even, `low` in the low half.
TFBS_DEVICE uint32_t PackPair(Half, float low, float high) {
  uint32_t pair;
#if __CUDA_ARCH__ >= 800
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
#else
  asm("{.reg .f16 l, h; cvt.rn.f16.f32 h, %1; cvt.rn.f16.f32 l, %2; mov.b32 %0, {l, h};}"
      : "=r"(pair)
      : "f"(high), "f"(low));
#endif
  return pair;
}

TFBS_DEVICE uint32_t PackPair(BFloat16, float low, float high) {
#if __CUDA_ARCH__ >= 800
  uint32_t pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
#else
  return RoundToBFloat16(__float_as_uint(low)) | RoundToBFloat16(__float_as_uint(high)) << 16;
#endif
}

// Two saturated e4m3 values, `low` in the low byte.
TFBS_DEVICE uint32_t PackFloat8Pair(float low, float high) {
#if __CUDA_ARCH__ >= 890
  uint16_t pair;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
  return pair;
#else
  return RoundToFloat8(__float_as_uint(low)) | RoundToFloat8(__float_as_uint(high)) << 8;
#endif
}

// 2^x to about 2 ulp; denormal results are zero.
TFBS_DEVICE float Exp2(float x) {
  float y;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

// In some loops the compiler would split a plain assignment into a store for each word.
TFBS_DEVICE void StoreGlobal(uint4* address, uint4 value) {
  asm volatile("st.global.v4.b32 [%0], {%1, %2, %3, %4};" ::"l"(address), "r"(value.x),
               "r"(value.y), "r"(value.z), "r"(value.w));
}

TFBS_DEVICE void StoreGlobal(uint2* address, uint2 value) {
  asm volatile("st.global.v2.b32 [%0], {%1, %2};" ::"l"(address), "r"(value.x), "r"(value.y));
}

// Asks for a line to be brought into L2; it needs no register to land in.
TFBS_DEVICE void Prefetch(const void* global) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(global));
}

// Starts copying 16 aligned bytes. If not `valid`, it writes zeros and does not read. kReused
// keeps them in L1 as well.
template <bool kReused = false>
TFBS_DEVICE void CopyAsync(void* shared, const void* global, bool valid) {
#if __CUDA_ARCH__ >= 800
  if constexpr (kReused) {
    asm volatile("cp.async.ca.shared.global [%0], [%1], 16, %2;" ::"r"(SharedAddress(shared)),
                 "l"(global), "r"(valid ? 16 : 0)
                 : "memory");
  } else {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(SharedAddress(shared)),
                 "l"(global), "r"(valid ? 16 : 0)
                 : "memory");
  }
#else
  *static_cast<uint4*>(shared) = valid ? *static_cast<const uint4*>(global) : uint4{};
#endif
}

// Closes this thread's current group of copies, which may be empty.
TFBS_DEVICE void CommitCopies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.commit_group;" ::: "memory");
#endif
}

// Waits for all of this thread's groups but the latest kPending.
template <int kPending>
TFBS_DEVICE void WaitForCopies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
#endif
}

// ldmatrix.x4: lanes 8i to 8i + 7 give the 16-byte rows of matrix i.
template <bool kTranspose>
TFBS_DEVICE void LoadMatrices(uint32_t (&r)[4], const void* row) {
  if constexpr (kTranspose) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3])
                 : "r"(SharedAddress(row))
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3])
                 : "r"(SharedAddress(row))
                 : "memory");
  }
}

#if __CUDA_ARCH__ >= 800
#define TFBS_MMA(shape_and_types)                                        \
  asm("mma.sync.aligned." shape_and_types                                \
      " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                   \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
#else
#define TFBS_MMA(shape_and_types) __trap()  // the launcher picks the FMA kernels instead
#endif

// c += a b, as m16n8k16.
TFBS_DEVICE void Mma(Half, float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
#if __CUDA_ARCH__ >= 800
  TFBS_MMA("m16n8k16.row.col.f32.f16.f16.f32");
#else
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32"
        " {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
        : "r"(a[2 * half]), "r"(a[2 * half + 1]), "r"(half ? b1 : b0));
  }
#endif
}

TFBS_DEVICE void Mma(BFloat16, float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  TFBS_MMA("m16n8k16.row.col.f32.bf16.bf16.f32");
}

// c += a b, as m16n8k8 in TF32, which ignores the low 13 bits of each operand.
TFBS_DEVICE void Mma(float, float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  TFBS_MMA("m16n8k8.row.col.f32.tf32.tf32.f32");
}

#undef TFBS_MMA

// c += a b, as m16n8k16 in int8.
TFBS_DEVICE void MmaInt8(int (&c)[4], uint32_t a0, uint32_t a1, uint32_t b) {
#if __CUDA_ARCH__ >= 800
  asm("mma.sync.aligned.m16n8k16.row.col.s32.s8.s8.s32"
      " {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
      : "+r"(c[0]), "+r"(c[1]), "+r"(c[2]), "+r"(c[3])
      : "r"(a0), "r"(a1), "r"(b));
#else
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    asm("mma.sync.aligned.m8n8k16.row.col.s32.s8.s8.s32 {%0, %1}, {%2}, {%3}, {%0, %1};"
        : "+r"(c[2 * half]), "+r"(c[2 * half + 1])
        : "r"(half ? a1 : a0), "r"(b));
  }
#endif
}

// The bits of a float32, rounded to TF32. From sm_90 on, ties to even take one instruction.
TFBS_DEVICE uint32_t RoundToTf32(uint32_t bits) {
#if __CUDA_ARCH__ >= 900
  asm("cvt.rn.tf32.f32 %0, %1;" : "=r"(bits) : "f"(__uint_as_float(bits)));
#elif __CUDA_ARCH__ >= 800
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(__uint_as_float(bits)));
#endif
  return bits;
}

}  // namespace tfbs::cuda

#endif  // TFBS_CUDA_KERNELS_PTX_CUH_
