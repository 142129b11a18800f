// For any processor: the compiler's vector extensions alone.
#ifndef TFBS_CPU_SIMD_GENERIC_H_
#define TFBS_CPU_SIMD_GENERIC_H_

#include "cpu/simd/copied_tails.h"

namespace tfbs::cpu::TFBS_ISA {

constexpr int kRegisters = 16;
constexpr int kTileVectors = 2;

TFBS_INLINE Vec Fma(Vec a, Vec b, Vec c) { return a * b + c; }
TFBS_INLINE Vec Sqrt(Vec v) {
  for (int i = 0; i < kLanes; ++i) v[i] = __builtin_sqrtf(v[i]);
  return v;
}

TFBS_INLINE Bits Widen(Shorts v) { return __builtin_convertvector(v, Bits); }
TFBS_INLINE Bytes LowBytes(Bits v) { return __builtin_convertvector(v, Bytes); }
TFBS_INLINE Shorts ToBFloat16(Vec v) { return __builtin_convertvector(RoundToBFloat16(v), Shorts); }

constexpr uint32_t kFloat16Rebias = (127 - 15) << 23;

// Neither conversion makes a float32 subnormal, which TensorFlow's threads would flush to zero.
inline __attribute__((noinline)) Vec FromFloat16(Shorts v) {
  const Bits bits = Widen(v), magnitude = bits & 0x7FFF;
  const Bits normal = (magnitude << 13) + kFloat16Rebias;
  const Bits subnormal = Bits(__builtin_convertvector(Ints(magnitude), Vec) * 0x1p-24f);
  const Bits finite = Ints(magnitude) < 0x400 ? subnormal : normal;
  return Vec((Ints(magnitude) < 0x7C00 ? finite : normal + kFloat16Rebias) | (bits >> 15 << 31));
}

inline __attribute__((noinline)) Shorts ToFloat16(Vec v) {
  const Bits bits = Bits(v) & 0x7FFFFFFF;
  const Vec magnitude = Vec(bits);
  const Bits normal = (bits - kFloat16Rebias + 0xFFF + ((bits >> 13) & 1)) >> 13;
  // Beside 0.5, float32 has the spacing of the float16 subnormals.
  const Bits subnormal = Bits(magnitude + 0.5f) & 0x7FF;
  const Bits finite = magnitude < 0x1p-14f ? subnormal : normal;
  const Bits special = v == v ? Bits{} + 0x7C00 : Bits{} + 0x7E00;
  const Bits sign = Bits(v) >> 31 << 15;
  return __builtin_convertvector((magnitude < 65536.0f ? finite : special) | sign, Shorts);
}

}  // namespace tfbs::cpu::TFBS_ISA

#endif  // TFBS_CPU_SIMD_GENERIC_H_
