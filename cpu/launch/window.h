// Shared by the launchers that move a window over an image.
#ifndef TFBS_CPU_LAUNCH_WINDOW_H_
#define TFBS_CPU_LAUNCH_WINDOW_H_

#include "cpu/launch/context.h"

namespace tfbs::cpu {

// Builds the table of tap offsets that WindowWalk reads, in the workspace. While the workspace is
// being sized, it only reserves the room.
inline ImageWindow TakeWindow(const ConvGeometry& geometry, int64_t channels, Context& context) {
  int64_t* const shifts = context.workspace.Take<int64_t>(geometry.taps());
  int64_t* shift = shifts;
  const auto& [a, b, c] = geometry.axes;
  for (int64_t i = 0; !context.sizing() && i < a.taps; ++i) {
    for (int64_t j = 0; j < b.taps; ++j) {
      for (int64_t k = 0; k < c.taps; ++k) {
        *shift++ = (i * a.dilation * b.input + j * b.dilation) * c.input + k * c.dilation;
      }
    }
  }
  return {geometry, channels, shifts};
}

// Whether the faster kernel of depthwise_lines.cc takes these filters.
inline bool SuitsLines(const ChannelwiseArgs& args) {
  const ConvAxis& axis = args.geometry.axes[2];
  return args.filters.dtype == DType::kFloat32 && axis.dilation == 1 && axis.stride <= 2 &&
         (axis.taps == 3 || axis.taps == 5 || axis.taps == 7);
}

// Whether the still faster one of depthwise_3x3.cc takes them, on an image of so many channels. It
// goes along the lines a vector at a time. That is slower if a vector is less than a cache line, or
// if the vectors lie far apart.
inline bool SuitsSliding(const ChannelwiseArgs& args, int64_t channels, const Build& build) {
  const ConvAxis &height = args.geometry.axes[1], &width = args.geometry.axes[2];
  return SuitsLines(args) && args.geometry.IsFlat() && height.taps == 3 && width.taps == 3 &&
         height.dilation == 1 && height.stride == width.stride && build.lanes == 16 &&
         channels <= 64;
}

}  // namespace tfbs::cpu

#endif  // TFBS_CPU_LAUNCH_WINDOW_H_
