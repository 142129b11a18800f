// What the launchers tell the convolution kernels.
#ifndef TFBS_CPU_KERNELS_CONV_JOBS_H_
#define TFBS_CPU_KERNELS_CONV_JOBS_H_

#include "core/conv_args.h"
#include "cpu/kernels/matmul_jobs.h"

namespace tfbs::cpu {

// One axis of a patch: the source positions that `count` result positions read, each in a slot.
// Normally the slots are one range of neighbouring positions. If strides or dilations would leave
// most of that range unread, the axis is `unfolded` instead, into a run of `count` slots for each
// tap.
struct PatchAxis {
  PatchAxis() = default;
  TFBS_INLINE PatchAxis(const PhaseAxis& axis, int64_t count, bool unfolded) {
    const int64_t reach = int64_t{axis.taps - 1} * axis.dilation;
    runs = unfolded ? axis.taps : 1;
    length = unfolded ? count : (count - 1) * axis.stride + (reach < 0 ? -reach : reach) + 1;
    source_step = unfolded ? axis.stride : 1;
    first_slot = unfolded || reach > 0 ? 0 : -reach;
    position_step = unfolded ? 1 : axis.stride;
    tap_step = unfolded ? count : axis.dilation;
  }

  TFBS_INLINE int64_t slots() const { return runs * length; }

  int64_t runs, length, source_step;
  // Position i finds its tap t in slot first_slot + i * position_step + t * tap_step.
  int64_t first_slot, position_step, tap_step;
};

// The result positions of a phase, cut into boxes. Of four axes, the first is the batch.
struct Boxes {
  static constexpr int64_t kMaxPositions = 256;

  int64_t sides[4], counts[4];
  bool unfolded[3];
  int64_t pitch;  // from one slot of a patch to the next

  TFBS_INLINE int64_t size() const { return counts[0] * counts[1] * counts[2] * counts[3]; }
};

// A task is one box of every phase, for a share of the strips.
struct ConvJob {
  ConvArgs args;
  Strips strips;
  Boxes boxes;
  int64_t shares;
  Scratch<float> patch;
};

// A task is a share of the pieces, summed over a split of the boxes. The splits, and so the order
// of every sum, depend on the problem alone.
struct ConvFilterGradJob {
  ConvFilterGradArgs args;
  Strips strips;
  Boxes boxes;
  int64_t splits, shares;
  Scratch<float> patch;
  float* sums;  // [splits, taps, weights]
};

}  // namespace tfbs::cpu

#endif  // TFBS_CPU_KERNELS_CONV_JOBS_H_
