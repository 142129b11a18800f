// The vector types of the build that TFBS_ISA names, with TFBS_LANES float32 lanes.
#ifndef TFBS_CPU_SIMD_VECTORS_H_
#define TFBS_CPU_SIMD_VECTORS_H_

#include "core/types.h"

namespace tfbs::cpu::TFBS_ISA {

constexpr int kLanes = TFBS_LANES;

using Vec = float __attribute__((vector_size(4 * kLanes)));
using Bits = uint32_t __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));
using Shorts = uint16_t __attribute__((vector_size(2 * kLanes)));
using Bytes = uint8_t __attribute__((vector_size(kLanes)));

// Subtracting zero keeps every value, -0 included, so it compiles to a bare broadcast.
TFBS_INLINE Vec Splat(float value) { return value - Vec{}; }

// Gives every pair of lanes the same two 32-bit words.
TFBS_INLINE Vec SplatTwo(const void* from) {
  using Pairs = uint64_t __attribute__((vector_size(4 * kLanes)));
  uint64_t both;
  __builtin_memcpy(&both, from, sizeof both);
  return Vec(Pairs{} + both);
}

// The bfloat16 nearest to each lane, in its low half. Every NaN stays one.
TFBS_INLINE Bits RoundToBFloat16(Vec v) {
  const Bits bits = Bits(v);
  return (v == v ? bits + 0x7FFF + ((bits >> 16) & 1) : bits | 0x400000) >> 16;
}

}  // namespace tfbs::cpu::TFBS_ISA

#endif  // TFBS_CPU_SIMD_VECTORS_H_
