// Matmul and convolution.
#include <algorithm>

#include "cuda/launch/channels.h"
#include "cuda/launch/groups.h"
#include "cuda/launch/launchers.h"
#include "cuda/launch/tiles.h"

namespace tfbs::cuda {
namespace {

// Queues one phase; `p` lacks only what depends on the tile.
Status LaunchProduct(ProductParameters p, const LineTable& lines, bool transpose, bool images,
                     const GroupTable& groups, const Queue& queue) {
  TFBS_RETURN_IF_ERROR(CheckDepth(lines, p.rows.all_taps.value));
  const DType dtype = p.x.dtype;
  const Epilogue& epilogue = p.epilogue;
  const bool aligned =
      FitsWideCopies(lines, p.rows, shapes::tall64::kM, dtype) && Aligned(p.x, p.weights);
  const TileChoice tile =
      ChooseTile({dtype, aligned, p.lines.out_block, p.rows.count / groups.count(),
                  p.num_segments * groups.count()},
                 queue.device(), queue.allow_tf32());
  TFBS_RETURN_IF_ERROR(groups.Build(tile.rows, queue, p.groups));
  p.wide_stores =
      p.lines.outputs % 4 == 0 && Aligned(epilogue.y, epilogue.preactivation, epilogue.bias);
  std::string family = images ? "conv" : "matmul";
  if (transpose) family += "_t";
  const int64_t blocks =
      groups.MostTiles(tile.rows) * p.num_segments * CeilDiv(p.lines.out_block, tile.columns);
  return queue.Launch(tile.Config(tile.gathers ? "product" : family, blocks, images), p);
}

struct MatmulWorkspace {
  const LineTables& tables;
  const LineTable& lines;
  GroupTable groups;
  bool cuts;
  Table::Part<Segment> segments;
  float* partials = nullptr;
  Segment* open_segments = nullptr;
  BlockEntry* open_entries = nullptr;
  char* scaled = nullptr;

  MatmulWorkspace(const MatmulArgs& args, Workspace& workspace)
      : tables(LineTables::Of(args.weights)),
        lines(tables.directions[args.weights.transpose]),
        groups(args.groups, args.rows, workspace) {
    const Lines& sizes = lines.sizes;
    const int element = SizeOf(args.x.dtype);
    // Cutting pays if the longest line would outlast a fair share of all the work.
    const double runs = CeilDiv(args.rows, shapes::tall64::kM);
    const double sums = 1.0 * lines.slots * args.rows * sizes.out_block;
    cuts = lines.slots > 0 && !args.groups.sizes &&
           runs * lines.total() < 4.0 * kNominalMultiprocessors * lines.longest &&
           4 * sums < 1.0 * element * args.rows * (int64_t{sizes.inputs} + sizes.outputs) +
                          (args.weights.gate ? 0 : element * sizes.weights);
    segments = cuts ? lines.cut : lines.whole;
    if (cuts) partials = workspace.Take<float>(sums);
    if (!args.weights.gate) return;
    open_segments = workspace.Take<Segment>(segments.size);
    open_entries = workspace.Take<BlockEntry>(lines.entries.size);
    scaled = workspace.Take<char>(element * sizes.weights);
  }
};

// A product with parts first writes its whole result, without the activation, to the workspace.
MatmulArgs WithoutParts(MatmulArgs args, Workspace& workspace) {
  args.y.data =
      workspace.Take<char>(args.rows * args.weights.index->outputs() * SizeOf(args.y.dtype));
  args.activation = Activation::kNone;
  args.parts.count = 0;
  return args;
}

Status LaunchParts(const MatmulArgs& args, Workspace workspace, const Queue& queue) {
  const MatmulArgs whole = WithoutParts(args, workspace);
  TFBS_RETURN_IF_ERROR(Launch(whole, workspace, queue));
  for (int i = 0; i < args.parts.count; ++i) {
    const ResultPart& part = args.parts.list[i];
    TFBS_RETURN_IF_ERROR(
        queue.Launch({std::string("part_") + Suffix(part.y.dtype),
                      CeilDiv(args.rows * part.width, kHelperThreads), kHelperThreads},
                     PartParameters{{whole.y.data, whole.y.dtype},
                                    args.rows,
                                    args.weights.index->outputs(),
                                    part.first,
                                    part.width,
                                    {part.activation, {}, part.y, {}}}));
  }
  return {};
}

struct MovedConv {
  ChannelsLast x, y, preactivation;

