// What the launchers tell the kernels that sweep over [outer, groups, width, inner].
#ifndef TFBS_CPU_KERNELS_SWEEP_JOBS_H_
#define TFBS_CPU_KERNELS_SWEEP_JOBS_H_

#include "core/matmul_args.h"
#include "core/norm_args.h"

namespace tfbs::cpu {

// A row runs along `width`. A tile is up to `tile_rows` neighbouring rows, few enough to stay in
// the cache over several sweeps. A task is `task_tiles` tiles. None of it depends on the threads.
struct Grid {
  static constexpr int64_t kMaxTileRows = 256;

  int64_t outer, groups, width, inner;
  int64_t tile_rows, tiles, task_tiles;
};

// Per-feature sums. Each task of a sweep fills a row of its own, and SumPartials adds the rows.
struct Partials {
  static constexpr int kMaxSums = 3;
  static constexpr int64_t kTaskFeatures = 512;  // of SumPartials

  int64_t features, rows, stride;
  float* sums[kMaxSums];  // [rows, stride] for each result that is present, otherwise null
  Output results[kMaxSums];
};

// to = from + offset in float32, where an absent `from` is 1.
struct StageParameterJob {
  Input from;
  float offset;
  bool invert;  // gives the reciprocal of that
  int64_t size;
  float* to;
};

struct NormJob {
  NormArgs args;
  Grid grid;
  const float* gain;
  const float *beta, *bias, *smooth_scale;  // null if absent
};

struct NormGradJob {
  enum { kDgamma, kDbeta, kDbias };

  NormGradArgs args;
  Grid grid;
  const float* gain;
  const float* beta;          // null if absent
  const float* inverse_gain;  // with from_output
  Partials partials;
};

struct EpilogueGradJob {
  EpilogueGradArgs args;
  Grid grid;
  Partials partials;
};

}  // namespace tfbs::cpu

#endif  // TFBS_CPU_KERNELS_SWEEP_JOBS_H_
