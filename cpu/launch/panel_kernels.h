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

// Whether packed weights have all their tiles.
inline bool IsDense(const PanelJob& job) {
  return CountWeights(job) == RoundUp(job.x_stride, kTileSide) * RoundUp(job.outputs, kTileSide);
}

// Whether each panel reads the same channels at every tap. The channels must be whole tiles.
inline bool TapsHaveTheSameTiles(const PanelJob& job) {
  const int64_t tap_tiles = job.patches.window.channels / kTileSide;
  const int64_t taps = job.patches.window.geometry.taps();
  for (int64_t panel = 0; panel * kTileSide < job.outputs; panel += job.alike[panel]) {
    const int32_t* const sources = job.sources + job.starts[panel];
    const int64_t count = job.starts[panel + 1] - job.starts[panel];
    if (count % taps != 0) return false;
    for (int64_t step = count / taps, i = step; i < count; ++i) {
      if (sources[i] != sources[i - step] + tap_tiles) return false;
    }
  }
  return true;
}

// The product by panels, which takes any job.
void LaunchPanelProduct(const PanelJob& job, Context& context);
// That product, for an int8 convolution that is to gather tiles. It first finds the images' scales.
void LaunchInt8Images(PanelJob job, Context& context);

// A float32 convolution may have a kernel of its own. The batch plays no part in the choice, since
// the kernels differ in the last bits.
bool SuitsWinograd(const PanelJob& job);
// Whether a convolution that suits Winograd's method has a panel with a tap of zeros. Such a tap is
// there to hide its inputs, which that method would mix into the rounding errors.
bool HasMaskedTap(const PanelJob& job);
void LaunchWinograd(const PanelJob& job, Context& context);
// These give false if their kernel does not suit the job.
bool TryDirectProduct(PanelJob job, Context& context);
bool TryShallowConv(const PanelJob& job, Context& context);
bool TryDirectInt8(const PanelJob& job, Context& context);

}  // namespace tfbs::cpu

#endif  // TFBS_CPU_LAUNCH_PANEL_KERNELS_H_
