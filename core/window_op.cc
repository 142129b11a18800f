// The checks of a window's attributes, and the sizes and padding that it gives on an image.
#include "core/window_op.h"

#include <algorithm>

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

}  // namespace

Status ConvActivation::Configure(const Attributes& attributes, const char* name) {
  const std::string& given = attributes.Get<std::string>(name);
  has_slopes_ = given == "leaky_relu" || given == "prelu";
  return has_slopes_ ? Status() : attributes.GetActivation(without_slopes_, name);
}

Status ConvActivation::CheckSlopes(const char* name, const Tensor& slopes, int64_t channels) const {
  if (static_cast<bool>(slopes) != has_slopes_) {
    return InvalidArgument(name, " must be given for leaky_relu and prelu, and only for those");
  }
  return CheckLike(name, slopes, DType::kFloat32, {channels});
}

AttributeMap WindowOp::WithDefaults(AttributeMap own) {
  own.insert({{"strides", Shape{}},
              {"dilations", Shape{}},
              {"padding", std::string("explicit")},
              {"pads", Shape{}}});
  return own;
}

Status WindowOp::ConfigureWindow(const Attributes& attributes) {
  strides_ = attributes.Get<Shape>("strides");
  dilations_ = attributes.Get<Shape>("dilations");
  pads_ = attributes.Get<Shape>("pads");
  TFBS_RETURN_IF_ERROR(attributes.GetChoice("padding", {"explicit", "same"}, same_));
  TFBS_RETURN_IF_ERROR(CheckRange("the number of strides", strides_.size(), 1, 3));
  TFBS_RETURN_IF_ERROR(CheckRange("the number of dilations", dilations_.size(), rank(), rank()));
  if (pads_.empty()) pads_.assign(2 * rank(), 0);
  TFBS_RETURN_IF_ERROR(CheckRange("the number of pads", pads_.size(), 2 * rank(), 2 * rank()));
  for (int64_t size : strides_) TFBS_RETURN_IF_ERROR(CheckRange("strides", size, 1, kMaxExtent));
  for (int64_t size : pads_) TFBS_RETURN_IF_ERROR(CheckRange("padding", size, 0, kMaxExtent));
  for (int64_t size : dilations_) {
    TFBS_RETURN_IF_ERROR(CheckRange("dilations", size, 1, kMaxExtent));
  }
  return {};
}

Status WindowOp::GetTaps(const Attributes& attributes, Shape& taps) const {
  taps = attributes.Get<Shape>("taps");
  TFBS_RETURN_IF_ERROR(CheckRange("the number of axes of taps", taps.size(), rank(), rank()));
  for (int64_t size : taps) TFBS_RETURN_IF_ERROR(CheckRange("taps", size, 1, kMaxExtent));
  return CheckVolume("a filter", taps);
}

Shape WindowOp::Sizes(const Tensor& images) const {
  const auto begin = images.shape.begin() + (channels_first_ ? 2 : 1);
  return {begin, begin + rank()};
}

Shape WindowOp::Leading(const Tensor& tensor) const {
  Shape sizes = tensor.shape;
  sizes.resize(rank(), kUnknownSize);
  return sizes;
}

Shape WindowOp::ImageShape(int64_t batch, Shape sizes, int64_t channels) const {
  sizes.insert(channels_first_ ? sizes.begin() : sizes.end(), channels);
  sizes.insert(sizes.begin(), batch);
  return sizes;
}

Status WindowOp::CheckImages(const char* name, const Tensor& images, int64_t channels,
                             const char* source) const {
  TFBS_RETURN_IF_ERROR(CheckFloat(name, images));
  if (images.rank() != rank() + 2) {
    return InvalidArgument(name, " must have rank ", rank() + 2, " for ", rank(),
                           " spatial axes, got shape ", ToString(images.shape));
  }
  if (Compatible(images.shape[channels_first_ ? 1 : rank() + 1], channels)) return {};
  return InvalidArgument(name, " must have ", channels, " channels (", source, ") on ",
                         channels_first_ ? "axis 1" : "its last axis", ", got shape ",
                         ToString(images.shape));
}

Status WindowOp::OutputSizes(const Shape& sizes, const Shape& taps, Shape& outputs,
                             Shape& pads) const {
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
    } else if (extent <= padded || (may_be_empty_ && extent < padded + 2 * strides_[d])) {
      outputs[d] = (padded - extent + strides_[d]) / strides_[d];
      pads[d] = pads_[2 * d];
    } else {
      return InvalidArgument("the filter is larger than the padded image on spatial axis ", d,
                             ": it spans ", extent, " positions, and the image has ", padded);
    }
    TFBS_RETURN_IF_ERROR(CheckRange("a padded image's size", padded, 0, kMaxExtent));
  }
  return CheckVolume("an image", outputs);
}

Status WindowOp::InferResult(const Tensor& images, const Shape& taps, int64_t channels,
                             Tensor& y) const {
  Shape outputs, pads;
  TFBS_RETURN_IF_ERROR(OutputSizes(Sizes(images), taps, outputs, pads));
  y = {images.dtype, ImageShape(images.shape[0], outputs, channels)};
  return {};
}

ConvGeometry WindowOp::Geometry(const Tensor& inputs, const Shape& taps) const {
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

}  // namespace tfbs
