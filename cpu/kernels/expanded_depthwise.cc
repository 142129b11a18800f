// A 1 x 1 convolution and the depthwise one after it, in float32. The expanded image between them
// is several times as large as x. So a task expands only the lines and channels that its own
// outputs read, and filters them while they are in the cache.
#include "cpu/kernels/build.h"
#include "cpu/kernels/image_parts.h"

namespace tfbs::cpu::TFBS_ISA {
namespace {

// The filters arrive while the expansion runs.
void FetchFilters(const ChannelwiseArgs& args, int64_t first_channel, int64_t end_channel) {
  for (int64_t tap = 0; tap < args.geometry.taps(); ++tap) {
    for (int64_t channel = first_channel; channel < end_channel; channel += kTileSide) {
      Prefetch(args.filters.data, (tap * args.channels + channel) * sizeof(float));
    }
  }
}

}  // namespace

void ExpandedDepthwise(const ExpandedDepthwiseJob& job, int64_t task, int worker) {
  const ChannelwiseArgs& args = job.depthwise.args;
  const ConvAxis &height = args.geometry.axes[1], &width = args.geometry.axes[2];
  const int64_t slice = task % job.slices, band = task / job.slices % job.bands;
  const int64_t image = task / job.slices / job.bands;

  const int64_t panels = CeilDiv(args.channels, kTileSide);
  const int64_t first_channel = panels * slice / job.slices * kTileSide;
  const int64_t end_channel = Min(panels * (slice + 1) / job.slices * kTileSide, args.channels);
  // The band's lines of outputs, and the lines of inputs that they read.
  const int64_t begin = height.output * band / job.bands,
                end = height.output * (band + 1) / job.bands;
  const int64_t top = Max<int64_t>(begin * height.stride - height.pad, 0);
  const int64_t bottom =
      Min<int64_t>((end - 1) * height.stride - height.pad + height.extent(), height.input);

  const auto input_position = [&](int64_t line) {
    return (image * height.input + line) * width.input;
  };
  const auto output_position = [&](int64_t line) {
    return (image * height.output + line) * width.output;
  };
  const ImagePart expanded{job.expanded.of(worker), input_position(top), first_channel,
                           end_channel - first_channel};
  // The band may read only padding, or the image may have no width.
  const int64_t end_position = input_position(bottom);
  if (expanded.first_position < end_position) {
    FetchFilters(args, first_channel, end_channel);
    const LaterResults later{args.y.as<float>() + output_position(begin) * args.channels,
                             (end - begin) * width.output, args.channels};
    if (job.is_shallow) {
      ShallowExpansionInto(job.expansion.panels, expanded, end_position, later);
    } else {
      DirectProductInto(job.expansion, expanded, end_position, worker);
    }
  }
  DepthwiseLinesFrom(job.depthwise, expanded, output_position(begin), output_position(end), worker);
}

}  // namespace tfbs::cpu::TFBS_ISA
