// The table of tap offsets that WindowWalk reads.
#ifndef TFBS_CPU_LAUNCH_WINDOW_H_
#define TFBS_CPU_LAUNCH_WINDOW_H_

#include "cpu/launch/context.h"

namespace tfbs::cpu {

// Builds the table in the workspace. While the workspace is being sized, it only reserves the room.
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

}  // namespace tfbs::cpu

#endif  // TFBS_CPU_LAUNCH_WINDOW_H_
