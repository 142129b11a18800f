// Convolution, its adjoint and its filter gradient.
//
// Outputs may only take their sizes from shapes, as XLA needs them while it compiles. So the
// adjoint's image size comes from "image", a tensor of shape [*sizes, 0] that holds no data.
#include <algorithm>

#include "core/connections.h"
#include "core/schemas.h"
#include "core/window_op.h"

namespace tfbs {
namespace {

class ConvBase : public WindowOp {
 protected:
  Status Configure(const Attributes& attributes) override {
    may_be_empty_ = false;
    TFBS_RETURN_IF_ERROR(
        attributes.GetChoice("data_format", {"channels_last", "channels_first"}, channels_first_));
    TFBS_RETURN_IF_ERROR(ConfigureWindow(attributes));
    return connections_.Configure(attributes.plan());
  }

  Shape FilterShape(Shape taps) const {
    for (int64_t size : WeightShape(connections_)) taps.push_back(size);
    return taps;
  }

  Status CheckSide(const Tensor& x, bool are_outputs) const {
    return are_outputs ? CheckImages("x", x, Outputs(connections_), "the layout's outputs")
                       : CheckImages("x", x, Inputs(connections_), "the layout's inputs");
  }

  ConnectionsPlan connections_;
};

// The convolution or, if the input "image" is given, its adjoint (the transposed convolution).
class Conv : public ConvBase {
  enum { kX, kFilters, kBias, kImage };
  enum { kY, kPreactivation };

  Status Configure(const Attributes& attributes) override {
    keep_preactivation_ = attributes.Get<bool>("keep_preactivation");
    TFBS_RETURN_IF_ERROR(attributes.GetActivation(activation_));
    return ConvBase::Configure(attributes);
  }

  Status InferOutputs(const Tensors& in, Tensors& out) const override {
    const Tensor& x = in[kX];
    const bool transpose{in[kImage]};
    const int64_t channels = transpose ? Inputs(connections_) : Outputs(connections_);
    const Shape taps = Leading(in[kFilters]);
    TFBS_RETURN_IF_ERROR(CheckSide(x, transpose));
    TFBS_RETURN_IF_ERROR(CheckLike("filters", in[kFilters], x.dtype, FilterShape(taps)));
    TFBS_RETURN_IF_ERROR(CheckParameter("bias", in[kBias], x.dtype, {channels}));
    const Shape given = Sizes(x), sizes = transpose ? Leading(in[kImage]) : given;
    Shape outputs, pads, empty = sizes;
    empty.push_back(0);
    TFBS_RETURN_IF_ERROR(CheckShape("image", in[kImage], empty));
    const Status status = OutputSizes(sizes, taps, outputs, pads);
    if (!status.ok()) return transpose ? status.In("output_shape is impossible") : status;
    if (transpose && !std::equal(given.begin(), given.end(), outputs.begin(), Compatible)) {
      return InvalidArgument("output_shape is impossible: a convolution takes ", ToString(sizes),
                             " to ", ToString(outputs), ", but x has sizes ", ToString(given));
    }
    out[kY] = {x.dtype, ImageShape(x.shape[0], transpose ? sizes : outputs, channels)};
    if (keep_preactivation_) out[kPreactivation] = out[kY];
    return {};
  }

  bool MayPad(const Tensors&, int input, int axis) const override {
    return input == kX && axis == 0;
  }

  Problem Bind(const Tensors& in, const Tensors& out) const override {
    const bool transpose{in[kImage]};
    return ConvArgs{connections_,
                    Geometry(transpose ? out[kY] : in[kX], Leading(in[kFilters])),
                    transpose,
                    activation_,
                    in[kX].in(),
                    in[kFilters].in(),
                    in[kBias].in(),
                    out[kY].out(),
                    out[kPreactivation].out()};
  }

  bool keep_preactivation_;
  Activation activation_;
};

// The gradient of the filters. It takes them as an input only to learn their shape.
class ConvFilterGrad : public ConvBase {
  enum { kX, kDy, kFilters };

  Status InferOutputs(const Tensors& in, Tensors& out) const override {
    const Tensor& x = in[kX];
    const Shape taps = Leading(in[kFilters]);
    Shape outputs, pads;
    TFBS_RETURN_IF_ERROR(CheckSide(x, false));
    TFBS_RETURN_IF_ERROR(CheckLike("filters", in[kFilters], x.dtype, FilterShape(taps)));
    TFBS_RETURN_IF_ERROR(OutputSizes(Sizes(x), taps, outputs, pads));
    out[0] = {x.dtype, FilterShape(taps)};
    return CheckLike("dy", in[kDy], x.dtype,
                     ImageShape(x.shape[0], outputs, Outputs(connections_)));
  }

  bool MayPad(const Tensors&, int input, int axis) const override {
    return input != kFilters && axis == 0;
  }

  Problem Bind(const Tensors& in, const Tensors& out) const override {
    return ConvFilterGradArgs{connections_, Geometry(in[kX], Leading(in[kFilters])), in[kX].in(),
                              in[kDy].in(), out[0].out()};
  }
};

AttributeMap WithConvDefaults(AttributeMap own) {
  own.insert({{"layout", kPlan}, {"data_format", std::string("channels_last")}});
  return WindowOp::WithDefaults(own);
}

}  // namespace

OpSchema ConvSchema() {
  return {"Conv",
          "conv",
          {{"x"}, {"filters"}, {"bias", kOptional}, {"image", kOptional}},
          {{"y"}, {"preactivation", kOptional}},
          WithConvDefaults({{"activation", std::string("none")}, {"keep_preactivation", false}}),
          MakeOp<Conv>};
}

OpSchema ConvFilterGradSchema() {
  return {"ConvFilterGrad", "conv filter gradient", {{"x"}, {"dy"}, {"filters"}},
          {{"dfilters"}},   WithConvDefaults({}),   MakeOp<ConvFilterGrad>};
}

}  // namespace tfbs
