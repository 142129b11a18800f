// Applies the dropout mask of core/dropout.h to a vector at a time.
#ifndef TFBS_CPU_KERNELS_DROPOUT_H_
#define TFBS_CPU_KERNELS_DROPOUT_H_

#include "core/dropout.h"
#include "cpu/simd/simd.h"

namespace tfbs::cpu::TFBS_ISA {

class Dropper {
 public:
  explicit Dropper(const Dropout& dropout)
      : active_(dropout),
        key_(dropout ? DropoutKey(dropout) : 0),
        threshold_(dropout.threshold),
        scale_(dropout.scale) {}

  // Drops out the elements whose flat indices rise from `index`.
  Vec operator()(Vec v, int64_t index) const {
    if (TFBS_MOSTLY(!active_)) return v;
    const Bits lanes = Bits(Iota()), low = lanes + static_cast<uint32_t>(index);
    // A comparison gives -1 where it holds, here where `low` has wrapped.
    const Bits high = static_cast<uint32_t>(index >> 32) - Bits(low < lanes);
    return DropoutBits(key_, low, high) >= threshold_ ? v * scale_ : Vec{};
  }

 private:
  bool active_;
  uint64_t key_;
  uint32_t threshold_;
  float scale_;
};

}  // namespace tfbs::cpu::TFBS_ISA

#endif  // TFBS_CPU_KERNELS_DROPOUT_H_
