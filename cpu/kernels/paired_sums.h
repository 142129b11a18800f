// The sums of a float microkernel whose panel is a single vector, and is joined with no other.
//
// A broadcast of x for each product would be bound by the loads. So two neighbouring inputs are
// broadcast together, and meet their two vectors of weights, interleaved. Each output then has two
// lanes, one for its even inputs and one for its odd inputs, which are added at the end.
#ifndef TFBS_CPU_KERNELS_PAIRED_SUMS_H_
#define TFBS_CPU_KERNELS_PAIRED_SUMS_H_

#include "cpu/simd/simd.h"

namespace tfbs::cpu::TFBS_ISA {

template <int kRows>
class PairedSums {
 public:
  // Adds the products of two inputs. `first` and `second` are their weights, and row `row` has the
  // inputs themselves at two_inputs(row).
  template <class TwoInputs>
  TFBS_INLINE void Add(Vec first, Vec second, TwoInputs two_inputs) {
    const Vec low = Shuffle<Interleaved<0>>(first, second, LaneIndices{});
    const Vec high = Shuffle<Interleaved<2>>(first, second, LaneIndices{});
#pragma GCC unroll 12
    for (int row = 0; row < kRows; ++row) {
      const Vec two = SplatTwo(two_inputs(row));
      low_[row] = Fma(two, low, low_[row]);
      high_[row] = Fma(two, high, high_[row]);
    }
  }

  // A row's sums, with one lane for each output.
  TFBS_INLINE Vec Total(int row) const {
    return Shuffle<Deinterleaved<0>>(low_[row], high_[row], LaneIndices{}) +
           Shuffle<Deinterleaved<1>>(low_[row], high_[row], LaneIndices{});
  }

 private:
  // Both shuffles stay within each four lanes, so they need no register of indices.
  // Of each four lanes, this takes the two from kFirst on: a[0], b[0], a[1], b[1].
  template <int kFirst>
  struct Interleaved {
    static constexpr int From(int i) { return i % 2 * kLanes + i / 4 * 4 + kFirst + i % 4 / 2; }
  };
  // Of each four lanes, this takes every second one from kFirst on: a[0], a[2], b[0], b[2].
  template <int kFirst>
  struct Deinterleaved {
    static constexpr int From(int i) { return i % 4 / 2 * kLanes + i / 4 * 4 + kFirst + i % 2 * 2; }
  };

  // Of each four outputs, `low_` has the first two and `high_` the last two.
  Vec low_[kRows] = {}, high_[kRows] = {};
};

}  // namespace tfbs::cpu::TFBS_ISA

#endif  // TFBS_CPU_KERNELS_PAIRED_SUMS_H_
