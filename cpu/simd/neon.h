// The part of simd.h that is particular to NEON on AArch64.
#ifndef TFBS_CPU_SIMD_NEON_H_
#define TFBS_CPU_SIMD_NEON_H_

#include <arm_neon.h>

#include "cpu/simd/copied_tails.h"

namespace tfbs::cpu::TFBS_ISA {

constexpr int kRegisters = 32;
constexpr int kTileVectors = 4;

TFBS_INLINE Vec Fma(Vec a, Vec b, Vec c) { return vfmaq_f32(c, a, b); }
TFBS_INLINE Vec Sqrt(Vec v) { return vsqrtq_f32(v); }

TFBS_INLINE Bits Widen(Shorts v) { return vmovl_u16(v); }
TFBS_INLINE Bytes LowBytes(Bits v) { return __builtin_convertvector(v, Bytes); }
TFBS_INLINE Vec FromFloat16(Shorts v) { return vcvt_f32_f16(vreinterpret_f16_u16(v)); }
TFBS_INLINE Shorts ToFloat16(Vec v) { return vreinterpret_u16_f16(vcvt_f16_f32(v)); }
TFBS_INLINE Shorts ToBFloat16(Vec v) { return vmovn_u32(RoundToBFloat16(v)); }

}  // namespace tfbs::cpu::TFBS_ISA

#endif  // TFBS_CPU_SIMD_NEON_H_
