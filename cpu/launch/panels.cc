// Cuts the ops that multiply by panels into tasks: the products and convolutions on packed weights,
// and the grouped products.
#include "core/panels.h"

#include "cpu/launch/launchers.h"
#include "cpu/launch/panel_kernels.h"
#include "cpu/launch/window.h"

namespace tfbs::cpu {
namespace {

// The part of packed x that a span of panels reads stays in this much, half of a common L2 cache.
constexpr int64_t kCachedBytes = 256 << 10;
// Every row block reads and stages all the weights. So the rows are split evenly among the workers
// only if each gets this many; otherwise the workers share the rows and split the panels.
constexpr int64_t kFewRows = 48;

const PanelKernel& KernelFor(const PanelJob& job, const Build& build) {
  const MatmulArgs& args = job.args;
  // AMX needs 8 rows a group, since fewer leave most of its register idle. From 2^17 inputs on, its
  // int32 sums could overflow.
  const bool suits_amx =
      job.patches.gather == Patches::Gather::kNothing && args.weights.packing == Packing::kTiles &&
      args.rows >= 8 * args.groups.count && args.weights.index->inputs() < (1 << 17);
  if (build.amx && suits_amx && args.weights.scales) return build.amx->int8;
  if (build.amx && suits_amx && args.x.dtype == DType::kBFloat16) return build.amx->bfloat16;
  if (!job.starts && args.x.dtype == DType::kFloat32 && build.lanes == kTileSide)
    return *build.slabs;
  if (!args.weights.scales) return *build.floats;
  return args.x_scales ? build.int8->int8_rows : build.int8->float_rows;
}

// Sizes the scratch, collects the row blocks and runs them.
class PanelLaunch {
 public:
  // `rows` is the number in all `groups`, each of which has up to `inputs` and `weights`.
  PanelLaunch(const PanelJob& job, Context& context, int64_t rows, int64_t groups, int64_t inputs,
              int64_t weights)
      : job_(job),
        context_(context),
        kernel_(KernelFor(job, context.build)),
        has_one_group_(groups == 1) {
    const int64_t tiles = CeilDiv(inputs, kTileSide);
    const int64_t words = RoundUp(tiles, kernel_.x_tiles) * kernel_.x_words;  // of a packed row
    // Reading a group's weights costs about as much as multiplying 8 rows by them.
    const double read = std::min(rows, groups) * 8.0;
    workers_ = context.Workers(((rows + read) * weights + 8.0 * rows * (inputs + job.outputs)) /
                               context.build.lanes);
    most_rows_ = MostRowsInBlock(rows, tiles, words, weights);
    TakeScratch(tiles, words);
    job_.blocks = blocks_ = context.workspace.Take<RowBlock>(rows / most_rows_ + groups + workers_);
    TakeRoomForPatches();
  }

  // Cuts a group's rows into blocks of nearly equal size.
  void Add(const RowBlock& group) {
    int64_t count = CeilDiv(group.rows, most_rows_);
    if (has_one_group_ && group.rows >= kFewRows * workers_) count = RoundUp(count, workers_);
    const int64_t unit = kernel_.row_unit;
    for (int64_t first = 0, rows; first < group.rows; first += rows, --count) {
      // A block gets the whole units that come nearest to an even share, and the last gets the
      // rest. It must take enough that the blocks after it can hold what is left.
      const int64_t left = group.rows - first;
      const int64_t nearest = (left / count + unit / 2) / unit * unit;
      const int64_t least = RoundUp(std::max(left - (count - 1) * most_rows_, unit), unit);
      rows = std::min(left, std::max(nearest, least));
      RowBlock& block = blocks_[count_++] = group;
      block.first_row += first;
      block.rows = rows;
      block.x += job_.x_transposed ? first : first * job_.x_stride;
    }
  }

  void Run() {
    if (count_ == 0) return;
    const Patches& patches = job_.patches;
    const int64_t parts = patches.window.geometry.batch * patches.parts;
    if (patches.words) context_.RunInShares(kernel_.pack_image, job_, parts, workers_);
    // Tasks take panels in sets that can share a microkernel, unless a worker would get fewer than
    // two sets.
    const int64_t panels = CeilDiv(job_.outputs, kTileSide);
    job_.column_panels = count_ * panels >= 2 * workers_ * kernel_.joined ? kernel_.joined : 1;
    job_.tasks = CutRowBlocks(count_, CeilDiv(panels, job_.column_panels), workers_);
    context_.RunInShares(kernel_.run, job_, job_.tasks.size(), workers_);
  }

 private:
  bool quantizes() const { return static_cast<bool>(job_.args.weights.scales); }

