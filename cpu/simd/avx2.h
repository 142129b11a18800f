// The part of simd.h that is particular to AVX2 with FMA and F16C.
#ifndef TFBS_CPU_SIMD_AVX2_H_
#define TFBS_CPU_SIMD_AVX2_H_

#include <immintrin.h>

#include "cpu/simd/copied_tails.h"

namespace tfbs::cpu::TFBS_ISA {

constexpr int kRegisters = 16;
constexpr int kTileVectors = 3;

TFBS_INLINE Vec Fma(Vec a, Vec b, Vec c) { return _mm256_fmadd_ps(a, b, c); }
TFBS_INLINE Vec Sqrt(Vec v) { return _mm256_sqrt_ps(v); }

// Every lane must fit 16 bits.
TFBS_INLINE __m128i Narrow(Bits v) {
  return _mm_packus_epi32(_mm256_castsi256_si128(__m256i(v)),
                          _mm256_extracti128_si256(__m256i(v), 1));
}

TFBS_INLINE Bits Widen(Shorts v) { return Bits(_mm256_cvtepu16_epi32(__m128i(v))); }
TFBS_INLINE Bytes LowBytes(Bits v) {
  const __m128i shorts = Narrow(v & 0xFF);
  return Bytes(_mm_cvtsi128_si64(_mm_packus_epi16(shorts, shorts)));
}
TFBS_INLINE Vec FromFloat16(Shorts v) { return _mm256_cvtph_ps(__m128i(v)); }
TFBS_INLINE Shorts ToFloat16(Vec v) {
  return Shorts(_mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT));
}
TFBS_INLINE Shorts ToBFloat16(Vec v) { return Shorts(Narrow(RoundToBFloat16(v))); }

TFBS_INLINE void Read(const void* from, int count, Vec& v) {
  v = _mm256_maskload_ps(static_cast<const float*>(from),
                         __m256i(Ints{0, 1, 2, 3, 4, 5, 6, 7} < count));
}

}  // namespace tfbs::cpu::TFBS_ISA

#endif  // TFBS_CPU_SIMD_AVX2_H_
