// Per-feature parameters on their way into a sweep, and their gradients on the way out.
#include "cpu/kernels/build.h"
#include "cpu/simd/simd.h"

namespace tfbs::cpu::TFBS_ISA {

void StageParameter(const StageParameterJob& job, int64_t, int) {
  for (int64_t i = 0; i < job.size; i += kLanes) {
    const int count = Lanes(job.size - i);
    Vec v = (job.from ? Load(job.from, i, count) : Splat(1)) + job.offset;
    if (job.invert) v = 1.0f / v;
    Store(job.to + i, v, count);
  }
}

void SumPartials(const Partials& partials, int64_t task, int) {
  const int64_t first = task * Partials::kTaskFeatures;
  const int64_t size = Min(Partials::kTaskFeatures, partials.features - first);
  for (int k = 0; k < Partials::kMaxSums; ++k) {
    if (!partials.results[k]) continue;
    Vec totals[Partials::kTaskFeatures / kLanes] = {};
    for (int64_t row = 0; row < partials.rows; ++row) {
      const float* sums = partials.sums[k] + row * partials.stride + first;
      ForVectors(size, [&](int64_t i, auto n) { totals[i / kLanes] += Load(sums + i, n); });
    }
    for (int64_t i = 0; i < size; i += kLanes) {
      Store(partials.results[k], first + i, totals[i / kLanes], Lanes(size - i));
    }
  }
}

}  // namespace tfbs::cpu::TFBS_ISA
