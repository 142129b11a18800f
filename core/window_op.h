// What the ops that move a window over an image share: convolutions and pooling.
#ifndef TFBS_CORE_WINDOW_OP_H_
#define TFBS_CORE_WINDOW_OP_H_

#include "core/op.h"

namespace tfbs {

// A convolution's activation. Besides the usual ones it may be "leaky_relu" or "prelu", which take
// a slope for each channel as an input. Those two differ only in their gradient at zero.
class ConvActivation {
 public:
  Status Configure(const Attributes& attributes, const char* name = "activation");
  Status CheckSlopes(const char* name, const Tensor& slopes, int64_t channels) const;

  // For those two this is kNone. A kernel applies the slopes whenever it is given any.
  Activation without_slopes() const { return without_slopes_; }

 private:
  Activation without_slopes_ = Activation::kNone;
  bool has_slopes_ = false;
};

class WindowOp : public Op {
 public:
  // Adds the attributes that every window has to an op's own. "pads" is (before, after) for each
  // axis in turn, or empty for none; "same" ignores it.
  static AttributeMap WithDefaults(AttributeMap own);

 protected:
  Status ConfigureWindow(const Attributes& attributes);
  // For an op whose inputs do not show the size of its window.
  Status GetTaps(const Attributes& attributes, Shape& taps) const;

  int rank() const { return strides_.size(); }
  bool is_same() const { return same_; }

  // The spatial sizes.
  Shape Sizes(const Tensor& images) const;
  // The leading sizes of a tensor, one for each spatial axis.
  Shape Leading(const Tensor& tensor) const;
  Shape ImageShape(int64_t batch, Shape sizes, int64_t channels) const;

  // `source` says where the number of channels comes from, which may be unknown.
  Status CheckImages(const char* name, const Tensor& images, int64_t channels,
                     const char* source) const;

  // The output sizes, and the padding before each axis.
  Status OutputSizes(const Shape& sizes, const Shape& taps, Shape& outputs, Shape& pads) const;
  // The result for these images, with so many channels.
  Status InferResult(const Tensor& images, const Shape& taps, int64_t channels, Tensor& y) const;
  ConvGeometry Geometry(const Tensor& inputs, const Shape& taps) const;

  bool channels_first_ = false;
  // An image that is a little smaller than the window gives an empty result, as in TensorFlow.
  bool may_be_empty_ = true;

 private:
  Shape strides_, dilations_, pads_;
  bool same_;
};

}  // namespace tfbs

#endif  // TFBS_CORE_WINDOW_OP_H_
