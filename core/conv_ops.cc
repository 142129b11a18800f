// Convolution, its adjoint and its filter gradient.
//
// Outputs may only take their sizes from shapes, as XLA needs them while it compiles. So the
// adjoint's image size comes from "image", a tensor of shape [*sizes, 0] that holds no data.
#include <algorithm>

#include "core/connections.h"
#include "core/schemas.h"

namespace tfbs {
namespace {

constexpr int64_t kMaxExtent = ConvGeometry::kMaxExtent;

Status CheckVolume(const char* what, const Shape& sizes) {
  double volume = 1;
  for (int64_t size : sizes) volume *= std::max<int64_t>(size, 1);
  if (volume <= kMaxExtent) return {};
  return InvalidArgument(what, " may have at most ", kMaxExtent, " positions, got ",
                         ToString(sizes));
}

class ConvBase : public Op {
 protected:
  Status Configure(const Attributes& attributes) override {
    strides_ = attributes.Get<Shape>("strides");
    dilations_ = attributes.Get<Shape>("dilations");
    pads_ = attributes.Get<Shape>("pads");
    TFBS_RETURN_IF_ERROR(attributes.GetChoice("padding", {"explicit", "same"}, same_));
    TFBS_RETURN_IF_ERROR(
        attributes.GetChoice("data_format", {"channels_last", "channels_first"}, channels_first_));
    TFBS_RETURN_IF_ERROR(CheckRange("the number of strides", strides_.size(), 1, 3));
    TFBS_RETURN_IF_ERROR(CheckRange("the number of dilations", dilations_.size(), rank(), rank()));
    if (pads_.empty()) pads_.assign(2 * rank(), 0);
    TFBS_RETURN_IF_ERROR(CheckRange("the number of pads", pads_.size(), 2 * rank(), 2 * rank()));
    for (int64_t size : strides_) TFBS_RETURN_IF_ERROR(CheckRange("strides", size, 1, kMaxExtent));
    for (int64_t size : pads_) TFBS_RETURN_IF_ERROR(CheckRange("padding", size, 0, kMaxExtent));
    for (int64_t size : dilations_) {
      TFBS_RETURN_IF_ERROR(CheckRange("dilations", size, 1, kMaxExtent));
    }
    return connections_.Configure(attributes.plan());
  }

  int rank() const { return strides_.size(); }

  Shape Sizes(const Tensor& images) const {
    const auto begin = images.shape.begin() + 1 + channels_first_;
    return {begin, begin + rank()};
  }

  Shape ImageShape(int64_t batch, Shape sizes, int64_t channels) const {
    sizes.insert(channels_first_ ? sizes.begin() : sizes.end(), channels);
    sizes.insert(sizes.begin(), batch);
    return sizes;
  }

  Shape FilterShape(Shape taps) const {
    for (int64_t size : WeightShape(connections_)) taps.push_back(size);
    return taps;
  }

  Status CheckImages(const char* name, const Tensor& images, bool are_outputs) const {
    TFBS_RETURN_IF_ERROR(CheckFloat(name, images));
    if (images.rank() != rank() + 2) {
      return InvalidArgument(name, " must have rank ", rank() + 2, " for ", rank(),
                             " spatial axes, got shape ", ToString(images.shape));
    }
    const int64_t channels = are_outputs ? Outputs(connections_) : Inputs(connections_);
    if (Compatible(images.shape[channels_first_ ? 1 : rank() + 1], channels)) return {};
    return InvalidArgument(name, " must have ", channels, " channels (the layout's ",
                           are_outputs ? "outputs" : "inputs", ") on ",
                           channels_first_ ? "axis 1" : "its last axis", ", got shape ",
                           ToString(images.shape));
  }

  // The convolution's output sizes, and the padding before each axis.
  Status OutputSizes(const Shape& sizes, const Shape& taps, Shape& outputs, Shape& pads) const {
    TFBS_RETURN_IF_ERROR(CheckVolume("an image", sizes));
    TFBS_RETURN_IF_ERROR(CheckVolume("a filter", taps));
    outputs.assign(rank(), kUnknownSize);
    pads.assign(rank(), 0);
    for (int d = 0; d < rank(); ++d) {
      if (taps[d] == 0) return InvalidArgument("a filter needs taps, got ", ToString(taps));
      if (same_ && strides_[d] == 1) outputs[d] = sizes[d];
      if (sizes[d] < 0 || taps[d] < 0) continue;
      const int64_t extent = (taps[d] - 1) * dilations_[d] + 1;
      int64_t padded = sizes[d] + pads_[2 * d] + pads_[2 * d + 1];
      if (same_) {
        outputs[d] = CeilDiv(sizes[d], strides_[d]);
        padded = std::max({sizes[d], extent, (outputs[d] - 1) * strides_[d] + extent});
        pads[d] = (padded - sizes[d]) / 2;
      } else if (extent <= padded) {
        outputs[d] = (padded - extent) / strides_[d] + 1;
        pads[d] = pads_[2 * d];
      } else {
        return InvalidArgument("the filter is larger than the padded image on spatial axis ", d,
                               ": it spans ", extent, " positions, and the image has ", padded);
      }
      TFBS_RETURN_IF_ERROR(CheckRange("a padded image's size", padded, 0, kMaxExtent));
    }
    return CheckVolume("an image", outputs);
  }

  ConvGeometry Geometry(const Tensor& inputs, const Shape& taps) const {
    const Shape sizes = Sizes(inputs);
    Shape outputs, pads;
    static_cast<void>(OutputSizes(sizes, taps, outputs, pads));  // Infer has passed it
    ConvGeometry geometry{inputs.shape[0], {}, channels_first_};
    for (int d = 0; d < rank(); ++d) {
      ConvAxis& axis = geometry.axes[3 - rank() + d];
      axis.input = sizes[d], axis.output = outputs[d], axis.taps = taps[d];
      axis.stride = strides_[d], axis.dilation = dilations_[d], axis.pad = pads[d];
    }
    return geometry;
  }

  // The leading sizes of a tensor, one for each spatial axis.
  Shape Leading(const Tensor& tensor) const {
    Shape sizes = tensor.shape;
    sizes.resize(rank(), kUnknownSize);
    return sizes;
  }

  ConnectionsPlan connections_;

 private:
  Shape strides_, dilations_, pads_;
  bool same_, channels_first_;
};

// It is the adjoint if "image" is given.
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
    TFBS_RETURN_IF_ERROR(CheckImages("x", x, transpose));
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

// The filters are an input for their shape alone.
class ConvFilterGrad : public ConvBase {
  enum { kX, kDy, kFilters };

  Status InferOutputs(const Tensors& in, Tensors& out) const override {
    const Tensor& x = in[kX];
    const Shape taps = Leading(in[kFilters]);
    Shape outputs, pads;
    TFBS_RETURN_IF_ERROR(CheckImages("x", x, false));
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

// "pads" is (before, after) for each axis in turn, or empty for none; "same" ignores it.
AttributeMap WithConvDefaults(AttributeMap own) {
  own.insert({{"layout", kPlan},
              {"strides", Shape{}},
              {"dilations", Shape{}},
              {"padding", std::string("explicit")},
              {"pads", Shape{}},
              {"data_format", std::string("channels_last")}});
  return own;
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
