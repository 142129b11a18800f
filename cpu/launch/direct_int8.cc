// Launches the int8 convolution that reads its rows in place.
#include "core/panels.h"
#include "cpu/launch/direct_tasks.h"
#include "cpu/launch/panel_kernels.h"

namespace tfbs::cpu {
namespace {

constexpr int kRows = DirectProductJob::kMostRows;

// How x is quantised. It depends on the layout alone, so an image has the same bits in any batch.
struct Grouping {
  explicit Grouping(const PanelJob& job) {
    const int64_t channels = job.patches.window.channels;
    const bool has_whole_groups = Panels::Of(*job.args.weights.index).has_whole_groups;
    tiles = has_whole_groups && channels % kGroupSize == 0 ? 2 : 1;
    tap_groups = channels / (tiles * kTileSide);
    record_bytes = tiles == 2 ? sizeof(GroupRecord<2>) : sizeof(GroupRecord<1>);
  }

  // The kernels write a whole vector's worth of records at a time.
  int64_t BytesOf(int64_t positions) const {
    return RoundUp(positions * tap_groups, kMostLanes) * record_bytes;
  }

  int tiles;
  int64_t tap_groups, record_bytes;
};

// Has each task quantise its own rows, and takes few enough that they stay in L2.
void TakeOwnRows(DirectInt8Job& job, const Grouping& grouping, int workers, Context& context) {
  constexpr int64_t kMostBytes = 256 << 10;
  const int64_t fitting = CeilDiv(kMostBytes, grouping.tap_groups * grouping.record_bytes);
  const int64_t most_rows = std::min(job.tasks.rows, RoundUp(fitting, kRows));
  job.tasks.task_rows = std::min(job.tasks.task_rows, most_rows);
  job.own_rows = context.TakeScratch<char>(workers, grouping.BytesOf(most_rows));
  job.panels.packed_block = context.TakePackedBlockIndices(workers);
}

void QuantizeImages(DirectInt8Job& job, const Grouping& grouping, int workers, Context& context) {
  const ConvGeometry& geometry = job.panels.patches.window.geometry;
  const int64_t positions = geometry.batch * geometry.Volume(&ConvAxis::input);
  job.groups = positions * grouping.tap_groups;
  job.parts = std::min(CeilDiv(job.groups, kMostLanes), kTasksPerWorker * workers);
  job.images = context.workspace.Take<char>(grouping.BytesOf(positions));
  job.zeros = context.TakeZeros(grouping.BytesOf(1) / sizeof(float));
  context.RunInShares(context.build.int8->direct[grouping.tiles - 1].quantize_images, job,
                      job.parts, workers);
}

bool GoesByLines(const PanelJob& job, const Grouping& grouping) {
  // On a shorter line, too few of the positions would serve all three taps.
  constexpr int64_t kShortestLine = 4;
  const ConvAxis& axis = job.patches.window.geometry.axes[2];
  const bool is_plain = axis.taps == DirectInt8Job::kLineTaps && axis.stride == 1 &&
                        axis.dilation == 1 && axis.output >= kShortestLine;
  return is_plain && grouping.tiles == 1 && job.panels_are_mostly_lone && TapsHaveTheSameTiles(job);
}

}  // namespace

bool TryDirectInt8(const PanelJob& job, Context& context) {
  const ImageWindow& window = job.patches.window;
  const bool is_product = job.patches.gather == Patches::Gather::kNothing;
  if (!job.args.weights.scales || !context.build.int8->direct) return false;
  if (job.patches.gains || window.channels == 0 || window.channels % kTileSide) return false;
  if (is_product && context.build.amx) return false;

  const Grouping grouping(job);
  const int64_t rows = job.args.rows, panels = CeilDiv(job.outputs, kTileSide);
  const int64_t bytes = CountWeights(job);
  const int workers =
      context.Workers((rows + 8.0) * (bytes / 4 + 8 * job.outputs) / context.build.lanes);
  // Each slice finds its rows again, so it takes two microkernels' worth of panels at least.
  const int64_t unit = std::min<int64_t>(panels, 4);
  const int64_t fitting = std::max(unit, kSliceBytes / std::max<int64_t>(bytes / panels, 1));
  DirectInt8Job direct{};
  direct.panels = job;
  direct.tasks = CutDirectProduct(rows, panels, {unit, fitting, true}, workers);
  direct.is_dense = IsDense(job);
  direct.goes_by_lines = GoesByLines(job, grouping);
  // A task that ended within a line would leave a microkernel few rows.
  const int64_t line = window.geometry.axes[2].output;
  if (direct.goes_by_lines && direct.tasks.task_rows > line) {
    direct.tasks.task_rows = direct.tasks.task_rows / line * line;
  }
  direct.per_tap = (uint64_t{1} << 63) / grouping.tap_groups + 1;
  direct.table = context.TakeScratch<const void*>(workers, window.geometry.taps() * kRows);
  (is_product ? TakeOwnRows : QuantizeImages)(direct, grouping, workers, context);
  context.RunInShares(context.build.int8->direct[grouping.tiles - 1].multiply, direct,
                      direct.tasks.size(), workers);
  return true;
}

}  // namespace tfbs::cpu
