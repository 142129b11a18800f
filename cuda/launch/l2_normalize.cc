#include "cuda/kernels/columns.h"
#include "cuda/launch/launchers.h"
#include "cuda/launch/tiles.h"

namespace tfbs::cuda {

void Reserve(const L2NormalizeArgs&, Workspace&) {}
void Reserve(const L2NormalizeGradArgs&, Workspace&) {}

Status Launch(const L2NormalizeGradArgs& args, Workspace, const Queue& queue) {
  const LineTables& tables = LineTables::Of(args.connections);
  const void* table = nullptr;
  TFBS_RETURN_IF_ERROR(CheckDepth(tables.directions[0], 1));
  TFBS_RETURN_IF_ERROR(queue.Upload(tables.table, table));
  const Lines lines = tables.directions[0].In(table);
  const ConvGeometry geometry = MatmulGeometry(1);
  return queue.Launch(
      {std::string("l2_normalize_") + Suffix(args.weights.dtype),
       lines.count * CeilDiv(lines.out_block, 32), kColumnThreads, 2 * 4 * kColumnThreads},
      L2NormalizeParameters{lines, MakeRows(geometry, GetPhase(geometry, false, 0)), args.taps,
                            args.epsilon, args.weights, args.gain, args.dy, args.dweights,
                            args.dgain});
}

Status Launch(const L2NormalizeArgs& args, Workspace workspace, const Queue& queue) {
  return Launch(WithoutDy(args), workspace, queue);
}

}  // namespace tfbs::cuda
