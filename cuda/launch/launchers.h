// For each problem, Reserve counts its workspace and Launch queues its kernels.
#ifndef TFBS_CUDA_LAUNCH_LAUNCHERS_H_
#define TFBS_CUDA_LAUNCH_LAUNCHERS_H_

#include "core/problem.h"
#include "core/workspace.h"
#include "cuda/launch/queue.h"

namespace tfbs::cuda {

#define TFBS_DECLARE_LAUNCHER(Args)                     \
  void Reserve(const Args& args, Workspace& workspace); \
  Status Launch(const Args& args, Workspace workspace, const Queue& queue)

TFBS_DECLARE_LAUNCHER(MatmulArgs);
TFBS_DECLARE_LAUNCHER(SampledMatmulArgs);
TFBS_DECLARE_LAUNCHER(ConvArgs);
TFBS_DECLARE_LAUNCHER(ConvFilterGradArgs);
TFBS_DECLARE_LAUNCHER(PackedConvArgs);
TFBS_DECLARE_LAUNCHER(ChannelwiseArgs);
TFBS_DECLARE_LAUNCHER(ExpandedDepthwiseArgs);
TFBS_DECLARE_LAUNCHER(ConcatArgs);
TFBS_DECLARE_LAUNCHER(GroupNormArgs);
TFBS_DECLARE_LAUNCHER(RecurrenceArgs);
TFBS_DECLARE_LAUNCHER(ElementwiseArgs);
TFBS_DECLARE_LAUNCHER(EpilogueGradArgs);
TFBS_DECLARE_LAUNCHER(L2NormalizeArgs);
TFBS_DECLARE_LAUNCHER(L2NormalizeGradArgs);
TFBS_DECLARE_LAUNCHER(NormArgs);
TFBS_DECLARE_LAUNCHER(NormGradArgs);
TFBS_DECLARE_LAUNCHER(AttentionArgs);
TFBS_DECLARE_LAUNCHER(AttentionGradArgs);

#undef TFBS_DECLARE_LAUNCHER

// Those of a matmul pass int8 weights on to these.
void ReserveInt8(const MatmulArgs& args, Workspace& workspace);
Status LaunchInt8(const MatmulArgs& args, Workspace workspace, const Queue& queue);

}  // namespace tfbs::cuda

#endif  // TFBS_CUDA_LAUNCH_LAUNCHERS_H_
