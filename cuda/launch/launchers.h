// For each problem, Reserve counts its workspace and Launch queues its kernels.
#ifndef TFBS_CUDA_LAUNCH_LAUNCHERS_H_
#define TFBS_CUDA_LAUNCH_LAUNCHERS_H_

#include "core/problem.h"
#include "core/workspace.h"
#include "cuda/launch/queue.h"

namespace tfbs::cuda {

template <class Args>
void Reserve(const Args&, Workspace&) {}

template <class Args>
Status Launch(const Args&, Workspace, const Queue&) {
  return Unimplemented("there is no GPU kernel");
}

}  // namespace tfbs::cuda

#endif  // TFBS_CUDA_LAUNCH_LAUNCHERS_H_
