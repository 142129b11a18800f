// The op that normalises the weights of each output feature, and its gradient.
#include "core/connections.h"
#include "core/schemas.h"

namespace tfbs {
namespace {

class L2NormalizeBase : public Op {
 protected:
  Status Configure(const Attributes& attributes) override {
    TFBS_RETURN_IF_ERROR(attributes.GetEpsilon(epsilon_));
    return connections_.Configure(attributes.plan());
  }

  Status Check(const Tensor& weights, const Tensor& gain) const {
    TFBS_RETURN_IF_ERROR(CheckFloat("weights", weights));
    Shape expected = WeightShape(connections_);
    if (weights.rank() > TapRank()) {
      expected.insert(expected.begin(), weights.shape.begin(), weights.shape.end() - TapRank());
    }
    TFBS_RETURN_IF_ERROR(CheckShape("weights", weights, expected));
    return CheckParameter("gain", gain, weights.dtype, {Outputs(connections_)});
  }

  // The number of axes of one tap's weights. Any axes before those count taps.
  int TapRank() const { return WeightShape(connections_).size(); }

  int64_t Taps(const Tensor& weights) const {
    return Product(weights.shape, 0, weights.rank() - TapRank());
  }

  ConnectionsPlan connections_;
  float epsilon_;
};

class L2Normalize : public L2NormalizeBase {
  enum { kWeights, kGain };

  Status InferOutputs(const Tensors& in, Tensors& out) const override {
    out[0] = Like(in[kWeights]);
    return Check(in[kWeights], in[kGain]);
  }

  Problem Bind(const Tensors& in, const Tensors& out) const override {
    return L2NormalizeArgs{connections_,      Taps(in[kWeights]), epsilon_,
                           in[kWeights].in(), in[kGain].in(),     out[0].out()};
  }
};

class L2NormalizeGrad : public L2NormalizeBase {
  enum { kDy, kWeights, kGain };

  Status InferOutputs(const Tensors& in, Tensors& out) const override {
    TFBS_RETURN_IF_ERROR(Check(in[kWeights], in[kGain]));
    out = {Like(in[kWeights]), Like(in[kGain])};
    return CheckLike("dy", in[kDy], in[kWeights].dtype, in[kWeights].shape);
  }

  Problem Bind(const Tensors& in, const Tensors& out) const override {
    return L2NormalizeGradArgs{connections_,      Taps(in[kWeights]), epsilon_,     in[kDy].in(),
                               in[kWeights].in(), in[kGain].in(),     out[0].out(), out[1].out()};
  }
};

AttributeMap Defaults() { return {{"layout", kPlan}, {"epsilon", 1e-12f}}; }

}  // namespace

OpSchema L2NormalizeSchema() {
  return {"L2Normalize", "l2_normalize", {{"weights"}, {"gain", kOptional}},
          {{"y"}},       Defaults(),     MakeOp<L2Normalize>};
}

OpSchema L2NormalizeGradSchema() {
  return {"L2NormalizeGrad",
          "l2_normalize gradient",
          {{"dy"}, {"weights"}, {"gain", kOptional}},
          {{"dweights"}, {"dgain", kOptional}},
          Defaults(),
          MakeOp<L2NormalizeGrad>};
}

}  // namespace tfbs
