// The part of simd.h that is particular to AVX-512, which masks the loads and stores of a tail.
#ifndef TFBS_CPU_SIMD_AVX512_H_
#define TFBS_CPU_SIMD_AVX512_H_

#include <immintrin.h>

#include "cpu/simd/vectors.h"

namespace tfbs::cpu::TFBS_ISA {

constexpr int kRegisters = 32;
constexpr int kTileVectors = 2;

// The zero-masking forms cost nothing, and GCC 12 wrongly warns about the plain ones.
constexpr __mmask16 kAll = 0xFFFF;

TFBS_INLINE Vec Fma(Vec a, Vec b, Vec c) { return _mm512_fmadd_ps(a, b, c); }
TFBS_INLINE Vec Sqrt(Vec v) { return _mm512_maskz_sqrt_ps(kAll, v); }

TFBS_INLINE Bits Widen(Shorts v) { return Bits(_mm512_maskz_cvtepu16_epi32(kAll, __m256i(v))); }
TFBS_INLINE Bytes LowBytes(Bits v) { return Bytes(_mm512_maskz_cvtepi32_epi8(kAll, __m512i(v))); }
TFBS_INLINE Vec FromFloat16(Shorts v) { return _mm512_maskz_cvtph_ps(kAll, __m256i(v)); }
TFBS_INLINE Shorts ToFloat16(Vec v) {
  return Shorts(_mm512_maskz_cvtps_ph(kAll, v, _MM_FROUND_TO_NEAREST_INT));
}

#ifdef __AVX512BF16__
#define TFBS_HAS_PAIRS
TFBS_INLINE Shorts ToBFloat16(Vec v) { return Shorts(_mm512_cvtneps_pbh(v)); }
// Each lane of a and b holds two bfloat16, and both products are added to c.
TFBS_INLINE Vec DotPairs(Vec a, Vec b, Vec c) {
  return _mm512_dpbf16_ps(c, __m512bh(a), __m512bh(b));
}
#else
TFBS_INLINE Shorts ToBFloat16(Vec v) {
  return Shorts(_mm512_maskz_cvtepi32_epi16(kAll, __m512i(RoundToBFloat16(v))));
}
#endif

// Loads that give both lanes of each pair its even element, or its odd one. They need only a load
// port. GCC would load once and shuffle.
#define TFBS_HAS_DUPLICATING_LOADS
TFBS_INLINE Vec LoadEvenTwice(const float* from) {
  Vec v;
  asm("vmovsldup %1, %0" : "=v"(v) : "m"(*reinterpret_cast<const __m512_u*>(from)));
  return v;
}
TFBS_INLINE Vec LoadOddTwice(const float* from) {
  Vec v;
  asm("vmovshdup %1, %0" : "=v"(v) : "m"(*reinterpret_cast<const __m512_u*>(from)));
  return v;
}

TFBS_INLINE __mmask16 First(int count) { return (1u << count) - 1; }

TFBS_INLINE void Read(const void* from, int count, Vec& v) {
  v = _mm512_maskz_loadu_ps(First(count), from);
}
TFBS_INLINE void Read(const void* from, int count, Shorts& v) {
  v = Shorts(_mm256_maskz_loadu_epi16(First(count), from));
}
TFBS_INLINE void Write(void* to, int count, Vec v) { _mm512_mask_storeu_ps(to, First(count), v); }
TFBS_INLINE void Write(void* to, int count, Shorts v) {
  _mm256_mask_storeu_epi16(to, First(count), __m256i(v));
}
TFBS_INLINE void Write(void* to, int count, Bytes v) {
  _mm_mask_storeu_epi8(to, First(count), __m128i(v));
}

}  // namespace tfbs::cpu::TFBS_ISA

#endif  // TFBS_CPU_SIMD_AVX512_H_
