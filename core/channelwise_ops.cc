// Depthwise convolution and pooling, on images with their channels last.
#include "core/schemas.h"
#include "core/window_op.h"

namespace tfbs {
namespace {

class DepthwiseConv : public WindowOp {
  enum { kX, kFilters, kBias };

  Status Configure(const Attributes& attributes) override {
    TFBS_RETURN_IF_ERROR(attributes.GetActivation(activation_));
    return ConfigureWindow(attributes);
  }

  Status InferOutputs(const Tensors& in, Tensors& out) const override {
    const Tensor &x = in[kX], &filters = in[kFilters];
    Shape shape = Leading(filters);
    shape.push_back(kUnknownSize);
    TFBS_RETURN_IF_ERROR(CheckFloat("x", x));
    TFBS_RETURN_IF_ERROR(CheckLike("filters", filters, x.dtype, shape));
    const int64_t channels = filters.shape.back();
    TFBS_RETURN_IF_ERROR(CheckImages("x", x, channels, "those of the filters"));
    TFBS_RETURN_IF_ERROR(CheckParameter("bias", in[kBias], x.dtype, {channels}));
    return InferResult(x, Leading(filters), channels, out[0]);
  }

  bool MayPad(const Tensors&, int input, int axis) const override {
    return input == kX && axis == 0;
  }

  Problem Bind(const Tensors& in, const Tensors& out) const override {
    return ChannelwiseArgs{Geometry(in[kX], Leading(in[kFilters])),
                           in[kX].shape.back(),
                           Reduction::kWeightedSum,
                           false,
                           activation_,
                           in[kX].in(),
                           in[kFilters].in(),
                           in[kBias].in(),
                           out[0].out()};
  }

  Activation activation_;
};

// Max and mean pooling. Explicit padding takes part in the result as zeros, while the padding of
// "same" is left out. The kind "image_mean" has no window: it averages each whole image, and leaves
// each spatial axis with a size of 1.
class Pool : public WindowOp {
  Status Configure(const Attributes& attributes) override {
    TFBS_RETURN_IF_ERROR(attributes.GetChoice("kind", {"max", "mean", "image_mean"}, reduction_));
    TFBS_RETURN_IF_ERROR(ConfigureWindow(attributes));
    // Under "same" a dilated window might miss the image.
    for (int64_t size : attributes.Get<Shape>("dilations")) {
      TFBS_RETURN_IF_ERROR(CheckRange("dilations", size, 1, 1));
    }
    return GetTaps(attributes, taps_);
  }

  Status InferOutputs(const Tensors& in, Tensors& out) const override {
    const Tensor& x = in[0];
    TFBS_RETURN_IF_ERROR(CheckImages("x", x, kUnknownSize, ""));
    TFBS_RETURN_IF_ERROR(InferResult(x, taps_, x.shape.back(), out[0]));
    if (reduction_ == Reduction::kImageMean) {
      out[0].shape = ImageShape(x.shape[0], Shape(rank(), 1), x.shape.back());
    }
    return {};
  }

  bool MayPad(const Tensors&, int, int axis) const override { return axis == 0; }

  Problem Bind(const Tensors& in, const Tensors& out) const override {
    ConvGeometry geometry = Geometry(in[0], taps_);
    for (ConvAxis& axis : geometry.axes) {
      if (reduction_ == Reduction::kImageMean) axis = {axis.input, 1, axis.input};
    }
    return ChannelwiseArgs{geometry,          in[0].shape.back(), reduction_, is_same(),
                           Activation::kNone, in[0].in(),         {},         {},
                           out[0].out()};
  }

  Reduction reduction_;
  Shape taps_;
};

}  // namespace

OpSchema DepthwiseConvSchema() {
  return {"DepthwiseConv",
          "depthwise conv",
          {{"x"}, {"filters"}, {"bias", kOptional}},
          {{"y"}},
          WindowOp::WithDefaults({{"activation", std::string("none")}}),
          MakeOp<DepthwiseConv>};
}

OpSchema PoolSchema() {
  return {"Pool",
          "pool",
          {{"x"}},
          {{"y"}},
          WindowOp::WithDefaults({{"kind", std::string("max")}, {"taps", Shape{}}}),
          MakeOp<Pool>};
}

}  // namespace tfbs
