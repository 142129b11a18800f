#include "cuda/kernels/norm.h"

#include <algorithm>
#include <optional>

#include "cuda/launch/catalog.h"
#include "cuda/launch/columns.h"
#include "cuda/launch/launchers.h"

namespace tfbs::cuda {
namespace {

// What decides the kernel, forward or backward.
struct Traits {
  const char* family;
  DType dtype;
  bool aligned, fused;
  int slots;  // parameters in shared memory
};

// The elements of a vector if rows can be read in vectors, or else 1.
int VectorSize(const NormSpec& spec, const Traits& traits) {
  const int vector = 16 / SizeOf(traits.dtype);
  return traits.aligned && spec.inner == 1 && spec.width % vector == 0 ? vector : 1;
}

int64_t NumRows(const NormSpec& spec) { return spec.outer * spec.groups * spec.inner; }

struct Resident {
  LaunchConfig config;
  ResidentGrid grid;
};

// Nothing if rows do not fit in registers, or their parameters in shared memory.
std::optional<Resident> PlanResident(const NormSpec& spec, const Traits& traits, int preferred,
                                     int64_t most_blocks_per_group, const Device& device) {
  if (spec.inner != 1 || RoundUp(spec.outer, 256) * spec.groups > 1 << 30) return {};
  const int64_t capacity = RoundUp(spec.width, 8);
  const int64_t shared_bytes = kTeamScratchBytes + 4 * traits.slots * capacity;
  if (shared_bytes > device.max_shared_bytes) return {};
  const char* kind = VectorSize(spec, traits) == 1 ? "ragged" : traits.fused ? "fused" : "plain";
  // The most elements a thread up to `preferred`, as long as 8 threads still share a row.
  const Kernel* kernel = nullptr;
  int64_t team = 0;
  for (int elements : {8, 16, 32}) {
    if (kernel && team <= kNormThreads && (elements > preferred || spec.width < 8 * elements))
      break;
    const std::string name =
        traits.family + (kind + std::to_string(elements)) + "_" + Suffix(traits.dtype);
    if (const Kernel* found = FindKernel(name))
      kernel = found, team = CeilDiv(spec.width, elements);
  }
  if (team > kNormThreads) return {};
  team = team <= 32 ? PowerOfTwo(team, 32) : RoundUp(team, 32);

  const int teams = std::max<int>(1, 256 / team), threads = teams * team;
  const int64_t resident = std::min<int64_t>(kernel->min_blocks * kNormThreads / threads,
                                             device.max_shared_bytes / shared_bytes);
  const int64_t blocks_per_group =
      std::min({CeilDiv(spec.outer, teams), most_blocks_per_group,
                std::max<int64_t>(1, resident * device.multiprocessors / spec.groups)});
  const int64_t step = blocks_per_group * teams;
  ResidentGrid grid;
  grid.team = team, grid.capacity = capacity, grid.blocks_per_group = blocks_per_group;
  grid.rounds = CeilDiv(spec.outer, step);
  grid.rows = NumRows(spec), grid.row_step = step * spec.groups;
  grid.stride = grid.row_step * spec.width;
  return Resident{{kernel->name, blocks_per_group * spec.groups, threads, shared_bytes}, grid};
}

std::string StreamedKernel(const std::string& family, const NormSpec& spec, const Traits& traits) {
  return family + (VectorSize(spec, traits) > 1 ? "streamed_" : "strided_") + Suffix(traits.dtype);
}

LaunchConfig PlanStreamed(const std::string& family, const NormSpec& spec, const Traits& traits,
                          StreamedGrid& grid) {
  grid.lanes = PowerOfTwo(spec.inner, 32);
  const int threads = 32 * PowerOfTwo(CeilDiv(spec.width * grid.lanes, 32 * 16), kNormThreads / 32);
  return {StreamedKernel(family, spec, traits),
          spec.outer * spec.groups * CeilDiv(spec.inner, grid.lanes), threads, 3 * 4 * threads};
}

// The choice of kernel needs addresses and a device, so there is room for either.
struct GradWorkspace {
  int64_t most_parts;
  ColumnSums sums;
  float* means;

