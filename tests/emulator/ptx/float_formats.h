// The narrow floats that tensor cores read, as float32.
#ifndef TFBS_TESTS_EMULATOR_PTX_FLOAT_FORMATS_H_
#define TFBS_TESTS_EMULATOR_PTX_FLOAT_FORMATS_H_

#include "tests/emulator/ptx/lanes.h"

namespace ptx {

// Written without branches, so that loops over it can be vectorised.
inline float FromHalf(uint16_t bits) {
  const uint32_t sign = uint32_t{bits} >> 15 << 31, magnitude = bits & 0x7FFF;
  const uint32_t is_denormal = -uint32_t{magnitude < 0x400};
  const uint32_t is_special = -uint32_t{magnitude >= 0x7C00};
  const uint32_t normal = (magnitude << 13) + ((127 - 15) << 23);
  const uint32_t denormal = BitCast<uint32_t>(static_cast<int32_t>(magnitude) * 0x1p-24f);
  return BitCast<float>(sign | (denormal & is_denormal) | (normal & ~is_denormal) |
                        (0x7F800000 & is_special));
}

inline float FromBFloat16(uint16_t bits) { return BitCast<float>(uint32_t{bits} << 16); }

// A tensor core ignores the low 13 bits.
inline float FromTf32(uint32_t bits) { return BitCast<float>(bits & 0xFFFFE000); }

}  // namespace ptx

#endif  // TFBS_TESTS_EMULATOR_PTX_FLOAT_FORMATS_H_
