// Cuts a convolution on unpacked filters, its adjoint and its filter gradient into tasks.
#include "cpu/builds.h"
#include "cpu/launch/launchers.h"
#include "cpu/launch/strip_tables.h"

namespace tfbs::cpu {
namespace {

// A patch of this many floats leaves room in a common L2 cache for weights and results.
constexpr double kCachedPatch = 112 << 10;
// A box of fewer positions spends too long on staging the weights, whatever it saves in the cache.
constexpr int64_t kFewPositions = 96;

// Cuts the result positions into boxes (see conv_jobs.h) whose patches fit the cache.
class ConvCut {
 public:
  ConvCut(const ConvGeometry& geometry, bool transpose, const Strips& strips, DType dtype)
      : geometry_(geometry), strips_(strips), phase_(GetPhase(geometry, transpose, 0)) {
    // No phase has more positions than the first, but one may have more taps.
    for (PhaseAxis& axis : phase_.axes) axis.taps = CeilDiv(axis.filter_size, axis.tap_step);
    const auto elements = [&](int32_t PhaseAxis::* size, int64_t channels) {
      return geometry.batch * channels * (phase_.axes[0].*size) * (phase_.axes[1].*size) *
             (phase_.axes[2].*size);
    };
    images_ = elements(&PhaseAxis::source_size, strips.inputs) +
              elements(&PhaseAxis::result_size, strips.outputs);
    room_ = (images_ + weights()) * SizeOf(dtype) / 4;
    ChooseBoxes();
  }

  const Boxes& boxes() const { return boxes_; }
  int64_t weights() const { return geometry_.taps() * strips_.tap_weights; }
  int64_t patch() const { return PatchFloats(); }
  // The size of the op's own tensors, in floats.
  int64_t room() const { return room_; }

  // As many as the product pays for, and as have room for a patch in `spare` floats.
  int Workers(const Context& context, int64_t spare) const {
    const double positions = geometry_.batch * geometry_.Volume(&ConvAxis::output);
    const double cost = (positions * weights() + 8.0 * images_) / context.build.lanes;
    return std::clamp<int64_t>(spare / (patch() + 32), 1, context.Workers(cost));
  }

 private:
  int64_t Size(int d) const { return d ? phase_.axes[d - 1].positions : geometry_.batch; }

  // It is a double because the first boxes tried may be vast.
  double PatchFloats() const {
    double floats = static_cast<double>(boxes_.sides[0]) * boxes_.pitch;
    for (int d = 0; d < 3; ++d) floats *= Slots(d, boxes_.unfolded[d]);
    return floats;
  }

  int64_t Slots(int d, bool unfolded) const {
    return PatchAxis(phase_.axes[d], boxes_.sides[d + 1], unfolded).slots();
  }

  // Starts from one box of everything, and shrinks a side at a time until it fits. The batch
  // shrinks first. After that the box stays near a cube, which reads the fewest positions beyond
  // its own, but with longer rows.
  void ChooseBoxes() {
    // An odd number of cache lines spreads a channel's slots over all of L1's sets.
    boxes_.pitch = (CeilDiv(strips_.inputs, 16) | 1) * 16;
    int64_t* const sides = boxes_.sides;
    for (int d = 0; d < 4; ++d) sides[d] = Size(d);
    while (true) {
      for (int d = 0; d < 3; ++d) {
        // Channels-first rows are read in vectors only if they are read whole.
        const bool slow = d == 2 && geometry_.channels_first && phase_.axes[d].stride > 1;
        boxes_.unfolded[d] = Slots(d, true) * (slow ? 4 : 1) < Slots(d, false);
      }
      const int64_t positions = sides[0] * sides[1] * sides[2] * sides[3];
      const double limit = std::min(room_ / 2.0, positions > kFewPositions ? kCachedPatch : room_);
      if (positions == 1 || (positions <= Boxes::kMaxPositions && PatchFloats() <= limit)) break;
      int d = sides[1] >= sides[2] ? 1 : 2;
      if (sides[d] == 1 || sides[3] > 6 * sides[d]) d = 3;
      if (sides[0] > 1) d = 0;
      sides[d] = CeilDiv(Size(d), CeilDiv(Size(d), sides[d] * 7 / 8));
    }
    for (int d = 0; d < 4; ++d) boxes_.counts[d] = CeilDiv(Size(d), sides[d]);
  }

