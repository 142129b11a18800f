// Cuts depthwise convolution and pooling into tasks, and chooses their kernel.
#include "cpu/launch/launchers.h"
#include "cpu/launch/window.h"

namespace tfbs::cpu {

void Launch(const ChannelwiseArgs& args, Context& context) {
  constexpr int kPositions = ChannelwiseJob::kPositions;
  const ConvGeometry& geometry = args.geometry;
  const int64_t positions = geometry.batch * geometry.Volume(&ConvAxis::output);
  if (positions == 0 || args.channels == 0) return;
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
  // Tasks of whole lines, unless those are long.
  const int64_t line = geometry.axes[2].output,
                share = CeilDiv(positions, kTasksPerWorker * workers);
  job.task_positions = RoundUp(share, SuitsLines(args) && line <= 4 * share ? line : kPositions);
  job.zeros = context.TakeZeros(args.channels);
  job.sources = context.TakeScratch<const void*>(workers, geometry.taps() * kPositions);
  context.RunInShares(SuitsLines(args) ? context.build.DepthwiseLines : context.build.Channelwise,
                      job, CeilDiv(positions, job.task_positions), workers);
}

}  // namespace tfbs::cpu
