// Finds the range of the positions' peaks in each part of each image, where a position's peak is
// the largest magnitude among its channels. An int8 convolution derives its scales from those.
#include "cpu/kernels/build.h"
#include "cpu/kernels/patch_rows.h"

namespace tfbs::cpu::TFBS_ISA {
namespace {

template <class T>
TFBS_LOOP PeakRange RangeOfPositions(const T* x, int64_t positions, int64_t channels) {
  static_assert(kGroupSize % (2 * kLanes) == 0);
  const auto smaller = [](Vec a, Vec b) { return a < b ? a : b; };
  const Vec infinity = Splat(__builtin_inff());
  Vec least = infinity, most = {};
  for (int64_t first = 0; first < positions; first += kLanes) {
    Vec peaks[kLanes] = {};
    for (int lane = 0; lane < Lanes(positions - first); ++lane) {
      Vec even = {}, odd = {};
      for (int64_t i = 0; i < channels; i += 2 * kLanes, x += 2 * kLanes) {
        even = LargerMagnitude(even, Abs(Load(x)));
        odd = LargerMagnitude(odd, Abs(Load(x + kLanes)));
      }
      peaks[lane] = LargerMagnitude(even, odd);
    }
    const Vec each = FoldEach(peaks, LargerMagnitude);
    least = smaller(each > 0 ? each : infinity, least);
    most = LargerMagnitude(each, most);
  }
  return {Fold(least, smaller), Fold(most, LargerMagnitude)};
}

}  // namespace

void ImagePeaks(const ImagePeaksJob& job, int64_t task, int) {
  const int64_t image = task / job.parts, part = task % job.parts;
  const int64_t begin = job.positions * part / job.parts;
  const int64_t end = job.positions * (part + 1) / job.parts;
  job.ranges[task] = WithType(job.x.dtype, [&](auto type) {
    const auto* x = job.x.as<const decltype(type)>();
    return RangeOfPositions(x + (image * job.positions + begin) * job.channels, end - begin,
                            job.channels);
  });
}

}  // namespace tfbs::cpu::TFBS_ISA