  // The largest row block for which the part of packed x that a chunk reads stays in the cache.
  int64_t MostRowsInBlock(int64_t rows, int64_t tiles, int64_t words, int64_t weights) const {
    // The chunks of a sparse panel reach further into x.
    const double density = (weights + 1.0) / (tiles * kTileSide * job_.outputs + 1);
    const int64_t chunk_tiles = PanelJob::kChunkBytes / kTileSize / (quantizes() ? 2 : 4);
    const int64_t reach_bytes =
        std::min<double>(tiles, chunk_tiles / density) * 4 * kernel_.x_words;
    // Without the second bound, the scratch for very long rows would be several times x's size.
    const bool gathers = job_.patches.gather == Patches::Gather::kElements;
    const int64_t spare_words = (1 << 20) - (gathers ? kernel_.mr * job_.x_stride : 0);
    const int64_t fitting = std::min(kCachedBytes / (reach_bytes + 1), spare_words / (words + 1));
    const int64_t most = std::min<int64_t>(rows, kernel_.block_rows);
    return RoundUp(std::clamp<int64_t>(fitting, 1, most), kernel_.row_unit);
  }

  void TakeScratch(int64_t tiles, int64_t words) {
    if (&kernel_ == context_.build.slabs) {
      const int64_t inputs = std::min(PanelJob::kSlabSide, tiles * kTileSide);
      const int64_t outputs =
          std::min(PanelJob::kSlabSide, RoundUp(job_.outputs, kernel_.joined * kTileSide));
      job_.slab = context_.TakeScratch<float>(workers_, inputs * outputs);
      return;
    }
    const int64_t two_rows = 2 * kTileSide * tiles + 4 * kMostLanes;
    job_.x = context_.TakeScratch<uint32_t>(workers_, most_rows_ * words + kMostLanes);
    job_.row = context_.TakeScratch<float>(workers_, quantizes() ? two_rows : 0);
    job_.x_scales = context_.TakeScratch<float>(workers_, quantizes() ? most_rows_ : 0);
    job_.sums = context_.TakeScratch<float>(workers_, PanelJob::kSpan * most_rows_ * kTileSide);
    job_.packed_block = context_.TakePackedBlockIndices(workers_);
  }

  void TakeRoomForPatches() {
    Patches& patches = job_.patches;
    if (patches.gather == Patches::Gather::kElements) {
      const int64_t rows = std::min<int64_t>(kernel_.mr, most_rows_);
      patches.rows = context_.TakeScratch<float>(workers_, rows * job_.x_stride + kMostLanes);
    }
    if (patches.gather != Patches::Gather::kTiles) return;
    if (!quantizes() && job_.args.x.dtype == DType::kFloat32) return;
    const ConvGeometry& geometry = patches.window.geometry;
    const int64_t half = CeilDiv(geometry.Volume(&ConvAxis::input), 2);
    const int64_t tiles = patches.window.channels / kTileSide;
    patches.parts = std::min(half, CeilDiv(2 * workers_, geometry.batch));
    Workspace& workspace = context_.workspace;
    patches.words = workspace.Take<uint32_t>(geometry.batch * 2 * half * tiles * kernel_.x_words);
    if (quantizes()) patches.scales = workspace.Take<float>(geometry.batch);
  }

