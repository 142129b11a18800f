// Kernel arguments of the ops on block-sparse weights. Blocks are [num_blocks, rows, columns].
// The part of a block that overhangs the matrix may hold anything, and is zero in a result.
#ifndef TFBS_CORE_MATMUL_ARGS_H_
#define TFBS_CORE_MATMUL_ARGS_H_

#include "core/conv_args.h"
#include "core/weights.h"

namespace tfbs {

// Some neighbouring outputs of a product, as a tensor of their own.
struct ResultPart {
  Output y;
  int64_t first, width;
  Activation activation;
};

// Packed weights may be those of several products, whose results then take the place of y.
struct ResultParts {
  static constexpr int kMost = 3;

  int count;
  ResultPart list[kMost];
};

// y = activation(x W + bias).
struct MatmulArgs {
  Weights weights;
  Activation activation;
  int64_t rows;
  Input x;
  Input bias;  // optional
  Output y;
  Output preactivation;  // optional
  Input x_scales = {};   // if x is int8 already, the scale of each of its rows
  RowGroups groups = {};
  ResultParts parts = {};

  // The part that holds `output`. Without parts that is y, which is `outputs` wide.
  TFBS_INLINE ResultPart PartWith(int64_t output, int64_t outputs) const {
    for (int i = 0; i < parts.count; ++i) {
      if (output < parts.list[i].first + parts.list[i].width) return parts.list[i];
    }
    return {y, 0, outputs, activation};
  }
};

// y = activation(conv(x * gains) + bias + residual), with the channels last. It is a product that
// has a row for each output position, whose inputs are the channels of each tap in turn.
struct PackedConvArgs {
  MatmulArgs product;  // whose x is the images
  ConvGeometry geometry;
  int64_t channels;
  Input residual;  // optional
  Input gains;     // optional; [batch, channels]
  // Optional; float32, one for each output. The activation is then a leaky relu with these slopes.
  Input slopes;

  // Whether the images already are the rows of that product, so that nothing need be gathered.
  TFBS_INLINE bool IsProduct() const { return !gains && geometry.IsPointwise(); }
};

// A 1 x 1 convolution and a depthwise one of its result, as in MobileNetV2's blocks. The expanded
// image between them is not given: the first lacks its y, and the second its x.
struct ExpandedDepthwiseArgs {
  PackedConvArgs expansion;
  ChannelwiseArgs depthwise;

  int64_t ExpandedBytes() const {
    return expansion.product.rows * depthwise.channels * SizeOf(depthwise.y.dtype);
  }
  // Gives both convolutions this place for the expanded image, so that they can run one by one.
  ExpandedDepthwiseArgs Through(void* expanded) const {
    ExpandedDepthwiseArgs whole = *this;
    whole.expansion.product.y = {expanded, depthwise.y.dtype};
    whole.depthwise.x = {expanded, depthwise.y.dtype};
    return whole;
  }
};

// The layout's blocks of a^T b, for each group.
struct SampledMatmulArgs {
  const LayoutPlan* plan;
  int64_t rows;
  Input a, b;
  Output blocks;
  RowGroups groups = {};
};

// The gradient of activation(z + bias), on [outer, width, inner] with the bias along width.
struct EpilogueGradArgs {
  Activation activation;
  int64_t outer, width, inner;
  Input dy;
  Input saved;   // y or the preactivation for relu, and the preactivation for the others
  Output dz;     // present with an activation
  Output dbias;  // optional; the sum of dz before it is rounded
};

// y = gain * w / sqrt(max(sum(w^2), epsilon)) for each output feature, on [taps, weights].
struct L2NormalizeArgs {
  Connections connections;
  int64_t taps;
  float epsilon;
  Input weights;
  Input gain;  // optional
  Output y;
};

struct L2NormalizeGradArgs {
  Connections connections;
  int64_t taps;
  float epsilon;
  Input dy, weights;
  Input gain;  // optional
  Output dweights;
  Output dgain;  // present with gain
};

// One kernel serves both: without dy, it writes y.
TFBS_INLINE L2NormalizeGradArgs WithoutDy(const L2NormalizeArgs& args) {
  return {args.connections, args.taps, args.epsilon, {}, args.weights, args.gain, args.y, {}};
}

}  // namespace tfbs

#endif  // TFBS_CORE_MATMUL_ARGS_H_
