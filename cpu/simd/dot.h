// Integer dot products within each 32-bit lane. Sums wrap round, so they are exact if the result
// fits. With TFBS_PLAIN_DOT they are plain code, by which tests run another processor's kernels.
#ifndef TFBS_CPU_SIMD_DOT_H_
#define TFBS_CPU_SIMD_DOT_H_

#include "cpu/simd/simd.h"

#ifdef __ARM_NEON
#include <arm_neon.h>
#endif

namespace tfbs::cpu::TFBS_ISA {

// The signed field of `size` bits that starts at bit `first` of each lane.
TFBS_INLINE Bits Field(Bits v, int first, int size) {
  return Bits(Ints(v << (32 - size - first)) >> (32 - size));
}

// Adds to each lane of `sum` the dot product of the two int16 in x's lane and the two in w's. The
// asm keeps the compiler from regrouping a long sum, which would spill registers.
TFBS_INLINE Bits Dot2(Bits x, Bits w, Bits sum) {
#if defined(__AVX2__) && !defined(TFBS_PLAIN_DOT)
  Bits product;
  asm("vpmaddwd %3, %2, %1\n\tvpaddd %1, %0, %0" : "+v"(sum), "=&v"(product) : "v"(x), "v"(w));
  return sum;
#else
  return sum + Field(x, 0, 16) * Field(w, 0, 16) + Field(x, 16, 16) * Field(w, 16, 16);
#endif
}

// Multiplies two words of x's signed bytes by the unsigned bytes of w, for int8_quads.h. The four
// products of bytes 0 and 1 of both words add up to one int16, which is multiplied by the low half
// of `multipliers`. Bytes 2 and 3 make another, for the high half.
template <int kVectors>
TFBS_INLINE void DotQuads(const uint32_t* x, const uint32_t* multipliers,
                          const Bits (&w)[2][kVectors], Bits (&sums)[kVectors]) {
#if defined(TFBS_PLAIN_DOT)
  for (int v = 0; v < kVectors; ++v) {
    Bits halves[2] = {};
    for (int b = 0; b < 8; ++b) {
      halves[b % 4 / 2] +=
          Field(Bits{} + x[b / 4], b % 4 * 8, 8) * (w[b / 4][v] >> b % 4 * 8 & 0xFF);
    }
    sums[v] = Dot2((halves[0] & 0xFFFF) | halves[1] << 16, Bits{} + *multipliers, sums[v]);
  }
#else
  Bits a = Bits{} + x[0], b = Bits{} + x[1];
  if constexpr (kVectors == 1) {
    asm("vpmaddubsw %0, %2, %0\n\tvpmaddubsw %1, %3, %1\n\tvpaddw %1, %0, %0"
        : "+&v"(a), "+&v"(b)
        : "v"(w[0][0]), "v"(w[1][0]));
    sums[0] = Dot2(a, Bits{} + *multipliers, sums[0]);
  } else {
    // In one piece, since it takes every register.
    Bits c, d;
    asm("vpmaddubsw %[a], %[w00], %[c]\n\t"
        "vpmaddubsw %[b], %[w10], %[d]\n\t"
        "vpmaddubsw %[a], %[w01], %[a]\n\t"
        "vpmaddubsw %[b], %[w11], %[b]\n\t"
        "vpaddw %[d], %[c], %[c]\n\t"
        "vpaddw %[b], %[a], %[a]\n\t"
        "vpbroadcastd %[m], %[d]\n\t"
        "vpmaddwd %[d], %[c], %[c]\n\t"
        "vpmaddwd %[d], %[a], %[a]\n\t"
        "vpaddd %[c], %[s0], %[s0]\n\t"
        "vpaddd %[a], %[s1], %[s1]"
        : [s0] "+&v"(sums[0]), [s1] "+&v"(sums[1]), [a] "+&v"(a), [b] "+&v"(b), [c] "=&v"(c),
          [d] "=&v"(d)
        : [w00] "v"(w[0][0]), [w10] "v"(w[1][0]), [w01] "v"(w[0][1]), [w11] "v"(w[1][1]),
          [m] "m"(*multipliers));
  }
#endif
}

// Dot4 adds to each lane of `sum` the dot product of x's four signed bytes and w's four unsigned
// ones. Where the processor multiplies only signed bytes, kDot4Offset is first taken from each of
// w's.
#if defined(TFBS_PLAIN_VNNI) || defined(__AVX512VNNI__) || defined(__AVXVNNI__)
#define TFBS_HAS_DOT4
constexpr int kDot4Offset = 0;

TFBS_INLINE Bits Dot4(Bits x, Bits w, Bits sum) {
#if defined(TFBS_PLAIN_VNNI)
  for (int first = 0; first < 32; first += 8) sum += Field(x, first, 8) * (w >> first & 0xFF);
  return sum;
#elif defined(__AVX512VNNI__)
  return Bits(_mm512_dpbusd_epi32(__m512i(sum), __m512i(w), __m512i(x)));
#else
  return Bits(_mm256_dpbusd_avx_epi32(__m256i(sum), __m256i(w), __m256i(x)));
#endif
}

#elif defined(__ARM_NEON) && TFBS_LANES == 4
#define TFBS_HAS_DOT4
constexpr int kDot4Offset = 128;

TFBS_INLINE Bits Dot4(Bits x, Bits w, Bits sum) {
  const int8x16_t a = vreinterpretq_s8_u32(x), b = vreinterpretq_s8_u32(w ^ 0x80808080);
#ifdef __ARM_FEATURE_DOTPROD
  return Bits(vdotq_s32(Ints(sum), a, b));
#else
  // Two products of -128 would not fit an int16, so each is widened before it is added.
  const int16x8_t low = vmull_s8(vget_low_s8(a), vget_low_s8(b));
  return sum + Bits(vpaddq_s32(vpaddlq_s16(low), vpaddlq_s16(vmull_high_s8(a, b))));
#endif
}
#endif

}  // namespace tfbs::cpu::TFBS_ISA

#endif  // TFBS_CPU_SIMD_DOT_H_
