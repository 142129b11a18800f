// What the CUDA compiler gives a kernel without any header.
#ifndef TFBS_TESTS_EMULATOR_SIMT_BUILTINS_H_
#define TFBS_TESTS_EMULATOR_SIMT_BUILTINS_H_

#include "tests/emulator/simt/instructions.h"

#define threadIdx (::simt::current.thread)
#define blockIdx (::simt::current.block)
#define blockDim (::simt::current.threads)
#define gridDim (::simt::current.blocks)
#define __device__
#define __forceinline__ inline
#define __noinline__
#define __align__(bytes) alignas(bytes)

#define SIMT_VECTORS(name, T)                                \
  struct alignas(8) name##2 { T x, y; };                     \
  struct alignas(16) name##4 { T x, y, z, w; };              \
  inline name##2 make_##name##2(T x, T y) { return {x, y}; } \
  inline name##4 make_##name##4(T x, T y, T z, T w) { return {x, y, z, w}; }
SIMT_VECTORS(float, float)
SIMT_VECTORS(int, int)
SIMT_VECTORS(uint, unsigned)
#undef SIMT_VECTORS

// Not <math.h>, which takes longer to compile than most kernels.
extern "C" {
float erff(float) noexcept;
float erfcf(float) noexcept;
float expf(float) noexcept;
float exp2f(float) noexcept;
float logf(float) noexcept;
float log2f(float) noexcept;
float sqrtf(float) noexcept;
float fabsf(float) noexcept;
float ceilf(float) noexcept;
float tanhf(float) noexcept;
float fmaxf(float, float) noexcept;
float fminf(float, float) noexcept;
float fmaf(float, float, float) noexcept;
}

template <class A, class B>
auto min(A a, B b) -> decltype(a + b) {
  return b < a ? b : a;
}
template <class A, class B>
auto max(A a, B b) -> decltype(a + b) {
  return b > a ? b : a;
}
inline float min(float a, float b) { return fminf(a, b); }
inline float max(float a, float b) { return fmaxf(a, b); }

inline float rsqrtf(float x) { return 1 / sqrtf(x); }
inline float __fdividef(float a, float b) { return fabsf(b) > 0x1p126f ? a * 0 : a / b; }
inline unsigned __float_as_uint(float x) { return simt::BitCast<unsigned>(x); }
inline float __uint_as_float(unsigned x) { return simt::BitCast<float>(x); }
inline int __float2int_rn(float x) {
  return x != x          ? 0
         : x >= 0x1p31f  ? INT32_MAX
         : x <= -0x1p31f ? INT32_MIN
                         : int(__builtin_rintf(x));
}
inline int __popc(unsigned x) { return __builtin_popcount(x); }
inline int __ffs(int x) { return __builtin_ffs(x); }
inline unsigned __umulhi(unsigned a, unsigned b) { return uint64_t{a} * b >> 32; }
template <class T>
T __ldg(const T* address) {
  return *address;
}

[[noreturn]] inline void __trap() { simt::Fault("trap"); }
inline void __syncthreads() { simt::Barrier(); }
inline void __syncwarp(unsigned mask = simt::kEveryLane) { simt::SyncWarp(mask); }
inline unsigned __ballot_sync(unsigned mask, bool vote) { return simt::Ballot(mask, vote); }
inline bool __any_sync(unsigned mask, bool vote) { return simt::Ballot(mask, vote) != 0; }
inline bool __all_sync(unsigned mask, bool vote) { return simt::Ballot(mask, !vote) == 0; }

template <class T>
T __shfl_sync(unsigned mask, T value, int lane) {
  uint64_t bits = 0;
  __builtin_memcpy(&bits, &value, sizeof(T));
  bits = simt::Shuffle(mask, bits, lane);
  __builtin_memcpy(&value, &bits, sizeof(T));
  return value;
}

template <class T>
T __shfl_xor_sync(unsigned mask, T value, int flip) {
  return __shfl_sync(mask, value, threadIdx.x ^ flip);
}

#endif  // TFBS_TESTS_EMULATOR_SIMT_BUILTINS_H_
