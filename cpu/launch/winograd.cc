// Decides whether a packed convolution runs by Winograd's method, and cuts it into tasks.
#include "cpu/launch/panel_kernels.h"

namespace tfbs::cpu {
namespace {

int64_t SquaresOfImage(const ConvGeometry& geometry) {
  return CeilDiv(geometry.axes[1].output, 2) * CeilDiv(geometry.axes[2].output, 2);
}

// Whether the filter is 3 x 3 on neighbouring positions, and moves one position at a time.
bool IsPlain3x3(const ConvGeometry& geometry) {
  const auto is_plain = [](const ConvAxis& axis) {
    return axis.taps == 3 && axis.stride == 1 && axis.dilation == 1;
  };
  return geometry.IsFlat() && is_plain(geometry.axes[1]) && is_plain(geometry.axes[2]);
}

// Compares the two methods on one image, in units of one multiply-add.
bool WinogradPays(const PanelJob& job) {
  // Transforming a weight costs about as much as using it this often.
  constexpr double kWeightCost = 6;
  // Transforming an input or a sum costs about as much as this many multiply-adds.
  constexpr double kValueCost = 8;
  const ImageWindow& window = job.patches.window;
  const double squares = SquaresOfImage(window.geometry), weights = CountWeights(job);
  const double of_one_point = (squares + kWeightCost) * weights / WinogradJob::kTaps +
                              squares * kValueCost * (window.channels + job.outputs);
  return WinogradJob::kPoints * of_one_point < weights * window.geometry.Volume(&ConvAxis::output);
}

// With an odd number of cache lines between them, the points fall in different sets of the cache.
int64_t StepOfPoints(int64_t floats) { return (floats / kTileSide | 1) * kTileSide; }

// How many squares' transformed inputs fit a worker's scratch.
int64_t FittingSquares(const ImageWindow& window) {
  constexpr int64_t kMostInputFloats = 1 << 20, kUnit = WinogradJob::kMostRows;
  return kMostInputFloats / (WinogradJob::kPoints * window.channels + 1) / kUnit * kUnit;
}

}  // namespace

// The transform mixes the taps, so a tile that only some taps have would be filled in.
bool SuitsWinograd(const PanelJob& job) {
  const ImageWindow& window = job.patches.window;
  return job.args.weights.values.dtype == DType::kFloat32 &&
         job.patches.gather == Patches::Gather::kTiles && IsPlain3x3(window.geometry) &&
         FittingSquares(window) > 0 && WinogradPays(job) && TapsHaveTheSameTiles(job);
}

bool HasMaskedTap(const PanelJob& job) {
  for (int64_t panel = 0; panel * kTileSide < job.outputs; ++panel) {
    const int64_t tiles = job.starts[panel + 1] - job.starts[panel];
    const int64_t of_tap = tiles / WinogradJob::kTaps * kTileSize;
    const float* tap =
        job.args.weights.values.as<const float>() + job.starts[panel] * int64_t{kTileSize};
    for (int i = 0; tiles > 0 && i < WinogradJob::kTaps; ++i, tap += of_tap) {
      // This usually ends at the first weight.
      if (std::all_of(tap, tap + of_tap, [](float weight) { return weight == 0; })) return true;
    }
  }
  return false;
}

void LaunchWinograd(const PanelJob& job, Context& context) {
  // Each row block transforms all the weights again, but its scratch should stay in L2.
  constexpr int64_t kMostSquares = 192;
  constexpr int kPoints = WinogradJob::kPoints, kMostRows = WinogradJob::kMostRows;
  const ImageWindow& window = job.patches.window;
  WinogradJob winograd{};
  winograd.panels = job;
  winograd.squares = window.geometry.batch * SquaresOfImage(window.geometry);
  const int workers =
      context.Workers(2.0 * winograd.squares * CountWeights(job) / context.build.lanes);
  const int64_t most_squares = std::min({kMostSquares, FittingSquares(window), winograd.squares});
  int64_t blocks = CeilDiv(winograd.squares, most_squares);
  if (blocks > workers) blocks = std::min(RoundUp(blocks, workers), winograd.squares);
  const int joined = job.panels_are_mostly_lone ? 1 : context.build.floats->joined;
  winograd.panels.column_panels = joined;
  winograd.panels.tasks = CutRowBlocks(blocks, CeilDiv(job.outputs, joined * kTileSide), workers);
  winograd.panels.packed_block = context.TakePackedBlockIndices(workers);

  winograd.rows = RoundUp(most_squares, kMostRows);
  winograd.input_step = StepOfPoints(winograd.rows * window.channels);
  winograd.weight_step = StepOfPoints(WinogradJob::kMostTiles * kTileSize);
  winograd.sum_step = StepOfPoints(joined * winograd.rows * kTileSide);
  winograd.zeros = context.TakeZeros(window.channels);
  winograd.inputs = context.TakeScratch<float>(workers, kPoints * winograd.input_step);
  winograd.weights = context.TakeScratch<float>(workers, 4 * winograd.weight_step);
  winograd.sums = context.TakeScratch<float>(workers, kPoints * winograd.sum_step);
  context.RunInShares(context.build.Winograd, winograd, winograd.panels.tasks.size(), workers);
}

}  // namespace tfbs::cpu
