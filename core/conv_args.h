// Kernel arguments of convolution. Filters are [taps, weights], with the taps in row-major order.
#ifndef TFBS_CORE_CONV_ARGS_H_
#define TFBS_CORE_CONV_ARGS_H_

#include "core/types.h"

namespace tfbs {

class GroupPlan;
class LayoutPlan;

// Output position q reads input position q * stride - pad + tap * dilation, or zero outside the
// image. "Input" and "output" are always those of the convolution, not of its transpose.
struct ConvAxis {
  int32_t input = 1, output = 1, taps = 1, stride = 1, dilation = 1, pad = 0;

  // How many input positions one window spans.
  TFBS_INLINE int64_t extent() const { return (taps - int64_t{1}) * dilation + 1; }
};

// Images of fewer than three axes get leading axes of size 1. Padded sizes, the positions of one
// image and the number of taps are each at most kMaxExtent.
struct ConvGeometry {
  static constexpr int64_t kMaxExtent = 1 << 30;

  int64_t batch = 0;
  ConvAxis axes[3];
  bool channels_first = false;

  TFBS_INLINE int64_t Volume(int32_t ConvAxis::* size) const {
    return int64_t{axes[0].*size} * (axes[1].*size) * (axes[2].*size);
  }
  TFBS_INLINE int64_t taps() const { return Volume(&ConvAxis::taps); }
  // Whether each output reads its own position alone.
  TFBS_INLINE bool IsPointwise() const {
    bool is_pointwise = true;
    for (const ConvAxis& axis : axes) {
      is_pointwise &= axis.taps == 1 && axis.stride == 1 && axis.input == axis.output;
    }
    return is_pointwise;
  }
  // Whether the first axis plays no part, as with images of one or two axes.
  TFBS_INLINE bool IsFlat() const {
    return axes[0].input == 1 && axes[0].output == 1 && axes[0].taps == 1 && axes[0].pad == 0;
  }
};

// Which channels are connected: exactly one of the two.
struct Connections {
  const LayoutPlan* layout;
  const GroupPlan* groups;
};

// y = activation(conv(x) + bias), or with the convolution's adjoint.
struct ConvArgs {
  Connections connections;
  ConvGeometry geometry;
  bool transpose;
  Activation activation;
  Input x, filters;
  Input bias;  // optional
  Output y;
  Output preactivation;  // optional
};

// The filter gradient, from the convolution's input and the gradient of its output.
struct ConvFilterGradArgs {
  Connections connections;
  ConvGeometry geometry;
  Input x, dy;
  Output dfilters;
};

// How the values in a window are combined. For kImageMean the window is the whole image.
enum class Reduction : int32_t { kMax, kMean, kImageMean, kWeightedSum };

// Depthwise convolution and pooling, which treat each channel separately. The channels are the last
// axis of the images.
struct ChannelwiseArgs {
  ConvGeometry geometry;
  int64_t channels;
  Reduction reduction;
  bool skips_padding;  // or else it counts as zeros
  Activation activation;
  Input x;
  Input filters;  // [taps, channels], for kWeightedSum
  Input bias;     // optional
  Output y;
  Input slopes = {};  // optional; as in PackedConvArgs
};

// Lays the channels of some images side by side, position by position.
struct ConcatArgs {
  static constexpr int kMostParts = 6;

  struct Part {
    Input x;
    int64_t channels;
  };

  int64_t positions, channels;
  int count;
  Part parts[kMostParts];
  Output y;
};

// One axis of a phase: a set of result positions that all use the same taps. A convolution is one
// phase, and its adjoint has one for each position modulo the strides.
// Position i is result position first + i * step. With its tap t, which is filter tap
// first_tap + t * tap_step, it reads source position origin + i * stride + t * dilation.
struct PhaseAxis {
  int32_t positions, first, step;
  int32_t taps, first_tap, tap_step;
  int32_t origin, stride, dilation;
  int32_t source_size, result_size, filter_size;
};

struct ConvPhase {
  PhaseAxis axes[3];
};

// The phases cover each result position once; a phase may have no taps.
int64_t NumPhases(const ConvGeometry& geometry, bool transpose);
ConvPhase GetPhase(const ConvGeometry& geometry, bool transpose, int64_t index);

}  // namespace tfbs

#endif  // TFBS_CORE_CONV_ARGS_H_
