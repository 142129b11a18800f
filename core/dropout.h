// The dropout mask: a hash of the seed and the element's index, the same on every back end.
#ifndef TFBS_CORE_DROPOUT_H_
#define TFBS_CORE_DROPOUT_H_

#include "core/types.h"

namespace tfbs {

struct Dropout {
  uint32_t threshold = 0;  // ceil(rate * 2^32); an element is kept if its bits are no less
  float scale = 1;         // 1 / (1 - rate)
  Input seed;              // int64[2]; absent when there is no dropout

  TFBS_INLINE explicit operator bool() const { return static_cast<bool>(seed); }
};

TFBS_INLINE uint64_t Mix64(uint64_t x) {
  x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9u;
  x = (x ^ (x >> 27)) * 0x94D049BB133111EBu;
  return x ^ (x >> 31);
}

TFBS_INLINE uint64_t DropoutKey(const Dropout& dropout) {
  const uint64_t* seed = dropout.seed.as<const uint64_t>();
  return Mix64(Mix64(seed[0] + 0x9E3779B97F4A7C15u) + seed[1]);
}

// U is uint32_t or a vector of it.
template <class U>
TFBS_INLINE U Mix32(U x) {
  x = (x ^ (x >> 16)) * 0x7FEB352Du;
  x = (x ^ (x >> 15)) * 0x846CA68Bu;
  return x ^ (x >> 16);
}

// The random bits of the element whose flat index has these two halves.
template <class U>
TFBS_INLINE U DropoutBits(uint64_t key, U low, U high) {
  const U first = Mix32<U>(low ^ static_cast<uint32_t>(key));
  return Mix32<U>(first + ((high * 0x9E3779B9u) ^ static_cast<uint32_t>(key >> 32)));
}

}  // namespace tfbs

#endif  // TFBS_CORE_DROPOUT_H_
