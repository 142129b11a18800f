// Hopper's wgmma, in which four warps multiply 64 rows together. Sums and register operands have
// the layout of mma.sync, 16 rows a warp.
#ifndef TFBS_CUDA_KERNELS_WARPGROUP_PTX_CUH_
#define TFBS_CUDA_KERNELS_WARPGROUP_PTX_CUH_

#include "cuda/kernels/ptx.cuh"

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
#define TFBS_WARPGROUP_ASM(...) asm volatile(__VA_ARGS__)
#else
#define TFBS_WARPGROUP_ASM(...)
#endif

namespace tfbs::cuda {

// Nothing else here may be used without it.
TFBS_DEVICE constexpr bool HasWarpgroupMma() {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  return true;
#else
  return false;
#endif
}

// Shows this thread's writes to shared memory to wgmma; a barrier must follow.
TFBS_DEVICE void PublishToWarpgroups() {
  TFBS_WARPGROUP_ASM("fence.proxy.async.shared::cta;" :: : "memory");
}

TFBS_DEVICE void BeginWarpgroupMmas() {
  TFBS_WARPGROUP_ASM("wgmma.fence.sync.aligned;" :: : "memory");
}

TFBS_DEVICE void CommitWarpgroupMmas() {
  TFBS_WARPGROUP_ASM("wgmma.commit_group.sync.aligned;" :: : "memory");
}

// Waits for all groups but the latest kPending.
template <int kPending>
TFBS_DEVICE void WaitForWarpgroupMmas() {
  TFBS_WARPGROUP_ASM("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// Keeps the compiler from moving work on these registers past a fence or a wait.
template <int kJ>
TFBS_DEVICE void Pin(float (&sums)[kJ][4]) {
#pragma unroll
  for (int n = 0; n < 4 * kJ; ++n) TFBS_WARPGROUP_ASM("" : "+f"(sums[n / 4][n % 4])::"memory");
}

template <int kJ>
TFBS_DEVICE void Pin(uint32_t (&words)[kJ][4]) {
#pragma unroll
  for (int n = 0; n < 4 * kJ; ++n) TFBS_WARPGROUP_ASM("" : "+r"(words[n / 4][n % 4])::"memory");
}

#define TFBS_SUMS4(j) "+f"(c[j][0]), "+f"(c[j][1]), "+f"(c[j][2]), "+f"(c[j][3])
#define TFBS_SUMS32(j)                                                                       \
  TFBS_SUMS4(j), TFBS_SUMS4(j + 1), TFBS_SUMS4(j + 2), TFBS_SUMS4(j + 3), TFBS_SUMS4(j + 4), \
      TFBS_SUMS4(j + 5), TFBS_SUMS4(j + 6), TFBS_SUMS4(j + 7)
#define TFBS_FIRST32                                                                           \
  "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17, %18, %19, " \
  "%20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define TFBS_SECOND32                                                                          \
  "%32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, %48, %49, " \
  "%50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define TFBS_WGMMA(n, type) "wgmma.mma_async.sync.aligned.m64n" #n "k16.f32." type "." type

// With two descriptors: c = a b^T, plus c if kAdds, for tiles that are contiguous along the depth.
// With a in registers: c += a b, for a tile b that is contiguous along its columns.
#define TFBS_DEFINE_WARPGROUP_MMAS(T, type)                                                        \
  template <bool kAdds>                                                                            \
  TFBS_DEVICE void WarpgroupMma(T, float (&c)[8][4], uint64_t a, uint64_t b) {                     \
    TFBS_WARPGROUP_ASM(                                                                            \
        TFBS_WGMMA(64, type) " {" TFBS_FIRST32                                                     \
                             "}, %32, %33, %34, 1, 1, 0, 0;" : TFBS_SUMS32(0) : "l"(a),            \
        "l"(b), "n"(int{kAdds}));                                                                  \
  }                                                                                                \
  TFBS_DEVICE void WarpgroupMma(T, float (&c)[8][4], const uint32_t (&a)[4], uint64_t b) {         \
    TFBS_WARPGROUP_ASM(                                                                            \
        TFBS_WGMMA(64,                                                                             \
                   type) " {" TFBS_FIRST32                                                         \
                         "}, {%32, %33, %34, %35}, %36, 1, 1, 1, 1;" : TFBS_SUMS32(0) : "r"(a[0]), \
        "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b));                                                  \
  }                                                                                                \
  TFBS_DEVICE void WarpgroupMma(T, float (&c)[16][4], const uint32_t (&a)[4], uint64_t b) {        \
    TFBS_WARPGROUP_ASM(                                                                            \
        TFBS_WGMMA(128, type) " {" TFBS_FIRST32 ", " TFBS_SECOND32                                 \
                              "}, {%64, %65, %66, %67}, %68, 1, 1, 1, 1;" : TFBS_SUMS32(0),        \
        TFBS_SUMS32(8) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b));                      \
  }

TFBS_DEFINE_WARPGROUP_MMAS(Half, "f16")
TFBS_DEFINE_WARPGROUP_MMAS(BFloat16, "bf16")

}  // namespace tfbs::cuda

#endif  // TFBS_CUDA_KERNELS_WARPGROUP_PTX_CUH_