  PanelJob job_;
  Context& context_;
  const PanelKernel& kernel_;
  const bool has_one_group_;
  int workers_;
  int64_t most_rows_, count_ = 0;
  RowBlock* blocks_;
};

int64_t SizeOfGroup(const RowGroups& groups, int64_t group, int64_t all_rows) {
  return groups.sizes ? groups.sizes.as<const int64_t>()[group] : all_rows;
}

Patches::Gather GatherFor(const PackedConvArgs& args) {
  if (args.IsProduct()) return Patches::Gather::kNothing;
  // Whole tiles can be copied only if none spans two taps, and in int8 no group of inputs may
  // either. With one tap each position is read once, so quantising the image first would save
  // nothing.
  const bool quantizes = static_cast<bool>(args.product.weights.scales);
  const bool by_tiles = args.channels % (quantizes ? kGroupSize : kTileSide) == 0 &&
                        args.channels > 0 && args.geometry.Volume(&ConvAxis::input) > 0 &&
                        (args.geometry.taps() > 1 || !quantizes) && !args.gains;
  return by_tiles ? Patches::Gather::kTiles : Patches::Gather::kElements;
}

// With 16 lanes, a float32 product by joined panels is faster in the direct kernel, which packs
// no x and makes no second pass over the sums.
bool SuitsDirectProduct(const PanelJob& job, const Build& build) {
  const MatmulArgs& args = job.args;
  const bool is_one_float32_matrix =
      job.starts && args.weights.values.dtype == DType::kFloat32 && !args.groups.sizes;
  return is_one_float32_matrix && !args.preactivation && build.lanes == kTileSide &&
         !job.panels_are_mostly_lone;
}

// A convolution in which each output is the plain sum of its inputs times their weights.
void LaunchTapByTap(const PanelJob& job, Context& context) {
  if (!TryDirectProduct(job, context)) LaunchPanelProduct(job, context);
}

}  // namespace

PanelJob PanelJobFor(const MatmulArgs& args) {
  const LayoutPlan& plan = *args.weights.index;
  const BlockLines& lines = plan.lines(args.weights.transpose);
  PanelJob job{};
  job.args = args;
  job.outputs = lines.outputs;
  job.x_stride = lines.inputs;
  job.weights_stride = plan.outputs();
  if (args.weights.packing == Packing::kTiles) {
    const Panels& panels = Panels::Of(plan);
    job.starts = panels.starts.data();
    job.sources = panels.sources.data();
    job.alike = panels.alike.data();
    job.panels_are_mostly_lone = panels.are_mostly_lone;
  }
  return job;
}

void LaunchPanelProduct(const PanelJob& job, Context& context) {
  const MatmulArgs& args = job.args;
  const int64_t inputs = job.x_stride, weights = CountWeights(job);
  PanelLaunch launch(job, context, args.rows, args.groups.count, inputs, weights);
  if (context.sizing()) return;
  int64_t row = 0;
  for (int64_t group = 0; group < args.groups.count; ++group) {
    const int64_t rows = SizeOfGroup(args.groups, group, args.rows);
    launch.Add({row, rows, inputs, row * inputs, group * weights, group * job.outputs});
    row += rows;
  }
  // The rows after the last group give zeros.
  for (const Output& result : {args.y, args.preactivation}) {
    if (!result) continue;
    context.Clear({result.as<char>() + row * job.outputs * SizeOf(result.dtype), result.dtype},
                  (args.rows - row) * job.outputs);
  }
  launch.Run();
}

void LaunchPanels(const MatmulArgs& args, Context& context) {
  PanelJob job = PanelJobFor(args);
  if (args.rows == 0 || job.outputs == 0) return;
  if (!SuitsDirectProduct(job, context.build)) return LaunchPanelProduct(job, context);
  job.patches.window = TakeWindow({1, {}}, job.x_stride, context);
  LaunchTapByTap(job, context);
}

void Launch(const PackedConvArgs& args, Context& context) {
  PanelJob job = PanelJobFor(args.product);
  if (args.product.rows == 0 || job.outputs == 0) return;
  job.is_convolution = true;
  job.residual = args.residual;
  job.slopes = args.slopes;
  job.patches.gather = GatherFor(args);
  job.patches.window = TakeWindow(args.geometry, args.channels, context);
  job.patches.gains = args.gains;
  if (TryDirectInt8(job, context) || TryShallowConv(job, context)) return;
  if (args.product.weights.scales && job.patches.gather == Patches::Gather::kTiles) {
    return LaunchInt8Images(job, context);
  }
  if (!SuitsWinograd(job)) return LaunchTapByTap(job, context);
  if (!context.sizing()) {
    return HasMaskedTap(job) ? LaunchTapByTap(job, context) : LaunchWinograd(job, context);
  }
  // The weights' values are not known yet, so the workspace must serve either way.
  Context other_way = context;
  LaunchTapByTap(job, other_way);
  LaunchWinograd(job, context);
  context.workspace.Cover(other_way.workspace);
}

// The gradient of grouped weights, a^T b for each group. That is a product by panels too: a group's
// rows of a, transposed, stand for x, and its rows of b stand for the weights.
void LaunchPanels(const SampledMatmulArgs& args, Context& context) {
  const int64_t inputs = args.plan->inputs(), outputs = args.plan->outputs();
  const int64_t groups = args.groups.count;
  if (groups == 0) return;
  PanelJob job{};
  job.args = MatmulArgs{{args.plan, Packing::kBlocks, false, args.b},
                        Activation::kNone,
                        groups * inputs,
                        args.a,
                        {},
                        args.blocks,
                        {}};
  job.outputs = job.weights_stride = outputs;
  job.x_stride = inputs;
  job.x_transposed = true;
  PanelLaunch launch(job, context, groups * inputs, groups, args.rows, args.rows * outputs);
  if (context.sizing()) return;
  for (int64_t group = 0, row = 0; group < groups; ++group) {
    const int64_t rows = SizeOfGroup(args.groups, group, args.rows);
    launch.Add({group * inputs, inputs, rows, row * inputs, row * outputs, 0});
    row += rows;
  }
  launch.Run();
}

}  // namespace tfbs::cpu
