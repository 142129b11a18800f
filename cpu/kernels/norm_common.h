// What a norm and its gradient must compute alike.
#ifndef TFBS_CPU_KERNELS_NORM_COMMON_H_
#define TFBS_CPU_KERNELS_NORM_COMMON_H_

#include "cpu/kernels/sweep.h"

namespace tfbs::cpu::TFBS_ISA {

// Null if the array is absent.
template <class T, class Void>
TFBS_INLINE T* Optional(Array<Void> array) {
  return array ? array.template as<T>() : nullptr;
}

// Calls visit(T{}, U{}) with the element types of the data and of the total, which may be float32.
template <class Visit>
void WithNormTypes(DType data, DType total, Visit visit) {
  WithType(data, [&](auto type) { total == data ? visit(type, type) : visit(type, float{}); });
}

// A row's normalised value is (x - mean) * rstd + shift. The shift corrects for the rounding of the
// mean to float32, which matters once the mean is large beside the spread.
struct RowStatistics {
  template <class Row>
  auto Normalizer(Row row) const {
    return [m = row(mean), r = row(rstd), s = row(shift)](Vec x) { return Fma(x - m, r, s); };
  }

  PerRow mean, rstd, shift;
};

// For each row, the means of d and of d^2, where d is x or, with kCentred, x - centre. The
// uncentred sweep comes first, so it also prefetches the output.
template <bool kCentred, class Tile, class U, class T = U>
TFBS_LOOP void Moments(const Tile tile, const U* x, const PerRow* centre, PerRow (&moments)[2],
                       const T* output = nullptr) {
  tile.Reduce(moments, Plus{}, [&](auto row) {
    return [=, c = kCentred ? row(*centre) : Vec{}](auto at, Vec* sums) {
      const Vec d = kCentred ? at.Valid(at.Get(x) - c) : at.Get(x);
      if (!kCentred && TFBS_MOSTLY(output)) at.Reserve(output);
      sums[0] += d;
      sums[1] = Fma(d, d, sums[1]);
    };
  });
  for (int v = 0; v < tile.vectors(); ++v) {
    for (PerRow& moment : moments) moment[v] /= static_cast<float>(tile.width);
  }
}

TFBS_INLINE bool Any(Ints mask) { return Sum(mask ? Splat(1) : Vec{}) > 0; }

template <class At>
Vec Affine(At at, Vec normalised, const float* gain, const float* beta) {
  const Vec g = at.Parameter(gain);
  return beta ? Fma(normalised, g, at.Parameter(beta)) : normalised * g;
}

}  // namespace tfbs::cpu::TFBS_ISA

#endif  // TFBS_CPU_KERNELS_NORM_COMMON_H_
