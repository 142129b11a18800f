#include "cuda/launch/columns.h"

#include <algorithm>

#include "cuda/launch/launchers.h"

namespace tfbs::cuda {
namespace {

int ColumnLanes(int64_t inner) { return PowerOfTwo(inner / 2 + 1, 32); }

ColumnSums BiasSums(const EpilogueGradArgs& args, Workspace& workspace) {
  return {{args.dbias}, ColumnParts(args.outer, args.width, args.inner), args.width, workspace};
}

}  // namespace

ColumnSums::ColumnSums(std::array<Output, 3> outputs, int64_t most_parts, int64_t width,
                       Workspace& workspace)
    : outputs_(outputs), width_(width) {
  for (int k = 0; k < 3; ++k) {
    if (outputs[k]) partials_[k] = workspace.Take<float>(most_parts * width);
  }
}

Status ColumnSums::Finish(int64_t parts, DType dtype, const Queue& queue) const {
  if (parts == 0) {
    for (const Output& output : outputs_) TFBS_RETURN_IF_ERROR(queue.Clear(output, width_));
    return {};
  }
  if (!outputs_[0] && !outputs_[1] && !outputs_[2]) return {};
  // Few columns of many parts need more threads a column to fill the machine.
  const int lanes = parts <= 16 || width_ >= 1 << 17 ? kColumnThreads : width_ >= 8192 ? 32 : 8;
  return queue.Launch({std::string("sum_partials_") + Suffix(dtype), CeilDiv(width_, lanes),
                       kColumnThreads, 3 * 4 * kColumnThreads},
                      SumPartialsParameters{{partials_[0], partials_[1], partials_[2]},
                                            {outputs_[0], outputs_[1], outputs_[2]},
                                            parts,
                                            width_,
                                            lanes});
}

int64_t ColumnParts(int64_t outer, int64_t width, int64_t inner) {
  if (outer * width * inner == 0) return 0;
  // Enough threads to fill the machine, each with at least 8 positions.
  const int lanes = ColumnLanes(inner);
  const int64_t threads = RoundUp(CeilDiv(width * lanes, inner == 1 ? 8 : 1), 32);
  return std::min(CeilDiv(outer * inner, 8 * lanes),
                  CeilDiv(kNominalMultiprocessors * 2048, threads));
}

ColumnGrid MakeColumnGrid(int64_t outer, int64_t width, int64_t inner, int vector,
                          const ColumnSums& sums) {
  const int lanes = ColumnLanes(inner);
  const int64_t parts = ColumnParts(outer, width, inner);
  return {outer,
          width,
          inner,
          parts,
          parts ? CeilDiv(outer * inner, parts) : 0,
          CeilDiv(width / vector * lanes, kColumnThreads),
          lanes,
          {sums.partials(0), sums.partials(1), sums.partials(2)}};
}

void Reserve(const EpilogueGradArgs& args, Workspace& workspace) { BiasSums(args, workspace); }

Status Launch(const EpilogueGradArgs& args, Workspace workspace, const Queue& queue) {
  const ColumnSums sums = BiasSums(args, workspace);
  const int vector = 16 / SizeOf(args.dy.dtype);
  const bool wide =
      args.inner == 1 && args.width % vector == 0 && Aligned(args.dy, args.saved, args.dz);
  const ColumnGrid grid =
      MakeColumnGrid(args.outer, args.width, args.inner, wide ? vector : 1, sums);
  const std::string kernel = wide ? "epilogue_grad_streamed_" : "epilogue_grad_strided_";
  TFBS_RETURN_IF_ERROR(queue.Launch(
      {kernel + Suffix(args.dy.dtype), grid.parts * grid.blocks_per_part, kColumnThreads},
      EpilogueGradParameters{args, grid}));
  return sums.Finish(grid.parts, args.dy.dtype, queue);
}

}  // namespace tfbs::cuda
