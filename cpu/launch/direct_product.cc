// Cuts a float32 convolution or product into tasks for the direct product, or for the shallow one.
#include <numeric>

#include "cpu/launch/direct_tasks.h"
#include "cpu/launch/panel_kernels.h"

namespace tfbs::cpu {
namespace {

// With few channels a tile spans several taps. A dense panel is simply [inputs, outputs], however,
// so the kernel may cut it anywhere, and can then read each run of neighbouring taps in the image.
void ReadRunsInPlace(const PanelJob& job, DirectProductJob& direct, Context& context) {
  const ImageWindow& window = job.patches.window;
  // A shorter run would take longer to find than to multiply by.
  constexpr int64_t kShortestRun = 8;
  if (!IsDense(job) || window.RunTaps() * window.channels < kShortestRun) return;
  direct.run_taps = window.RunTaps();
  const int64_t runs = window.geometry.taps() / direct.run_taps;
  direct.pieces = runs * CeilDiv(direct.run_taps * window.channels, kTileSide);
  int32_t* const sources = context.workspace.Take<int32_t>(direct.pieces);
  if (!context.sizing()) std::iota(sources, sources + direct.pieces, 0);
  direct.piece_sources = sources;
}

}  // namespace

bool TryShallowConv(const PanelJob& job, Context& context) {
  constexpr int64_t kMostPiece = 128;  // outputs, so that the lines that they read fit L1
  // With one vector of outputs the microkernel is bound by its loads, and the direct product is
  // not.
  const int64_t most_inputs = job.outputs <= context.build.lanes ? 64 : 256;
  const ImageWindow& window = job.patches.window;
  const ConvAxis& axis = window.geometry.axes[2];
  const bool is_plain = job.args.weights.values.dtype == DType::kFloat32 && IsDense(job) &&
                        !job.residual && !job.patches.gains;
  const bool is_shallow = job.patches.gather == Patches::Gather::kElements &&
                          job.x_stride <= most_inputs && 4 * CountWeights(job) <= kSliceBytes;
  // The microkernel needs its rows on one line, and copying must not be wasted.
  const bool suits_lines =
      axis.output >= DirectProductJob::kMostRows && axis.dilation == 1 && axis.stride <= axis.taps;
  if (!is_plain || !is_shallow || !suits_lines) return false;

  const int workers = context.Workers(1.0 * job.args.rows * (CountWeights(job) + 8 * job.outputs) /
                                      context.build.lanes);
  ShallowConvJob shallow{job, CeilDiv(axis.output, kMostPiece), {}};
  const int64_t line_floats = (kMostPiece * axis.stride + axis.taps) * window.channels;
  shallow.lines =
      context.TakeScratch<float>(workers, window.geometry.taps() / axis.taps * line_floats);
  context.RunInShares(context.build.ShallowConv, shallow,
                      job.args.rows / axis.output * shallow.pieces, workers);
  return true;
}

bool TryDirectProduct(PanelJob job, Context& context) {
  // The slice of a single microkernel may be this large.
  constexpr int64_t kMostSliceBytes = 300 << 10;
  constexpr int kRows = DirectProductJob::kMostRows;
  if (job.args.weights.values.dtype != DType::kFloat32) return false;
  const ImageWindow& window = job.patches.window;
  const int64_t panels = CeilDiv(job.outputs, kTileSide), rows = job.args.rows;
  const int64_t bytes = 4 * CountWeights(job);
  // Wide vectors take four panels at once.
  const int64_t together = std::min<int64_t>(panels, context.build.lanes < kTileSide ? 1 : 4);
  const int64_t panel_bytes = std::max<int64_t>(bytes / panels, 1);
  // Gathered rows would be gathered again for each slice. That costs little only where they have
  // one tap, and a slice has four panels.
  const bool is_gathered = job.patches.gather == Patches::Gather::kElements;
  const int64_t fewest_gathered =
      window.geometry.taps() == 1 ? std::min<int64_t>(panels, 4) : panels;
  const int64_t fewest = is_gathered ? fewest_gathered : together;
  const int64_t chunks = CeilDiv(fewest * panel_bytes, kMostSliceBytes);
  // Only joined panels gain from chunks. Any others are as fast in the product by panels.
  const bool joins = context.build.lanes == kTileSide && !job.panels_are_mostly_lone;
  if (chunks > 1 && (is_gathered || !joins)) return false;
  const int64_t fitting = std::max(fewest, kSliceBytes / panel_bytes);

  const int workers =
      context.Workers((rows + 8.0) * (bytes / 4 + 8 * job.outputs) / context.build.lanes);
  DirectProductJob direct{};
  direct.chunks = chunks;
  direct.tasks = CutDirectProduct(rows, panels, {together, fitting, !is_gathered}, workers);
  direct.zeros = context.TakeZeros(window.channels);
  direct.rows = context.TakeScratch<const float*>(workers, window.geometry.taps() * kRows);
  const int64_t gathered_floats = is_gathered ? kRows * job.x_stride + kMostLanes : 0;
  job.patches.rows = context.TakeScratch<float>(workers, gathered_floats);
  if (is_gathered && !job.patches.gains) ReadRunsInPlace(job, direct, context);
  direct.panels = job;
  context.RunInShares(context.build.DirectProduct, direct, direct.tasks.size(), workers);
  return true;
}

}  // namespace tfbs::cpu
