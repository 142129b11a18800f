// Concatenation, whose tasks only copy, and so need no kernel for each instruction set.
#include "cpu/launch/launchers.h"

namespace tfbs::cpu {
namespace {

struct ConcatJob {
  ConcatArgs args;
  int64_t tasks;
};

void CopyPositions(const ConcatJob& job, int64_t task, int) {
  const ConcatArgs& args = job.args;
  const int64_t size = SizeOf(args.y.dtype), share = CeilDiv(args.positions, job.tasks);
  for (int64_t i = task * share; i < std::min((task + 1) * share, args.positions); ++i) {
    char* to = args.y.as<char>() + i * args.channels * size;
    for (int part = 0; part < args.count; ++part) {
      const int64_t bytes = args.parts[part].channels * size;
      std::memcpy(to, args.parts[part].x.as<const char>() + i * bytes, bytes);
      to += bytes;
    }
  }
}

}  // namespace

void Launch(const ConcatArgs& args, Context& context) {
  if (args.channels == 0) return;
  const int workers = context.Workers(8.0 * args.positions * args.channels / context.build.lanes);
  const ConcatJob job{args, std::min(kTasksPerWorker * workers, args.positions)};
  context.RunInShares(CopyPositions, job, job.tasks, workers);
}

}  // namespace tfbs::cpu
