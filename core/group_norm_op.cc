// Group norm, on images with their channels last. With one channel in each group, it is instance
// norm.
#include "core/schemas.h"

namespace tfbs {
namespace {

class GroupNorm : public Op {
  enum { kX, kGain, kOffset };

  Status Configure(const Attributes& attributes) override {
    TFBS_RETURN_IF_ERROR(attributes.GetEpsilon(epsilon_));
    TFBS_RETURN_IF_ERROR(attributes.GetActivation(activation_));
    groups_ = attributes.Get<int64_t>("groups");
    return CheckRange("groups", groups_, 1, ConvGeometry::kMaxExtent);
  }

  Status InferOutputs(const Tensors& in, Tensors& out) const override {
    const Tensor& x = in[kX];
    TFBS_RETURN_IF_ERROR(CheckFloat("x", x));
    TFBS_RETURN_IF_ERROR(CheckRange("the rank of x", x.rank(), 3, 5));
    const int64_t channels = x.shape.back();
    if (channels != kUnknownSize && channels % groups_ != 0) {
      return InvalidArgument("x's ", channels, " channels must be a multiple of the ", groups_,
                             " groups");
    }
    TFBS_RETURN_IF_ERROR(CheckLike("gain", in[kGain], DType::kFloat32, {channels}));
    TFBS_RETURN_IF_ERROR(CheckLike("offset", in[kOffset], DType::kFloat32, {channels}));
    out[0] = {x.dtype, x.shape};
    return {};
  }

  bool MayPad(const Tensors&, int input, int axis) const override {
    return input == kX && axis == 0;
  }

  Problem Bind(const Tensors& in, const Tensors& out) const override {
    const Tensor& x = in[kX];
    const int64_t batch = x.shape[0], positions = x.size() ? x.rows() / batch : 0;
    return GroupNormArgs{batch,       positions, x.shape.back(), groups_,          epsilon_,
                         activation_, x.in(),    in[kGain].in(), in[kOffset].in(), out[0].out()};
  }

  int64_t groups_;
  float epsilon_;
  Activation activation_;
};

}  // namespace

OpSchema GroupNormSchema() {
  return {"GroupNorm",
          "group norm",
          {{"x"}, {"gain"}, {"offset"}},
          {{"y"}},
          {{"groups", int64_t{1}}, {"epsilon", 1e-5f}, {"activation", std::string("none")}},
          MakeOp<GroupNorm>,
          {{0, 0}}};
}

}  // namespace tfbs
