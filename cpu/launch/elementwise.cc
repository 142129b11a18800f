// Cuts the result of an elementwise program into pieces, and those into tasks.
#include "cpu/launch/launchers.h"

namespace tfbs::cpu {

void Launch(const ElementwiseArgs& args, Context& context) {
  constexpr int64_t kMostPiece = ElementwiseJob::kMostPiece;
  static_assert(ElementwiseArgs::kMostSwappedChannels <= kMostPiece);
  const int64_t size = args.rows * args.channels;
  if (size == 0) return;
  ElementwiseJob job{};
  job.args = args;
  job.piece_rows = std::max<int64_t>(kMostPiece / args.channels, 1);
  job.pieces = CeilDiv(args.rows, job.piece_rows) * CeilDiv(args.channels, kMostPiece);
  // Each worker should take the part that it wrote in the op before, even if that is little work.
  const int workers = context.Workers((16.0 + 2 * args.instructions) * size / context.build.lanes);
  job.tasks = std::min(job.pieces, workers == 1 ? 1 : kTasksPerWorker / 2 * workers);
  job.values = context.TakeScratch<float>(workers, args.instructions * kMostPiece);
  context.RunInShares(context.build.Elementwise, job, job.tasks, workers);
}

}  // namespace tfbs::cpu
