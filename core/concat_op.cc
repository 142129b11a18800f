// Concatenation on the last axis. TensorFlow's own op must wake its threads and take them from
// ours, which on the images of a DenseNet takes longer than the copying.
#include <algorithm>

#include "core/schemas.h"

namespace tfbs {
namespace {

class ConcatChannels : public Op {
  Status Configure(const Attributes&) override { return {}; }

  Status InferOutputs(const Tensors& in, Tensors& out) const override {
    TFBS_RETURN_IF_ERROR(CheckFloat("x", in[0]));
    TFBS_RETURN_IF_ERROR(CheckRange("the rank of x", in[0].rank(), 2, 5));
    Shape shape = in[0].shape;
    shape.back() = kUnknownSize;
    int64_t channels = 0;
    for (size_t i = 0; i < in.size(); ++i) {
      if (!in[i]) continue;
      TFBS_RETURN_IF_ERROR(CheckLike(schema().inputs[i].name, in[i], in[0].dtype, shape));
      const int64_t own = in[i].shape.back();
      TFBS_RETURN_IF_ERROR(CheckRange("the number of channels", std::max<int64_t>(own, 0), 0,
                                      ConvGeometry::kMaxExtent));
      channels = channels < 0 || own < 0 ? kUnknownSize : channels + own;
    }
    shape.back() = channels;
    out[0] = {in[0].dtype, shape};
    return {};
  }

  bool MayPad(const Tensors& in, int, int axis) const override { return axis < in[0].rank() - 1; }

  Problem Bind(const Tensors& in, const Tensors& out) const override {
    ConcatArgs args{out[0].rows(), out[0].shape.back(), 0, {}, out[0].out()};
    for (const Tensor& x : in) {
      if (x && x.shape.back() > 0) args.parts[args.count++] = {x.in(), x.shape.back()};
    }
    return args;
  }
};

}  // namespace

OpSchema ConcatSchema() {
  static_assert(ConcatArgs::kMostParts == 6);
  return {"Concat",
          "concat",
          {{"x"},
           {"second"},
           {"third", kOptional},
           {"fourth", kOptional},
           {"fifth", kOptional},
           {"sixth", kOptional}},
          {{"y"}},
          {},
          MakeOp<ConcatChannels>};
}

}  // namespace tfbs
