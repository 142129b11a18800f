// Cuts a 1 x 1 convolution and the depthwise one after it into tasks that do both.
#include "cpu/launch/launchers.h"
#include "cpu/launch/panel_kernels.h"
#include "cpu/launch/window.h"

namespace tfbs::cpu {
namespace {

// AVX-512's microkernel takes this many panels at once.
constexpr int64_t kMostSlicePanels = 4;

// Whether the kernel takes this case: images of one or two axes, filters that depthwise_lines.cc
// takes, and few enough inputs that a slice's weights fit L2.
bool SuitsOneKernel(const ExpandedDepthwiseArgs& args) {
  constexpr int64_t kMostInputs = 1024;
  return args.depthwise.geometry.IsFlat() && SuitsLines(args.depthwise) &&
         args.expansion.channels <= kMostInputs;
}

// The kernel for few inputs needs dense weights, and a line that fills its microkernel. With more
// inputs the direct product is faster, since it prefetches the weights.
bool IsShallow(const PanelJob& product, const ConvGeometry& geometry, const Build& build) {
  const int64_t most_inputs = 8 * build.lanes;
  return product.x_stride <= most_inputs && IsDense(product) && !product.panels_are_mostly_lone &&
         geometry.axes[2].input >= DirectProductJob::kMostRows;
}

// How many lines of outputs a band may have. The lines that two bands read are expanded twice, so a
// band is as tall as L2 allows.
int64_t MostLinesInBand(const ConvGeometry& geometry, int64_t slice_channels) {
  constexpr int64_t kBandBytes = 256 << 10;
  const ConvAxis& height = geometry.axes[1];
  const int64_t fitting = kBandBytes / (4 * slice_channels * geometry.axes[2].input + 1);
  const int64_t lines =
      std::max(fitting - height.extent(), 3 * height.extent()) / height.stride + 1;
  return std::min<int64_t>(lines, height.output);
}

}  // namespace

void Launch(const ExpandedDepthwiseArgs& args, Context& context) {
  const ConvGeometry& geometry = args.depthwise.geometry;
  const int64_t channels = args.depthwise.channels;
  const int64_t positions = geometry.batch * geometry.Volume(&ConvAxis::output);
  if (positions == 0 || channels == 0) return;
  if (!SuitsOneKernel(args)) {
    const auto whole = args.Through(context.workspace.Take<char>(args.ExpandedBytes()));
    Launch(whole.expansion, context);
    return Launch(whole.depthwise, context);
  }
  ExpandedDepthwiseJob job{};
  PanelJob& product = job.expansion.panels = PanelJobFor(args.expansion.product);
  product.slopes = args.expansion.slopes;
  product.patches.window = TakeWindow(args.expansion.geometry, args.expansion.channels, context);
  job.is_shallow = IsShallow(product, geometry, context.build);
  job.depthwise.args = args.depthwise;
  job.depthwise.window = TakeWindow(geometry, channels, context);
  const double cost = 1.0 * product.args.rows * CountWeights(product) +
                      (geometry.taps() + 8.0) * positions * channels;
  const int workers = context.Workers(cost / context.build.lanes);

  const ConvAxis& height = geometry.axes[1];
  const int64_t panels = CeilDiv(channels, kTileSide);
  const int64_t slice_channels = std::min(kMostSlicePanels, panels) * kTileSide;
  job.depthwise.slides = SuitsSliding(args.depthwise, slice_channels, context.build);
  const int64_t most_lines = MostLinesInBand(geometry, slice_channels);
  job.bands = CeilDiv(height.output, most_lines);
  job.slices = CeilDiv(panels, kMostSlicePanels);
  // The workers share a tall image by its lines, as they do in the ops before and after this one.
  // In a small one that would expand too many lines twice, so they share its channels.
  const int64_t sharing = CeilDiv(workers, geometry.batch);
  if (height.input >= 3 * (height.extent() - 1) * sharing) {
    job.bands = std::min<int64_t>(RoundUp(job.bands, sharing), height.output);
  } else {
    job.slices = std::min(RoundUp(job.slices, sharing), panels);
  }

  const int64_t lines =
      std::min<int64_t>((most_lines - 1) * height.stride + height.extent(), height.input);
  job.expanded =
      context.TakeScratch<float>(workers, lines * geometry.axes[2].input * slice_channels);
  job.expansion.rows = context.TakeScratch<const float*>(workers, DirectProductJob::kMostRows);
  job.depthwise.sources = context.TakeScratch<const void*>(workers, 2 * height.taps);
  context.RunInShares(context.build.ExpandedDepthwise, job, geometry.batch * job.bands * job.slices,
                      workers);
}

}  // namespace tfbs::cpu
