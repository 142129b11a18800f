// The narrow float formats, and rounding to them on chips that have no instruction for it.
#ifndef TFBS_CUDA_KERNELS_FORMATS_H_
#define TFBS_CUDA_KERNELS_FORMATS_H_

#include "core/types.h"

namespace tfbs::cuda {

struct Half {
  uint16_t bits;
};
struct BFloat16 {
  uint16_t bits;
};

// Drops the low `shift` bits, to nearest even.
TFBS_INLINE uint32_t RoundShift(uint32_t bits, int shift) {
  return (bits + (1u << (shift - 1)) - 1 + ((bits >> shift) & 1)) >> shift;
}

// From the bits of a float32.
TFBS_INLINE uint32_t RoundToBFloat16(uint32_t bits) {
  return (bits & 0x7FFFFFFF) > 0x7F800000 ? 0x7FFF : RoundShift(bits, 16);
}

// From the bits of a float32 to e4m3, saturating at 448.
TFBS_INLINE uint32_t RoundToFloat8(uint32_t bits) {
  const uint32_t sign = (bits >> 24) & 0x80, magnitude = bits & 0x7FFFFFFF;
  const int exponent = magnitude >> 23;
  if (magnitude > 0x7F800000) return 0x7F;
  if (magnitude >= 0x43E00000) return sign | 0x7E;
  if (exponent >= 121) return sign | (RoundShift(magnitude, 20) - (120 << 3));
  // Below 2^-6 the values are multiples of 2^-9.
  return exponent < 117 ? sign
                        : sign | RoundShift((magnitude & 0x7FFFFF) | 0x800000, 141 - exponent);
}

}  // namespace tfbs::cuda

#endif  // TFBS_CUDA_KERNELS_FORMATS_H_
