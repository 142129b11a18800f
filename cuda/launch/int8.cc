// The product on int8 weights.
#include "cuda/kernels/int8.h"

#include "cuda/launch/groups.h"
#include "cuda/launch/launchers.h"
#include "cuda/launch/line_tables.h"

namespace tfbs::cuda {
namespace {

struct Int8Workspace {
  GroupTable groups;
  QuantizedRows x;

  Int8Workspace(const MatmulArgs& args, Workspace& workspace)
      : groups(args.groups, args.rows, workspace) {
    x.rows = args.rows;
    x.runs = CeilDiv(args.weights.index->inputs(), kGroupSize);
    x.values = workspace.Take<int8_t>(x.rows * x.runs * kGroupSize);
    x.multipliers = workspace.Take<uint8_t>(x.rows * x.runs);
    x.steps = workspace.Take<float>(x.rows);
  }
};

}  // namespace

void ReserveInt8(const MatmulArgs& args, Workspace& workspace) { Int8Workspace(args, workspace); }

Status LaunchInt8(const MatmulArgs& args, Workspace workspace, const Queue& queue) {
  if (reinterpret_cast<uintptr_t>(args.weights.values.data) % 8) {
    return InvalidArgument("int8 weights must start at a multiple of 8 bytes on a GPU");
  }
  const Int8Workspace scratch(args, workspace);
  const LineTables& tables = LineTables::Of(args.weights);
  const void* table = nullptr;
  TFBS_RETURN_IF_ERROR(queue.Upload(tables.table, table));
  Int8ProductParameters p{tables.directions[0].In(table),
                          scratch.x,
                          {},
                          args.weights.values,
                          args.weights.scales,
                          {args.activation, args.bias, args.y, {}},
                          args.weights.index->outputs() % 4 == 0 && Aligned(args.y)};
  TFBS_RETURN_IF_ERROR(scratch.groups.Build(kInt8Rows, queue, p.groups));
  const std::string suffix = Suffix(args.y.dtype);
  TFBS_RETURN_IF_ERROR(
      queue.Launch({"int8_quantize_" + suffix, CeilDiv(args.rows, kInt8Warps), kInt8Threads},
                   QuantizeParameters{args.x, args.x_scales, p.lines.inputs, scratch.x}));
  const int64_t blocks = scratch.groups.MostTiles(kInt8Rows) * CeilDiv(p.lines.count, kInt8Warps);
  return queue.Launch({"int8_product_" + suffix, blocks, kInt8Threads}, p);
}

}  // namespace tfbs::cuda
