// What the launchers of the kernels on packed weights share.
#ifndef TFBS_CPU_LAUNCH_PANEL_KERNELS_H_
#define TFBS_CPU_LAUNCH_PANEL_KERNELS_H_

#include "cpu/launch/context.h"

namespace tfbs::cpu {

// The widest vector, by which a kernel may round up its scratch.
inline constexpr int64_t kMostLanes = 16;

// The parts of a job that follow from the arguments alone.
PanelJob PanelJobFor(const MatmulArgs& args);

// The number of weights that one group of rows has.
inline int64_t CountWeights(const PanelJob& job) {
  if (!job.starts) return job.x_stride * job.outputs;
  return int64_t{job.starts[CeilDiv(job.outputs, kTileSide)]} * kTileSize;
}

// Each of these runs a float32 convolution with a kernel of its own, or gives false if that kernel
// does not suit it. The batch plays no part in the choice, since the kernels differ in the last
// bits.
bool TryWinograd(const PanelJob& job, Context& context);
bool TryDirectConv(PanelJob job, Context& context);

}  // namespace tfbs::cpu

#endif  // TFBS_CPU_LAUNCH_PANEL_KERNELS_H_
