// The block-sparse products, and the gradient of their fused epilogue.
#include "core/layout_plan.h"
#include "core/schemas.h"

namespace tfbs {
namespace {

class Matmul : public Op {
  enum { kX, kBlocks, kBias, kGate };
  enum { kY, kPreactivation };

  Status Configure(const Attributes& attributes) override {
    transpose_ = attributes.Get<bool>("transpose");
    keep_preactivation_ = attributes.Get<bool>("keep_preactivation");
    TFBS_RETURN_IF_ERROR(attributes.GetActivation(activation_));
    return GetPlan(attributes.plan(), plan_);
  }

  Status InferOutputs(const Tensors& in, Tensors& out) const override {
    const BlockLines& lines = plan_->lines(transpose_);
    const Tensor& x = in[kX];
    TFBS_RETURN_IF_ERROR(CheckFloat("x", x));
    TFBS_RETURN_IF_ERROR(CheckFeatures(
        "x", x, lines.inputs, transpose_ ? "the layout's outputs" : "the layout's inputs"));
    TFBS_RETURN_IF_ERROR(CheckLike("blocks", in[kBlocks], x.dtype, plan_->weight_shape()));
    TFBS_RETURN_IF_ERROR(CheckParameter("bias", in[kBias], x.dtype, {lines.outputs}));
    TFBS_RETURN_IF_ERROR(CheckParameter("gate", in[kGate], x.dtype, {plan_->num_blocks()}));
    out[kY] = Like(x);
    out[kY].shape.back() = lines.outputs;
    if (keep_preactivation_) out[kPreactivation] = out[kY];
    return {};
  }

  bool MayPad(const Tensors& in, int input, int axis) const override {
    return input == kX && axis < in[kX].rank() - 1;
  }

  Problem Bind(const Tensors& in, const Tensors& out) const override {
    return MatmulArgs{{plan_.get(), Packing::kBlocks, transpose_, in[kBlocks].in(), in[kGate].in()},
                      activation_,
                      in[kX].rows(),
                      in[kX].in(),
                      in[kBias].in(),
                      out[kY].out(),
                      out[kPreactivation].out()};
  }

  std::shared_ptr<const LayoutPlan> plan_;
  bool transpose_, keep_preactivation_;
  Activation activation_;
};

class SampledMatmul : public Op {
  enum { kA, kB };

  Status Configure(const Attributes& attributes) override {
    return GetPlan(attributes.plan(), plan_);
  }

  Status InferOutputs(const Tensors& in, Tensors& out) const override {
    const Tensor& a = in[kA];
    TFBS_RETURN_IF_ERROR(CheckFloat("a", a));
    TFBS_RETURN_IF_ERROR(CheckFeatures("a", a, plan_->inputs(), "the layout's inputs"));
    TFBS_RETURN_IF_ERROR(CheckFeatures("b", in[kB], plan_->outputs(), "the layout's outputs"));
    Shape shape = a.shape;
    shape.back() = plan_->outputs();
    TFBS_RETURN_IF_ERROR(CheckLike("b", in[kB], a.dtype, shape));
    out[0] = {a.dtype, plan_->weight_shape()};
    return {};
  }

  bool MayPad(const Tensors& in, int input, int axis) const override {
    return axis < in[input].rank() - 1;
  }

  Problem Bind(const Tensors& in, const Tensors& out) const override {
    return SampledMatmulArgs{plan_.get(), in[kA].rows(), in[kA].in(), in[kB].in(), out[0].out()};
  }

  std::shared_ptr<const LayoutPlan> plan_;
};

// The gradient of the bias and the activation. The bias's values are not read: it is an input only
// to say that its gradient is wanted, and in which dtype.
class EpilogueGrad : public Op {
  enum { kDy, kSaved, kBias };
  enum { kDz, kDbias };

  Status Configure(const Attributes& attributes) override {
    axis_ = attributes.Get<int64_t>("axis");
    return attributes.GetActivation(activation_);
  }

  Status InferOutputs(const Tensors& in, Tensors& out) const override {
    const Tensor& dy = in[kDy];
    TFBS_RETURN_IF_ERROR(CheckFloat("dy", dy));
    if (axis_ < -dy.rank() || axis_ >= dy.rank()) {
      return InvalidArgument("axis ", axis_, " is out of range for shape ", ToString(dy.shape));
    }
    if (static_cast<bool>(in[kSaved]) != (activation_ != Activation::kNone)) {
      return InvalidArgument("saved must be given exactly when there is an activation");
    }
    TFBS_RETURN_IF_ERROR(CheckLike("saved", in[kSaved], dy.dtype, dy.shape));
    TFBS_RETURN_IF_ERROR(CheckParameter("bias", in[kBias], dy.dtype, {dy.shape[Axis(dy)]}));
    if (in[kSaved]) out[kDz] = Like(dy);
    out[kDbias] = Like(in[kBias]);
    return {};
  }

  bool MayPad(const Tensors& in, int input, int axis) const override {
    return input != kBias && axis != Axis(in[kDy]);
  }

  Problem Bind(const Tensors& in, const Tensors& out) const override {
    const Tensor& dy = in[kDy];
    const int axis = Axis(dy);
    return EpilogueGradArgs{activation_,    Product(dy.shape, 0, axis),
                            dy.shape[axis], Product(dy.shape, axis + 1, dy.rank()),
                            dy.in(),        in[kSaved].in(),
                            out[kDz].out(), out[kDbias].out()};
  }

  int Axis(const Tensor& dy) const { return axis_ < 0 ? axis_ + dy.rank() : axis_; }

  int64_t axis_;
  Activation activation_;
};

}  // namespace

OpSchema MatmulSchema() {
  return {"Matmul",
          "matmul",
          {{"x"}, {"blocks"}, {"bias", kOptional}, {"gate", kOptional}},
          {{"y"}, {"preactivation", kOptional}},
          {{"layout", kPlan},
           {"transpose", false},
           {"activation", std::string("none")},
           {"keep_preactivation", false}},
          MakeOp<Matmul>};
}

OpSchema SampledMatmulSchema() {
  return {"SampledMatmul", "sampled_matmul",    {{"a"}, {"b"}},
          {{"blocks"}},    {{"layout", kPlan}}, MakeOp<SampledMatmul>};
}

OpSchema EpilogueGradSchema() {
  return {"EpilogueGrad",
          "bias and activation gradient",
          {{"dy"}, {"saved", kOptional}, {"bias", kOptional}},
          {{"dz", kOptional}, {"dbias", kOptional}},
          {{"activation", std::string("none")}, {"axis", int64_t{-1}}},
          MakeOp<EpilogueGrad>};
}

}  // namespace tfbs
