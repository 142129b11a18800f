// Cuts the images of an elementwise program into pieces, and those into tasks.
#include "cpu/launch/launchers.h"

namespace tfbs::cpu {

void Launch(const ElementwiseArgs& args, Context& context) {
  constexpr int64_t kMostPiece = ElementwiseJob::kMostPiece;
  const int64_t size = args.size(), channels = args.channels;
  if (size == 0) return;
  ElementwiseJob job{};
  job.args = args;
  if (2 * channels <= kMostPiece) {
    job.piece = kMostPiece / channels * channels;
    job.run_size = args.vectors ? args.positions * channels : size;
  } else {
    job.piece = std::min(channels, kMostPiece);
    job.run_size = channels;
  }
  job.runs = size / job.run_size;
  job.run_pieces = CeilDiv(job.run_size, job.piece);
  // Each worker should take the part that it wrote in the op before, even if that is little work.
  const int workers = context.Workers((16.0 + 2 * args.instructions) * size / context.build.lanes);
  job.tasks = std::min(job.runs * job.run_pieces, workers == 1 ? 1 : kTasksPerWorker / 2 * workers);
  job.values = context.TakeScratch<float>(workers, args.instructions * kMostPiece);
  context.RunInShares(context.build.Elementwise, job, job.tasks, workers);
}

}  // namespace tfbs::cpu
