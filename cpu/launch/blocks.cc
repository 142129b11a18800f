// Cuts the ops on unpacked block-sparse weights into tasks: matmul, sampled_matmul and
// l2_normalize.
#include <cstddef>

#include "core/connections.h"
#include "cpu/builds.h"
#include "cpu/launch/launchers.h"
#include "cpu/launch/strip_tables.h"

namespace tfbs::cpu {
namespace {

// This many floats fill half of a common L2 cache.
constexpr int64_t kCachedFloats = 128 << 10;

Lines View(const BlockLines& lines) {
  static_assert(sizeof(Lines::Entry) == sizeof(BlockLines::Entry) &&
                offsetof(Lines::Entry, block) == offsetof(BlockLines::Entry, block));
  return {lines.inputs,        lines.outputs,
          lines.in_block,      lines.out_block,
          lines.starts.data(), reinterpret_cast<const Lines::Entry*>(lines.entries.data())};
}

// The elements in the two dense operands of a product and in its weights.
int64_t NumElements(const LayoutPlan& plan, int64_t rows) {
  return rows * (int64_t{plan.inputs()} + plan.outputs()) + NumWeights({&plan, nullptr});
}

double ProductCost(const Context& context, const LayoutPlan& plan, int64_t rows) {
  return (static_cast<double>(rows) * NumWeights({&plan, nullptr}) + 8 * NumElements(plan, rows)) /
         context.build.lanes;
}

// As many workers as the product pays for, and as have room for scratch in `spare_bytes`.
int ProductWorkers(const Context& context, const LayoutPlan& plan, int64_t rows,
                   int64_t scratch_floats, int64_t spare_bytes) {
  const int64_t room = spare_bytes / (4 * scratch_floats + 8 * Workspace::kAlignment);
  return std::clamp<int64_t>(room, 1, context.Workers(ProductCost(context, plan, rows)));
}

// Whether the kernels for thin layers (matmul_jobs.h) can take this product, and are faster.
bool IsThin(const Build& build, const LayoutPlan& plan, int64_t rows, DType dtype) {
  // The weights must stay in L2, and the rows must pay for transposing them or adding their sums.
  constexpr int64_t kMostWeights = kCachedFloats * 3 / 4, kMostForFeature = 40, kFewestRows = 512;
  const int64_t weights = NumWeights({&plan, nullptr});
  const auto is_whole = [](int64_t features, int64_t block) {
    return features % block == 0 && block % kTileSide == 0;
  };
  return build.lanes == kTileSide && dtype == DType::kFloat32 && rows >= kFewestRows &&
         is_whole(plan.inputs(), plan.block_rows()) &&
         is_whole(plan.outputs(), plan.block_columns()) && weights > 0 &&
         weights <=
             std::min(kMostWeights, kMostForFeature * (int64_t{plan.inputs()} + plan.outputs()));
}

void LaunchThin(const MatmulArgs& args, const Lines& lines, Context& context) {
  const int64_t weights = NumWeights({args.weights.index, nullptr});
  const int workers = context.Workers(ProductCost(context, *args.weights.index, args.rows));
  const int64_t tasks = std::min(args.rows / ThinMatmulJob::kRows, kTasksPerWorker * workers);
  ThinMatmulJob job{args, lines, tasks, nullptr, args.weights.values.as<const float>()};
  if (args.weights.transpose) {
    job.blocks = job.transposed = context.workspace.Take<float>(weights);
    context.RunInShares(context.build.TransposeBlocks, job, lines.outputs / lines.out_block,
                        context.Workers(weights / 4.0));
  }
  context.RunInShares(context.build.ThinMatmul, job, tasks, workers);
}

void LaunchThin(const SampledMatmulArgs& args, const Lines& lines, Context& context) {
  // The splits depend on the shape alone, so that any number of threads gives the same bits.
  constexpr int64_t kMostSplits = 32, kSplitRows = 512;
  int64_t splits = 2;
  while (splits < kMostSplits && args.rows >= 2 * splits * kSplitRows) splits *= 2;
  const int64_t weights = NumWeights({args.plan, nullptr});
  const int workers = context.Workers(ProductCost(context, *args.plan, args.rows));
  const int64_t shares = EvenShares(splits, workers, lines.outputs / lines.out_block);
  const ThinSampledMatmulJob job{args, lines, splits, shares,
                                 context.workspace.Take<float>(splits * weights)};
  context.RunInShares(context.build.ThinSampledMatmul, job, splits * shares, workers);
  context.Run(context.build.SumPartials,
              Partials{weights, splits, weights, {job.sums}, {args.blocks}},
              CeilDiv(weights, Partials::kTaskFeatures), context.Workers(splits * weights / 8.0));
}

}  // namespace

void LaunchBlocks(const MatmulArgs& args, Context& context, bool by_feature) {
  const Lines lines = View(args.weights.index->lines(args.weights.transpose));
  if (args.rows == 0 || lines.outputs == 0) return;
  if (!by_feature && !args.weights.gate &&
      IsThin(context.build, *args.weights.index, args.rows, args.x.dtype)) {
    return LaunchThin(args, lines, context);
  }
  MatmulJob job{};
  job.args = args;
  job.lines = lines;
  const int64_t contiguous = args.weights.index->block_columns();
  job.by_feature = by_feature;
  job.is_gemv = !by_feature && args.rows <= std::min<int64_t>(context.build.lanes, contiguous) / 4;
  const bool pairs = !job.is_gemv && !by_feature && context.build.has_pairs &&
                     args.x.dtype == DType::kBFloat16 && !args.weights.gate &&
                     lines.inputs % 2 == 0 && lines.in_block % 2 == 0;
  const Build& build =
      pairs ? context.build : BuildForLanes(context.build, job.is_gemv ? contiguous : args.rows);
  job.pairs = pairs;
  // The tile routine reads float32 weights in place unless they are gated. It reads bfloat16 pairs
  // in place only if the weights are transposed, since a pair's two inputs are neighbours only
  // then.
  const bool needs_copy =
      pairs ? !args.weights.transpose : args.weights.gate || args.x.dtype != DType::kFloat32;
  job.staged = !job.is_gemv && needs_copy;

  // A span of narrow blocks is several whole lines, enough to write a few cache lines of each row.
  job.span = lines.out_block < 64 ? 64 / lines.out_block * lines.out_block
                                  : std::min(lines.out_block, MatmulJob::kMaxSpan);
  job.span = std::min(job.span, lines.outputs);
  const int64_t words = pairs ? lines.inputs / 2 : lines.inputs;  // of a packed row
  job.tile_rows = job.block_rows = args.rows;
  if (!job.is_gemv) {
    // A row block of several tiles reads and stages each weight once for all of them.
    job.tile_rows = std::min<int64_t>(build.tile_lanes, RoundUp(args.rows, build.lanes));
    const int64_t wanted = std::min({kCachedFloats / (words + 1), args.rows / 4, int64_t{128}});
    job.block_rows = std::max<int64_t>(1, (wanted + 1) / job.tile_rows) * job.tile_rows;
  }

  const int64_t packed = job.block_rows * words;
  const int64_t sums = job.block_rows * job.span + build.lanes;
  const int64_t staged =
      job.staged ? std::min(MatmulJob::kMaxDepth, RoundUp(lines.inputs, lines.in_block)) *
                       std::min(job.span, lines.out_block)
                 : 0;
  const int workers =
      ProductWorkers(context, *args.weights.index, args.rows, packed + sums + staged,
                     NumElements(*args.weights.index, args.rows) * SizeOf(args.x.dtype));
  job.x = context.TakeScratch<float>(workers, packed);
  job.sums = context.TakeScratch<float>(workers, sums);
  job.weights = context.TakeScratch<float>(workers, staged);
  job.packed_block = context.TakePackedBlockIndices(workers);
  if (context.sizing()) return;
  job.tasks =
      CutRowBlocks(CeilDiv(args.rows, job.block_rows), CeilDiv(lines.outputs, job.span), workers);
  context.RunInShares(build.Matmul, job, job.tasks.size(), workers);
}

void LaunchBlocks(const SampledMatmulArgs& args, Context& context) {
  const LayoutPlan& plan = *args.plan;
  if (plan.num_blocks() == 0) return;
  const Lines lines = View(plan.lines(false));
  if (IsThin(context.build, plan, args.rows, args.a.dtype)) return LaunchThin(args, lines, context);
  const int64_t size = SizeOf(args.a.dtype);
  SampledMatmulJob job{};
  job.args = args;
  job.lines = lines;
  job.pairs = context.build.has_pairs && args.a.dtype == DType::kBFloat16;
  const Build& build = job.pairs ? context.build : BuildForLanes(context.build, lines.out_block);
  job.pieces = CeilDiv(lines.in_block, SampledMatmulJob::kPiece);
  job.piece = CeilDiv(lines.in_block, job.pieces);
  job.strips = CeilDiv(lines.out_block, build.tile_lanes);
  job.strip = RoundUp(CeilDiv(lines.out_block, job.strips), build.lanes);

  // The rows are taken in passes, each long enough that reading the blocks' sums again costs
  // little. float32 blocks carry those sums from pass to pass themselves. 16-bit blocks need a
  // float32 copy for that, so a single pass over all rows is used wherever it takes less room than
  // the copy.
  const int64_t row_floats = CeilDiv(lines.inputs, lines.in_block) * job.pieces * job.piece;
  // With pairs, two rows share a word. Shifting rounds down also where `rows` is negative.
  const auto depth = [&](int64_t rows) { return job.pairs ? (rows + 1) >> 1 : rows; };
  const int64_t pass_depth = std::clamp<int64_t>(kCachedFloats / row_floats / 256, 1, 4) * 256;
  int64_t pass_rows = job.pairs ? 2 * pass_depth : pass_depth;
  const int64_t copy = size == 4 ? 0 : NumWeights({&plan, nullptr});
  if (depth(args.rows - pass_rows) * (row_floats + job.strip) <= copy) pass_rows = args.rows;
  job.packed_a = context.workspace.Take<float>(depth(pass_rows) * row_floats);
  job.carried = copy > 0 && pass_rows < args.rows ? context.workspace.Take<float>(copy)
                                                  : args.blocks.as<float>();
  const int64_t strip_floats = depth(pass_rows) * job.strip;
  const int workers =
      ProductWorkers(context, plan, args.rows, strip_floats,
                     NumElements(plan, args.rows) * size - context.workspace.bytes());
  job.packed_b = context.TakeScratch<float>(workers, strip_floats);
  if (context.sizing()) return;

  const int64_t strips = plan.lines(false).size() * job.strips;
  job.shares = workers == 1 ? 1 : CeilDiv(2 * workers, strips);
  do {
    job.rows = std::min(pass_rows, args.rows - job.first_row);
    context.RunInShares(build.PackSampled, job, CeilDiv(job.rows, SampledMatmulJob::kPackRows),
                        workers);
    // A worker prefetches the next strip, so it should get that one too.
    context.RunInShares(build.SampledMatmul, job, strips * job.shares, workers);
    job.first_row += job.rows;
  } while (job.first_row < args.rows);
}

void Launch(const L2NormalizeGradArgs& args, Context& context) {
  const Strips& strips = StripsOf(args.connections, false);
  const int64_t weights = args.taps * strips.tap_weights;
  if (strips.overhangs) context.Clear(args.dweights, weights);
  const L2NormalizeJob job{strips,    args.taps, args.epsilon,  args.weights,
                           args.gain, args.dy,   args.dweights, args.dgain};
  context.Run(context.build.L2Normalize, job, strips.num_strips, context.Workers(0.5 * weights));
}

void Launch(const L2NormalizeArgs& args, Context& context) { Launch(WithoutDy(args), context); }

}  // namespace tfbs::cpu
