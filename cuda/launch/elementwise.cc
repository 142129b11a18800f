// Runs an elementwise program with a thread for each element.
#include "cuda/kernels/programs.h"
#include "cuda/launch/launchers.h"

namespace tfbs::cuda {

void Reserve(const ElementwiseArgs&, Workspace&) {}

Status Launch(const ElementwiseArgs& args, Workspace, const Queue& queue) {
  return queue.Launch({std::string("elementwise_") + Suffix(args.y.dtype),
                       CeilDiv(args.rows * args.channels, kProgramThreads), kProgramThreads,
                       int64_t{args.instructions} * kProgramThreads * 4},
                      args);
}

}  // namespace tfbs::cuda
