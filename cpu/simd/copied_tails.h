// Partial vectors for instruction sets that cannot mask a load or a store.
#ifndef TFBS_CPU_SIMD_COPIED_TAILS_H_
#define TFBS_CPU_SIMD_COPIED_TAILS_H_

#include "cpu/simd/vectors.h"

namespace tfbs::cpu::TFBS_ISA {

template <class V>
__attribute__((noinline)) V ReadTail(const void* from, int count) {
  V v{};
  __builtin_memcpy(&v, from, count * sizeof v[0]);
  return v;
}

template <class V>
__attribute__((noinline)) void WriteTail(void* to, int count, V v) {
  __builtin_memcpy(to, &v, count * sizeof v[0]);
}

template <class V>
TFBS_INLINE void Read(const void* from, int count, V& v) {
  if (__builtin_expect(count == kLanes, 1)) {
    __builtin_memcpy(&v, from, sizeof v);
  } else {
    v = ReadTail<V>(from, count);
  }
}

template <class V>
TFBS_INLINE void Write(void* to, int count, V v) {
  if (__builtin_expect(count == kLanes, 1)) {
    __builtin_memcpy(to, &v, sizeof v);
  } else {
    WriteTail(to, count, v);
  }
}

}  // namespace tfbs::cpu::TFBS_ISA

#endif  // TFBS_CPU_SIMD_COPIED_TAILS_H_
