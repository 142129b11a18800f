// Cuts depthwise convolution and pooling into tasks, and chooses their kernel.
#include "cpu/launch/launchers.h"
#include "cpu/launch/window.h"

namespace tfbs::cpu {
namespace {

// A scale and an offset for each of a few channels, as of an image's colours, would leave most of a
// vector idle. So this many positions count as one.
constexpr int64_t kJoinedPositions = 16;

bool ScalesFewChannels(const ChannelwiseArgs& args, int64_t positions) {
  return args.filters.dtype == DType::kFloat32 && args.geometry.IsPointwise() &&
         args.channels < kJoinedPositions && positions >= kJoinedPositions &&
         positions <= ConvGeometry::kMaxExtent;
}

// A parameter of each channel, repeated for the joined positions.
Input Repeated(Input parameter, int64_t channels, Context& context) {
  if (!parameter) return {};
  float* const all = context.workspace.Take<float>(kJoinedPositions * channels);
  for (int64_t i = 0; !context.sizing() && i < kJoinedPositions; ++i) {
    std::copy_n(parameter.as<const float>(), channels, all + i * channels);
  }
  return {all, DType::kFloat32};
}

void LaunchJoined(const ChannelwiseArgs& args, int64_t positions, Context& context) {
  const auto on_one_line = [&](int32_t length) {
    ChannelwiseArgs part = args;
    part.geometry = {1, {{}, {}, {length, length}}};
    return part;
  };
  ChannelwiseArgs joined = on_one_line(positions / kJoinedPositions);
  joined.channels *= kJoinedPositions;
  joined.filters = Repeated(args.filters, args.channels, context);
  joined.bias = Repeated(args.bias, args.channels, context);
  joined.slopes = Repeated(args.slopes, args.channels, context);
  Launch(joined, context);

  ChannelwiseArgs rest = on_one_line(positions % kJoinedPositions);
  if (!context.sizing()) {
    const int64_t done = positions / kJoinedPositions * joined.channels;
    rest.x.data = args.x.as<const float>() + done;
    rest.y.data = args.y.as<float>() + done;
  }
  Launch(rest, context);
}

}  // namespace

void Launch(const ChannelwiseArgs& args, Context& context) {
  constexpr int kPositions = ChannelwiseJob::kPositions;
  const ConvGeometry& geometry = args.geometry;
  const int64_t positions = geometry.batch * geometry.Volume(&ConvAxis::output);
  if (positions == 0 || args.channels == 0) return;
  if (ScalesFewChannels(args, positions)) return LaunchJoined(args, positions, context);
  const int workers =
      context.Workers((geometry.taps() + 8.0) * positions * args.channels / context.build.lanes);
  ChannelwiseJob job{};
  job.args = args;
  if (args.reduction == Reduction::kImageMean) {
    const int64_t parts = CeilDiv(args.channels, ChannelwiseJob::kMeanChannels);
    return context.Run(context.build.ImageMean, job, geometry.batch * parts, workers);
  }
  job.window = TakeWindow(geometry, args.channels, context);
  job.positions = positions;
  job.slides = SuitsSliding(args, args.channels, context.build);
  // Tasks of whole lines, unless those are long and the kernel can take a part of one.
  const int64_t line = geometry.axes[2].output,
                share = CeilDiv(positions, kTasksPerWorker * workers);
  const bool by_lines = job.slides || (SuitsLines(args) && line <= 4 * share);
  job.task_positions = RoundUp(share, by_lines ? line : kPositions);
  job.zeros = context.TakeZeros(args.channels);
  job.sources = context.TakeScratch<const void*>(workers, geometry.taps() * kPositions);
  context.RunInShares(SuitsLines(args) ? context.build.DepthwiseLines : context.build.Channelwise,
                      job, CeilDiv(positions, job.task_positions), workers);
}

}  // namespace tfbs::cpu