  MovedConv(const ConvArgs& a, Workspace& workspace)
      : x(a.x, a.connections, a.geometry, !a.transpose, workspace),
        y(a.y, a.connections, a.geometry, a.transpose, workspace),
        preactivation(a.preactivation, a.connections, a.geometry, a.transpose, workspace) {}
};

}  // namespace

void Reserve(const MatmulArgs& args, Workspace& workspace) {
  if (args.parts.count) return Reserve(WithoutParts(args, workspace), workspace);
  if (args.weights.scales) return ReserveInt8(args, workspace);
  MatmulWorkspace(args, workspace);
}

Status Launch(const MatmulArgs& args, Workspace workspace, const Queue& queue) {
  if (args.rows == 0) return {};
  if (args.parts.count) return LaunchParts(args, workspace, queue);
  if (args.groups.sizes) {  // for the rows past the last group
    const int64_t size = args.rows * args.weights.index->lines(args.weights.transpose).outputs;
    TFBS_RETURN_IF_ERROR(queue.Clear(args.y, size));
    TFBS_RETURN_IF_ERROR(queue.Clear(args.preactivation, size));
    if (args.groups.count == 0) return {};
  }
  if (args.weights.scales) return LaunchInt8(args, workspace, queue);
  const MatmulWorkspace scratch(args, workspace);
  const void* table = nullptr;
  TFBS_RETURN_IF_ERROR(queue.Upload(scratch.tables.table, table));
  const ConvGeometry geometry = MatmulGeometry(args.rows);
  const std::string suffix = Suffix(args.x.dtype);
  ProductParameters p{scratch.lines.In(table),
                      MakeRows(geometry, GetPhase(geometry, false, 0)),
                      scratch.segments.In(table),
                      static_cast<int>(scratch.segments.size),
                      args.x,
                      args.weights.values,
                      {args.activation, args.bias, args.y, args.preactivation},
                      false,
                      scratch.partials};
  if (args.weights.gate && p.lines.weights > 0) {
    const int64_t blocks = args.weights.index->num_blocks(), block_size = p.lines.weights / blocks;
    const int64_t warps = std::max<int64_t>(
        p.num_segments, std::min<int64_t>(blocks * CeilDiv(block_size, kGateRun), 1 << 16));
    TFBS_RETURN_IF_ERROR(
        queue.Launch({"gate_" + suffix, CeilDiv(32 * warps, kHelperThreads), kHelperThreads},
                     GateParameters{p.segments,
                                    p.lines.entries,
                                    p.num_segments,
                                    blocks,
                                    block_size,
                                    args.weights.gate,
                                    args.weights.values,
                                    scratch.open_segments,
                                    scratch.open_entries,
                                    {scratch.scaled, args.x.dtype}}));
    p.segments = scratch.open_segments;
    p.lines.entries = scratch.open_entries;
    p.weights.data = scratch.scaled;
  }
  TFBS_RETURN_IF_ERROR(
      LaunchProduct(p, scratch.lines, args.weights.transpose, false, scratch.groups, queue));
  if (!scratch.cuts) return {};
  const Table::Part<Segment>& joins = scratch.lines.joins;
  return queue.Launch(
      {"join_" + suffix, CeilDiv(joins.size * args.rows * p.lines.out_block, kHelperThreads),
       kHelperThreads},
      JoinParameters{joins.In(table), joins.size, args.rows, p.lines.outputs, p.lines.out_block,
                     p.partials, p.epilogue});
}

void Reserve(const ConvArgs& args, Workspace& workspace) {
  if (MovesChannels(args.connections, args.geometry, args.x.dtype)) MovedConv(args, workspace);
}

Status Launch(const ConvArgs& args, Workspace workspace, const Queue& queue) {
  if (args.geometry.batch == 0) return {};
  if (MovesChannels(args.connections, args.geometry, args.x.dtype)) {
    const MovedConv moved(args, workspace);
    ConvArgs last = args;
    last.geometry.channels_first = false;
    last.x = moved.x.input(), last.y = moved.y.output();
    last.preactivation = moved.preactivation.output();
    TFBS_RETURN_IF_ERROR(moved.x.Read(args.x, queue));
    TFBS_RETURN_IF_ERROR(Launch(last, workspace, queue));
    TFBS_RETURN_IF_ERROR(moved.y.Write(args.y, queue));
    return moved.preactivation.Write(args.preactivation, queue);
  }
  const LineTables& tables = LineTables::Of(args.connections);
  const LineTable& lines = tables.directions[args.transpose];
  const void* table = nullptr;
  TFBS_RETURN_IF_ERROR(queue.Upload(tables.table, table));
  for (int64_t phase = 0; phase < NumPhases(args.geometry, args.transpose); ++phase) {
    const ProductParameters p{
        lines.In(table),
        MakeRows(args.geometry, GetPhase(args.geometry, args.transpose, phase)),
        lines.whole.In(table),
        static_cast<int>(lines.whole.size),
        args.x,
        args.filters,
        {args.activation, args.bias, args.y, args.preactivation},
        false,
        nullptr};
    TFBS_RETURN_IF_ERROR(LaunchProduct(p, lines, args.transpose, true,
                                       GroupTable({}, p.rows.count, workspace), queue));
  }
  return {};
}

}  // namespace tfbs::cuda
