// Weight gradients. They have few outputs and a long sum, which is split to fill the machine.
#include <algorithm>

#include "cuda/launch/channels.h"
#include "cuda/launch/columns.h"
#include "cuda/launch/groups.h"
#include "cuda/launch/launchers.h"
#include "cuda/launch/tiles.h"

namespace tfbs::cuda {
namespace {

ConvFilterGradArgs AsConv(const SampledMatmulArgs& args) {
  return {{args.plan, nullptr}, MatmulGeometry(args.rows), args.a, args.b, args.blocks};
}

int64_t RowsPerPart(const ConvFilterGradArgs& args, const Lines& lines, int64_t rows) {
  const ConvGeometry& geometry = args.geometry;
  const int64_t weights = std::max<int64_t>(geometry.taps() * lines.weights, 1);
  const int64_t tiles = CeilDiv(weights, shapes::tall64::kM * std::min(lines.out_block, 64));
  const int64_t data_bytes =
      SizeOf(args.x.dtype) *
      (geometry.batch * geometry.Volume(&ConvAxis::input) * lines.inputs + rows * lines.outputs);
  const int64_t parts =
      GetTuning().splits
          ? GetTuning().splits
          : std::min({4 * kNominalMultiprocessors / tiles, rows / 256, data_bytes / (4 * weights)});
  return std::clamp<int64_t>(RoundUp(CeilDiv(rows, std::max<int64_t>(parts, 1)), 64), 64, 1 << 29);
}

struct SampledWorkspace {
  const LineTables& tables;
  const LineTable& lines;
  Rows rows;
  GroupTable groups;
  int64_t rows_per_part, parts;
  bool summed;  // the parts are runs of rows, and not groups
  ColumnSums sums;

  SampledWorkspace(const ConvFilterGradArgs& args, const RowGroups& row_groups,
                   Workspace& workspace)
      : tables(LineTables::Of(args.connections)),
        lines(tables.directions[0]),
        rows(MakeRows(args.geometry, GetPhase(args.geometry, false, 0))),
        groups(row_groups, rows.count, workspace),
        rows_per_part(groups ? rows.count : RowsPerPart(args, lines.sizes, rows.count)),
        parts(groups ? groups.count() : CeilDiv(rows.count, rows_per_part)),
        summed(!groups && parts != 1),
        sums({summed ? args.dfilters : Output{}}, parts, args.geometry.taps() * lines.sizes.weights,
             workspace) {}
};

Status LaunchSampled(const ConvFilterGradArgs& args, const RowGroups& groups, bool images,
                     Workspace workspace, const Queue& queue) {
  const SampledWorkspace scratch(args, groups, workspace);
  const LineTable& lines = scratch.lines;
  const DType dtype = args.x.dtype;
  if (scratch.parts > 0 && lines.total() > 0) {
    const void* table = nullptr;
    TFBS_RETURN_IF_ERROR(CheckDepth(lines, args.geometry.taps()));
    TFBS_RETURN_IF_ERROR(queue.Upload(scratch.tables.table, table));
    const Lines& sizes = lines.sizes;
    const Output result =
        scratch.summed ? Output{scratch.sums.partials(0), DType::kFloat32} : args.dfilters;
    GroupIndex index;
    TFBS_RETURN_IF_ERROR(scratch.groups.Build(1, queue, index));
    const bool aligned = FitsWideCopies(lines, scratch.rows, scratch.rows_per_part, dtype) &&
                         sizes.outputs * int64_t{SizeOf(dtype)} % 16 == 0 &&
                         Aligned(args.x, args.dy, result);
    const int64_t terms = lines.total() * sizes.in_block.value * args.geometry.taps();
    const TileChoice tile = ChooseTile(
        {dtype, aligned, sizes.out_block, terms / sizes.count, sizes.count * scratch.parts},
        queue.device(), queue.allow_tf32());
    const int64_t tiles = terms / tile.rows + sizes.count;
    TFBS_RETURN_IF_ERROR(queue.Launch(
        tile.Config(images && !tile.gathers ? "sampled_conv" : "sampled",
                    scratch.parts * tiles * CeilDiv(sizes.out_block, tile.columns), images),
        SampledParameters{lines.In(table), scratch.rows, tiles, scratch.rows_per_part, args.x,
                          args.dy, result, index}));
  }
  return scratch.sums.Finish(scratch.parts, dtype, queue);
}

struct MovedGrad {
  ChannelsLast x, dy;
  ConvFilterGradArgs args;

  MovedGrad(const ConvFilterGradArgs& a, Workspace& workspace)
      : x(a.x, a.connections, a.geometry, true, workspace),
        dy(a.dy, a.connections, a.geometry, false, workspace),
        args{a.connections, a.geometry, x.input(), dy.input(), a.dfilters} {
    args.geometry.channels_first = false;
  }
};

}  // namespace

void Reserve(const ConvFilterGradArgs& args, Workspace& workspace) {
  const bool moves = MovesChannels(args.connections, args.geometry, args.x.dtype);
  SampledWorkspace(moves ? MovedGrad(args, workspace).args : args, {}, workspace);
}

Status Launch(const ConvFilterGradArgs& args, Workspace workspace, const Queue& queue) {
  if (!MovesChannels(args.connections, args.geometry, args.x.dtype)) {
    return LaunchSampled(args, {}, true, workspace, queue);
  }
  const MovedGrad moved(args, workspace);
  TFBS_RETURN_IF_ERROR(moved.x.Read(args.x, queue));
  TFBS_RETURN_IF_ERROR(moved.dy.Read(args.dy, queue));
  return LaunchSampled(moved.args, {}, true, workspace, queue);
}

void Reserve(const SampledMatmulArgs& args, Workspace& workspace) {
  SampledWorkspace(AsConv(args), args.groups, workspace);
}

Status Launch(const SampledMatmulArgs& args, Workspace workspace, const Queue& queue) {
  return LaunchSampled(AsConv(args), args.groups, false, workspace, queue);
}

}  // namespace tfbs::cuda
