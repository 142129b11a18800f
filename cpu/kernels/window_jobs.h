// What the launchers tell the kernels that read an image tap by tap, with its channels last.
#ifndef TFBS_CPU_KERNELS_WINDOW_JOBS_H_
#define TFBS_CPU_KERNELS_WINDOW_JOBS_H_

#include "core/elementwise_args.h"
#include "core/group_norm.h"
#include "cpu/kernels/matmul_jobs.h"

namespace tfbs::cpu {

struct ImageWindow {
  ConvGeometry geometry;
  int64_t channels;
  const int64_t* shifts;  // for each tap, how many input positions it lies after the first

  // A run is the taps that read neighbouring positions: those of the last axis, unless it is
  // dilated.
  TFBS_INLINE int64_t RunTaps() const {
    return geometry.axes[2].dilation == 1 ? geometry.axes[2].taps : 1;
  }
};

// A task is some neighbouring output positions, or for the mean of an image some of its channels.
struct ChannelwiseJob {
  static constexpr int kPositions = 6;  // that the microkernel takes at once
  static constexpr int kMeanChannels = 32;

  ChannelwiseArgs args;
  ImageWindow window;
  int64_t positions, task_positions;
  bool slides;                   // whether depthwise_3x3.cc takes it
  const void* zeros;             // one for each channel
  Scratch<const void*> sources;  // [taps, kPositions]
};

// A task of group norm takes up to this many channels of one run of positions.
inline constexpr int kGroupNormChannels = 128;

// A piece is as many whole rows as fit, or else a slice of one. A task is some neighbouring pieces.
struct ElementwiseJob {
  static constexpr int64_t kMostPiece = 512;  // elements

  ElementwiseArgs args;
  int64_t piece_rows, pieces, tasks;
  Scratch<float> values;  // [instructions, kMostPiece]
};

}  // namespace tfbs::cpu

#endif  // TFBS_CPU_KERNELS_WINDOW_JOBS_H_
