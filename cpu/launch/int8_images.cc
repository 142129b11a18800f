// Chooses the scales of an int8 convolution whose rows could be copied from quantised images.
//
// That is fastest, since each position is quantised once, but one scale must then serve a whole
// image. Where that would drown a quiet position, each window of the image gets its own scale.
#include <cmath>
#include <type_traits>

#include "cpu/launch/panel_kernels.h"

namespace tfbs::cpu {
namespace {

// The groups' multipliers keep all the bits of a peak down to a 255th of the largest. A position at
// this ratio loses one more.
constexpr float kMostPeakRatio = 512;
// In the place of the peak of an image for which one scale will not do.
constexpr float kNoSharedPeak = -1;

float SharedPeak(const PeakRange* ranges, int64_t count) {
  float least = INFINITY, most = 0;
  for (const PeakRange* range = ranges; range != ranges + count; ++range) {
    if (!std::isfinite(range->most)) return kNoSharedPeak;
    least = std::min(least, range->least), most = std::max(most, range->most);
  }
  return most / kMostPeakRatio <= least ? most : kNoSharedPeak;
}

// Gives `SharedPeak` of each image.
const float* FindPeaks(const PanelJob& job, Context& context) {
  const ImageWindow& window = job.patches.window;
  const int64_t images = window.geometry.batch;
  // As many as will multiply, so that each finds its part of the images in its cache.
  const int workers =
      context.Workers(static_cast<double>(job.args.rows) * CountWeights(job) / context.build.lanes);
  ImagePeaksJob search{job.args.x, window.geometry.Volume(&ConvAxis::input), window.channels,
                       CeilDiv(2 * workers, images), nullptr};
  search.ranges = context.workspace.Take<PeakRange>(images * search.parts);
  float* const peaks = context.workspace.Take<float>(images);
  context.RunInShares(context.build.ImagePeaks, search, images * search.parts, workers);
  for (int64_t image = 0; !context.sizing() && image < images; ++image) {
    peaks[image] = SharedPeak(search.ranges + image * search.parts, search.parts);
  }
  return peaks;
}

template <class Void>
void Skip(Array<Void>& array, int64_t elements) {
  using Byte = std::conditional_t<std::is_const_v<Void>, const char, char>;
  if (array) array.data = array.template as<Byte>() + elements * SizeOf(array.dtype);
}

PanelJob JobOfImage(PanelJob job, int64_t image, bool has_one_scale) {
  ImageWindow& window = job.patches.window;
  job.args.rows /= window.geometry.batch;
  window.geometry.batch = 1;
  Skip(job.args.x, image * window.geometry.Volume(&ConvAxis::input) * window.channels);
  const int64_t results = image * job.args.rows * job.outputs;
  Skip(job.residual, results), Skip(job.args.y, results), Skip(job.args.preactivation, results);
  job.patches.peaks = has_one_scale ? job.patches.peaks + image : nullptr;
  if (!has_one_scale) job.patches.gather = Patches::Gather::kElements;
  return job;
}

}  // namespace

void LaunchInt8Images(PanelJob job, Context& context) {
  const int64_t images = job.patches.window.geometry.batch;
  const float* const peaks = job.patches.peaks = FindPeaks(job, context);
  // Every launch takes its part of the workspace from the same start, just after the peaks.
  const auto launch = [&context, start = context](const PanelJob& part) {
    Context own = start;
    LaunchPanelProduct(part, own);
    context.workspace.Cover(own.workspace);
  };
  if (context.sizing()) {
    for (const auto& way : {job, JobOfImage(job, 0, true), JobOfImage(job, 0, false)}) launch(way);
  } else if (std::count(peaks, peaks + images, kNoSharedPeak) == 0) {
    launch(job);
  } else {
    for (int64_t i = 0; i < images; ++i) launch(JobOfImage(job, i, peaks[i] != kNoSharedPeak));
  }
}

}  // namespace tfbs::cpu
