// Finds the largest magnitude in each part of each image. An int8 convolution derives the image's
// scale from those.
#include "cpu/kernels/build.h"
#include "cpu/kernels/patch_rows.h"

namespace tfbs::cpu::TFBS_ISA {

void ImagePeaks(const PanelJob& job, int64_t task, int) {
  const Patches& patches = job.patches;
  const int64_t channels = patches.window.channels;
  const int64_t positions = patches.window.geometry.Volume(&ConvAxis::input);
  const int64_t image = task / patches.parts, part = task % patches.parts;
  const int64_t begin = positions * part / patches.parts;
  const int64_t end = positions * (part + 1) / patches.parts;
  Vec peaks[2] = {};
  WithType(job.args.x.dtype, [&](auto type) {
    const auto* x = job.args.x.as<const decltype(type)>() + image * positions * channels;
    static_assert(kGroupSize % (2 * kLanes) == 0);
    for (int64_t i = begin * channels; i < end * channels; i += 2 * kLanes) {
      peaks[0] = LargerMagnitude(peaks[0], Abs(Load(x + i)));
      peaks[1] = LargerMagnitude(peaks[1], Abs(Load(x + i + kLanes)));
    }
  });
  patches.peaks[task] = Fold(LargerMagnitude(peaks[0], peaks[1]), LargerMagnitude);
}

}  // namespace tfbs::cpu::TFBS_ISA
