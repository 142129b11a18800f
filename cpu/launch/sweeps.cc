// The ops that sweep over rows: the norms, and the gradient of bias and activation.
#include <initializer_list>

#include "cpu/launch/launchers.h"

namespace tfbs::cpu {
namespace {

class Sweep {
 public:
  Sweep(int64_t outer, int64_t groups, int64_t width, int64_t inner, Context& context)
      : context_(context),
        grid_{outer, groups, width, inner, 1, 0, 1},
        features_(groups * width),
        elements_(outer * features_ * inner),
        workers_(context.Workers(0.5 * elements_)) {
    if (elements_ == 0) return;
    // Contiguous tiles fit L1 with those of the other tensors. Strided ones fit L2, as far as runs
    // of a few cache lines allow.
    if (inner == 1) {
      grid_.tile_rows = std::clamp<int64_t>(2048 / width, 1, Grid::kMaxTileRows);
      grid_.tiles = CeilDiv(outer * groups, grid_.tile_rows);
    } else {
      grid_.tile_rows = std::clamp<int64_t>(1024 / width * 64, 64, Grid::kMaxTileRows);
      grid_.tiles = outer * groups * CeilDiv(inner, grid_.tile_rows);
    }
    CutInto(std::min<int64_t>(elements_ / kTaskElements, 32 * workers_));
  }

  const Grid& grid() const { return grid_; }

  // A parameter as float32, or null if it is absent.
  const float* Stage(Input parameter) { return parameter ? Stage(parameter, 0, false) : nullptr; }

  const float* Stage(Input parameter, float offset, bool invert) {
    if (elements_ == 0) return nullptr;
    if (parameter.dtype == DType::kFloat32 && offset == 0 && !invert) {
      return parameter.as<const float>();
    }
    const StageParameterJob job{parameter, offset, invert, features_,
                                context_.workspace.Take<float>(features_)};
    context_.Run(context_.build.StageParameter, job, 1, 1);
    return job.to;
  }

  // Makes the tasks long enough that their rows of partial sums are small beside the data.
  Partials TakePartials(std::initializer_list<Output> results) {
    const int64_t rows = grid_.outer * grid_.inner;
    const int64_t long_tasks = std::max(rows / 64, std::min<int64_t>(rows / 8, 16));
    if (std::any_of(results.begin(), results.end(), [](Output o) { return bool{o}; })) {
      CutInto(std::min({elements_ / kTaskElements, long_tasks, int64_t{1024}}));
    }
    Partials partials{features_, tasks(), RoundUp(features_, 16), {}, {}};
    std::copy(results.begin(), results.end(), partials.results);
    for (int k = 0; k < Partials::kMaxSums; ++k) {
      if (!partials.results[k]) continue;
      partials.sums[k] = context_.workspace.Take<float>(partials.rows * partials.stride);
    }
    return partials;
  }

  template <class Job>
  void Run(Kernel<Job>* kernel, const Job& job) {
    context_.RunInShares(kernel, job, tasks(), workers_);
  }

  void Sum(const Partials& partials) {
    context_.Run(context_.build.SumPartials, partials, CeilDiv(features_, Partials::kTaskFeatures),
                 context_.Workers(0.5 * partials.rows * features_));
  }

 private:
  static constexpr int64_t kTaskElements = 32 << 10;

  int64_t tasks() const { return CeilDiv(grid_.tiles, grid_.task_tiles); }

  void CutInto(int64_t tasks) {
    grid_.task_tiles = std::max<int64_t>(1, CeilDiv(grid_.tiles, std::max<int64_t>(tasks, 1)));
  }

  Context& context_;
  Grid grid_;
  const int64_t features_, elements_;
  const int workers_;
};

Sweep SweepOf(const NormSpec& spec, Context& context) {
  return Sweep(spec.outer, spec.groups, spec.width, spec.inner, context);
}

}  // namespace

void Launch(const NormArgs& args, Context& context) {
  const NormSpec& spec = args.spec;
  if (spec.width == 0 && !context.sizing()) {
    for (Output statistic : {args.mean, args.rstd, args.scale}) {
      if (statistic) std::fill_n(statistic.as<float>(), spec.outer * spec.groups * spec.inner, 0);
    }
  }
  Sweep sweep = SweepOf(spec, context);
  sweep.Run(
      context.build.Norm,
      NormJob{args, sweep.grid(), sweep.Stage(args.gamma, spec.gamma_offset, false),
              sweep.Stage(args.beta), sweep.Stage(args.bias), sweep.Stage(args.smooth_scale)});
}

void Launch(const NormGradArgs& args, Context& context) {
  const NormSpec& spec = args.spec;
  Sweep sweep = SweepOf(spec, context);
  const Partials partials = sweep.TakePartials({args.dgamma, args.dbeta, args.dbias});
  sweep.Run(
      context.build.NormGrad,
      NormGradJob{args, sweep.grid(), sweep.Stage(args.gamma, spec.gamma_offset, false),
                  spec.relu || args.from_output ? sweep.Stage(args.beta) : nullptr,
                  args.from_output ? sweep.Stage(args.gamma, spec.gamma_offset, true) : nullptr,
                  partials});
  sweep.Sum(partials);
}

void Launch(const EpilogueGradArgs& args, Context& context) {
  Sweep sweep(args.outer, 1, args.width, args.inner, context);
  const Partials partials = sweep.TakePartials({args.dbias});
  sweep.Run(context.build.EpilogueGrad, EpilogueGradJob{args, sweep.grid(), partials});
  sweep.Sum(partials);
}

}  // namespace tfbs::cpu