  static int64_t MostParts(const NormSpec& spec) {
    const int64_t features = spec.groups * spec.width;
    const int64_t resident = std::min(CeilDiv(spec.outer, 4), int64_t{features > 8192 ? 256 : 640});
    return std::max(resident, ColumnParts(spec.outer, features, spec.inner));
  }

  GradWorkspace(const NormGradArgs& args, Workspace& workspace)
      : most_parts(MostParts(args.spec)),
        sums({args.dgamma, args.dbeta, args.dbias}, most_parts, args.spec.groups * args.spec.width,
             workspace),
        means(workspace.Take<float>(3 * NumRows(args.spec))) {}
};

}  // namespace

void Reserve(const NormArgs&, Workspace&) {}

Status Launch(const NormArgs& args, Workspace, const Queue& queue) {
  const NormSpec& spec = args.spec;
  if (spec.width * NumRows(spec) == 0) {
    for (const Output& statistic : {args.mean, args.rstd, args.scale}) {
      TFBS_RETURN_IF_ERROR(queue.Clear(statistic, NumRows(spec)));
    }
    return {};
  }
  const Traits traits{"norm_", args.x.dtype,
                      Aligned(args.x, args.gamma, args.beta, args.bias, args.residual,
                              args.smooth_scale, args.y, args.total, args.quantized),
                      args.total || args.quantized || spec.relu,
                      1 + bool{args.beta} + bool{args.bias} + bool{args.quantized}};
  if (const auto resident =
          PlanResident(spec, traits, traits.fused ? 16 : 32, spec.outer, queue.device())) {
    return queue.Launch(resident->config, NormParameters<ResidentGrid>{args, resident->grid});
  }
  NormParameters<StreamedGrid> parameters{args, {}};
  const LaunchConfig config = PlanStreamed(traits.family, spec, traits, parameters.grid);
  return queue.Launch(config, parameters);
}

void Reserve(const NormGradArgs& args, Workspace& workspace) { GradWorkspace(args, workspace); }

Status Launch(const NormGradArgs& args, Workspace workspace, const Queue& queue) {
  const NormSpec& spec = args.spec;
  const DType dtype = args.dy.dtype;
  const GradWorkspace scratch(args, workspace);
  const ColumnSums& sums = scratch.sums;
  if (spec.width * NumRows(spec) == 0) return sums.Finish(0, dtype, queue);
  const bool reads_beta = args.beta && (args.from_output || spec.relu);
  const Traits traits{
      "norm_grad_", dtype,
      Aligned(args.dy, args.saved, args.gamma, args.beta, args.dtotal, args.dx, args.dresidual),
      args.from_output || spec.relu || spec.dropout || args.dtotal || args.dresidual ||
          args.dbias || args.saved.dtype != dtype,
      1 + reads_beta};
  if (const auto resident = PlanResident(spec, traits, 16, scratch.most_parts, queue.device())) {
    TFBS_RETURN_IF_ERROR(queue.Launch(
        resident->config,
        ResidentGradParameters{
            args, resident->grid, {sums.partials(0), sums.partials(1), sums.partials(2)}}));
    return sums.Finish(resident->grid.blocks_per_group, dtype, queue);
  }
  const ColumnGrid columns = MakeColumnGrid(spec.outer, spec.groups * spec.width, spec.inner,
                                            VectorSize(spec, traits), sums);
  StreamedGradParameters parameters{args, {}, columns, scratch.means};
  const LaunchConfig means = PlanStreamed("norm_grad_means_", spec, traits, parameters.grid);
  TFBS_RETURN_IF_ERROR(queue.Launch(means, parameters));
  TFBS_RETURN_IF_ERROR(queue.Launch({StreamedKernel("norm_grad_columns_", spec, traits),
                                     columns.parts * columns.blocks_per_part, kColumnThreads},
                                    parameters));
  return sums.Finish(columns.parts, dtype, queue);
}

}  // namespace tfbs::cuda