  const ConvGeometry& geometry_;
  const Strips& strips_;
  ConvPhase phase_;
  int64_t images_, room_;
  Boxes boxes_;
};

// One tap on one channels-first image is a matrix product, whose kernel need not stage weights.
bool IsProduct(const ConvArgs& args) {
  const ConvGeometry& geometry = args.geometry;
  return args.connections.layout && geometry.channels_first && geometry.batch == 1 && !args.bias &&
         args.activation == Activation::kNone && !args.preactivation &&
         std::all_of(geometry.axes, geometry.axes + 3, [](const ConvAxis& axis) {
           return axis.taps == 1 && axis.stride == 1 && axis.pad == 0 && axis.input == axis.output;
         });
}

}  // namespace

void Launch(const ConvArgs& args, Context& context) {
  if (IsProduct(args)) {
    const Weights weights{args.connections.layout, Packing::kBlocks, args.transpose, args.filters};
    const int64_t rows = args.geometry.Volume(&ConvAxis::input);
    return LaunchBlocks({weights, args.activation, rows, args.x, {}, args.y, {}}, context, true);
  }
  const Strips& strips = StripsOf(args.connections, args.transpose);
  const int64_t positions =
      args.geometry.Volume(args.transpose ? &ConvAxis::input : &ConvAxis::output);
  if (args.geometry.batch == 0 || positions == 0 || strips.outputs == 0) return;
  const ConvCut cut(args.geometry, args.transpose, strips, args.x.dtype);
  const int workers = cut.Workers(context, cut.room());
  const ConvJob job{args, strips, cut.boxes(),
                    EvenShares(cut.boxes().size(), workers, strips.num_strips),
                    context.TakeScratch<float>(workers, cut.patch())};
  context.Run(BuildForLanes(context.build, strips.widest).Conv, job, job.boxes.size() * job.shares,
              workers);
}

void Launch(const ConvFilterGradArgs& args, Context& context) {
  constexpr int64_t kMaxSplits = 64;
  const Strips& strips = StripsOf(args.connections, false);
  const int64_t weights = args.geometry.taps() * strips.tap_weights;
  if (weights == 0) return;
  if (args.geometry.batch == 0 || args.geometry.Volume(&ConvAxis::output) == 0) {
    return context.Clear(args.dfilters, weights);
  }
  const ConvCut cut(args.geometry, false, strips, args.x.dtype);
  ConvFilterGradJob job{args, strips, cut.boxes(), 1, 1, {}, args.dfilters.as<float>()};
  // Each split of the boxes has its own sums, and together those take at most a quarter of the
  // room.
  const int64_t most = std::min({cut.room() / 4 / weights, job.boxes.size(), kMaxSplits});
  while (2 * job.splits <= most) job.splits *= 2;
  const bool in_place = job.splits == 1 && args.dfilters.dtype == DType::kFloat32;
  if (!in_place) job.sums = context.workspace.Take<float>(job.splits * weights);
  const int workers = cut.Workers(
      context, cut.room() + weights * SizeOf(args.x.dtype) / 4 - context.workspace.bytes() / 4);
  job.patch = context.TakeScratch<float>(workers, cut.patch());
  job.shares = EvenShares(job.splits, workers, strips.num_pieces);

  if (strips.overhangs) context.Clear({job.sums, DType::kFloat32}, job.splits * weights);
  context.Run(BuildForLanes(context.build, strips.widest).ConvFilterGrad, job,
              job.splits * job.shares, workers);
  if (in_place) return;
  context.Run(context.build.SumPartials,
              Partials{weights, job.splits, weights, {job.sums}, {args.dfilters}},
              CeilDiv(weights, Partials::kTaskFeatures), workers);
}

}  // namespace tfbs::cpu
