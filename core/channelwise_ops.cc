// Depthwise convolution and pooling, on images with their channels last.
#include "core/panels.h"
#include "core/schemas.h"
#include "core/window_op.h"

namespace tfbs {
namespace {

class DepthwiseConv : public WindowOp {
  enum { kX, kFilters, kBias, kSlopes };

  Status Configure(const Attributes& attributes) override {
    TFBS_RETURN_IF_ERROR(activation_.Configure(attributes));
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
    TFBS_RETURN_IF_ERROR(activation_.CheckSlopes("slopes", in[kSlopes], channels));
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
                           activation_.without_slopes(),
                           in[kX].in(),
                           in[kFilters].in(),
                           in[kBias].in(),
                           out[0].out(),
                           in[kSlopes].in()};
  }

  ConvActivation activation_;
};

// A depthwise convolution of activation(x W + bias), where W is packed. The window's padding is
// zeros round that result, and not round x.
class ExpandedDepthwiseConv : public WindowOp {
  enum { kX, kTiles, kFilters, kExpansionBias, kBias, kExpansionSlopes, kSlopes };

  Status Configure(const Attributes& attributes) override {
    TFBS_RETURN_IF_ERROR(activation_.Configure(attributes));
    TFBS_RETURN_IF_ERROR(expansion_activation_.Configure(attributes, "expansion_activation"));
    TFBS_RETURN_IF_ERROR(GetTiledPlan(attributes, plan_, tiles_));
    return ConfigureWindow(attributes);
  }

  Status InferOutputs(const Tensors& in, Tensors& out) const override {
    const Tensor &x = in[kX], &filters = in[kFilters];
    const int64_t channels = plan_->outputs();
    Shape shape = Leading(filters);
    shape.push_back(channels);
    TFBS_RETURN_IF_ERROR(CheckImages("x", x, plan_->inputs(), "the weights' inputs"));
    TFBS_RETURN_IF_ERROR(
        CheckLike("the packed weights", in[kTiles], x.dtype, {tiles_, kTileSide, kTileSide}));
    TFBS_RETURN_IF_ERROR(CheckLike("filters", filters, x.dtype, shape));
    TFBS_RETURN_IF_ERROR(CheckParameter("expansion_bias", in[kExpansionBias], x.dtype, {channels}));
    TFBS_RETURN_IF_ERROR(
        expansion_activation_.CheckSlopes("expansion_slopes", in[kExpansionSlopes], channels));
    TFBS_RETURN_IF_ERROR(CheckParameter("bias", in[kBias], x.dtype, {channels}));
    TFBS_RETURN_IF_ERROR(activation_.CheckSlopes("slopes", in[kSlopes], channels));
    return InferResult(x, Leading(filters), channels, out[0]);
  }

  bool MayPad(const Tensors&, int input, int axis) const override {
    return input == kX && axis == 0;
  }

  Problem Bind(const Tensors& in, const Tensors& out) const override {
    const ConvGeometry geometry = Geometry(in[kX], Leading(in[kFilters]));
    ConvGeometry pointwise = geometry;
    for (ConvAxis& axis : pointwise.axes) axis = {axis.input, axis.input};
    const Weights weights{plan_.get(), Packing::kTiles, false, in[kTiles].in()};
    const MatmulArgs product{weights,
                             expansion_activation_.without_slopes(),
                             in[kX].rows(),
                             in[kX].in(),
                             in[kExpansionBias].in(),
                             {},
                             {}};
    return ExpandedDepthwiseArgs{
        {product, pointwise, plan_->inputs(), {}, {}, in[kExpansionSlopes].in()},
        {geometry,
         plan_->outputs(),
         Reduction::kWeightedSum,
         false,
         activation_.without_slopes(),
         {},
         in[kFilters].in(),
         in[kBias].in(),
         out[0].out(),
         in[kSlopes].in()}};
  }

  std::shared_ptr<const LayoutPlan> plan_;
  int64_t tiles_;
  ConvActivation expansion_activation_, activation_;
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
          {{"x"}, {"filters"}, {"bias", kOptional}, {"slopes", kOptional}},
          {{"y"}},
          WindowOp::WithDefaults({{"activation", std::string("none")}}),
          MakeOp<DepthwiseConv>};
}

OpSchema ExpandedDepthwiseConvSchema() {
  return {"ExpandedDepthwiseConv",
          "expanded depthwise conv",
          {{"x"},
           {"tiles"},
           {"filters"},
           {"expansion_bias", kOptional},
           {"bias", kOptional},
           {"expansion_slopes", kOptional},
           {"slopes", kOptional}},
          {{"y"}},
          WindowOp::WithDefaults({{"layout", kPlan},
                                  {"expansion_activation", std::string("none")},
                                  {"activation", std::string("none")}}),
          MakeOp<ExpandedDepthwiseConv>};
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
