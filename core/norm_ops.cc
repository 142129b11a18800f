// The norm family. The normalised axes are the `num_axes` adjacent ones from `axis` on.
#include <cmath>
#include <cstring>

#include "core/schemas.h"

namespace tfbs {
namespace {

float FromBits(uint32_t bits) {
  float value;
  std::memcpy(&value, &bits, sizeof value);
  return value;
}

float FromFloat16Bits(uint32_t bits) {
  const uint32_t sign = bits & 0x8000, exponent = bits & 0x7C00, mantissa = bits & 0x3FF;
  // The way below passes through a subnormal float32, which TensorFlow's threads flush to zero.
  if (exponent == 0) return mantissa * (sign ? -0x1p-24f : 0x1p-24f);
  // The factor makes up for the two exponents' biases, 15 and 127.
  return FromBits((sign << 16) | ((exponent | mantissa) << 13)) * 0x1p112f;
}

// An element of a float tensor that is on the host.
float FloatAt(const Tensor& tensor, int64_t index) {
  if (tensor.dtype == DType::kFloat32) return tensor.in().as<const float>()[index];
  const uint32_t bits = tensor.in().as<const uint16_t>()[index];
  return tensor.dtype == DType::kFloat16 ? FromFloat16Bits(bits) : FromBits(bits << 16);
}

class NormBase : public Op {
 protected:
  Status Configure(const Attributes& attributes) override {
    TFBS_RETURN_IF_ERROR(attributes.GetChoice("kind", {"layer", "rms"}, spec_.kind));
    TFBS_RETURN_IF_ERROR(attributes.GetChoice("activation", {"none", "relu"}, spec_.relu));
    TFBS_RETURN_IF_ERROR(attributes.GetDropout(spec_.dropout));
    TFBS_RETURN_IF_ERROR(attributes.GetChoice("save", {"input", "output"}, from_output_));
    if (from_output_ && spec_.relu) {
      return InvalidArgument("save='output' takes no activation, got 'relu'");
    }
    axis_ = attributes.Get<int64_t>("axis");
    num_axes_ = attributes.Get<int64_t>("num_axes");
    spec_.groups = attributes.Get<int64_t>("groups");
    spec_.gamma_offset = attributes.Get<float>("gamma_offset");
    if (num_axes_ < 1) return InvalidArgument("num_axes must be positive, got ", num_axes_);
    if (spec_.groups < 1) return InvalidArgument("groups must be positive, got ", spec_.groups);
    if (!std::isfinite(spec_.gamma_offset)) {
      return InvalidArgument("gamma_offset must be finite, got ", spec_.gamma_offset);
    }
    return {};
  }

  // Checks the data, and gives the shapes of its parameters and its statistics.
  Status Split(const char* name, const Tensor& data, Shape& parameters, Shape& statistics) const {
    TFBS_RETURN_IF_ERROR(CheckFloat(name, data));
    if (axis_ < -data.rank() || axis_ >= data.rank() || num_axes_ > data.rank() - Begin(data)) {
      return InvalidArgument(num_axes_ == 1 ? "axis " : Concat(num_axes_, " axes from axis "),
                             axis_, " must lie within ", name, ", which has shape ",
                             ToString(data.shape));
    }
    statistics = data.shape;
    const auto begin = statistics.begin() + Begin(data);
    parameters.assign(begin, begin + num_axes_);
    statistics.erase(begin, begin + num_axes_);
    if (spec_.groups == 1) return {};
    statistics.push_back(spec_.groups);
    for (int64_t size : parameters) {
      if (size < 0) return {};
    }
    const int64_t features = Product(parameters, 0, num_axes_);
    if (features % spec_.groups == 0) return {};
    return InvalidArgument("groups must divide the ", features, " normalised features, got ",
                           spec_.groups);
  }

  NormSpec Spec(const Tensor& data, const Tensor& seed) const {
    const int begin = Begin(data), end = begin + num_axes_;
    NormSpec spec = spec_;
    spec.outer = Product(data.shape, 0, begin);
    spec.width = Product(data.shape, begin, end) / spec.groups;
    spec.inner = Product(data.shape, end, data.rank());
    if (has_dropout()) spec.dropout.seed = seed.in();
    return spec;
  }

  bool Normalises(const Tensor& data, int axis) const {
    return axis >= Begin(data) && axis < Begin(data) + num_axes_;
  }

  bool has_dropout() const { return spec_.dropout.threshold > 0; }

  NormSpec spec_{};
  bool from_output_;  // the forward op carries this for its gradient

 private:
  int Begin(const Tensor& data) const { return axis_ < 0 ? axis_ + data.rank() : axis_; }

  int64_t axis_, num_axes_;
};

class Norm : public NormBase {
 public:
  enum { kX, kGamma, kBeta, kBias, kResidual, kSeed, kSmoothScale };
  enum { kY, kTotal, kMean, kRstd, kQuantized, kScale };

 private:
  Status Configure(const Attributes& attributes) override {
    TFBS_RETURN_IF_ERROR(NormBase::Configure(attributes));
    TFBS_RETURN_IF_ERROR(attributes.GetEpsilon(epsilon_));
    int quantize = 0;
    TFBS_RETURN_IF_ERROR(
        attributes.GetChoice("quantize", {"none", "int8", "float8_e4m3fn"}, quantize));
    quantized_ = DTypeFromName(attributes.Get<std::string>("quantize"));
    keep_unquantized_ = attributes.Get<bool>("keep_unquantized");
    if (!keep_unquantized_ && !quantize) {
      return InvalidArgument("keep_unquantized=False needs quantize, got none");
    }
    if (!keep_unquantized_ && from_output_) {
      return InvalidArgument("save='output' needs y, got keep_unquantized=False");
    }
    return {};
  }

  Status InferOutputs(const Tensors& in, Tensors& out) const override {
    const Tensor& x = in[kX];
    Shape parameters, statistics;
    TFBS_RETURN_IF_ERROR(Split("x", x, parameters, statistics));
    for (int slot : {kGamma, kBeta, kBias, kSmoothScale}) {
      const char* name = schema().inputs[slot].name;
      TFBS_RETURN_IF_ERROR(CheckParameter(name, in[slot], x.dtype, parameters));
    }
    TFBS_RETURN_IF_ERROR(CheckParameter("residual", in[kResidual], x.dtype, x.shape));
    TFBS_RETURN_IF_ERROR(CheckSeed(spec_.dropout, in[kSeed]));
    if (in[kSmoothScale] && quantized_ == DType::kNone) {
      return InvalidArgument("smooth_scale needs quantize, got none");
    }
    if (keep_unquantized_) out[kY] = Like(x);
    if (in[kBias] || in[kResidual] || has_dropout()) {
      out[kTotal] = {in[kResidual] ? in[kResidual].dtype : x.dtype, x.shape};
    }
    out[kRstd] = {DType::kFloat32, statistics};
    if (spec_.kind == NormKind::kLayer) out[kMean] = out[kRstd];
    if (quantized_ != DType::kNone) {
      out[kQuantized] = {quantized_, x.shape};
      out[kScale] = out[kRstd];
    }
    return {};
  }

  bool MayPad(const Tensors& in, int input, int axis) const override {
    return (input == kX || input == kResidual) && !Normalises(in[kX], axis);
  }

  Problem Bind(const Tensors& in, const Tensors& out) const override {
    return NormArgs{
        Spec(in[kX], in[kSeed]), epsilon_,          in[kX].in(),        in[kGamma].in(),
        in[kBeta].in(),          in[kBias].in(),    in[kResidual].in(), in[kSmoothScale].in(),
        out[kY].out(),           out[kTotal].out(), out[kMean].out(),   out[kRstd].out(),
        out[kQuantized].out(),   out[kScale].out()};
  }

  float epsilon_;
  DType quantized_;
  bool keep_unquantized_;
};

// The gradient of a norm. The bias's values are not read: it is an input only to say that its
// gradient is wanted, and in which dtype. The residual is no input at all, so that it can be freed.
// Instead an attribute says whether there was one, and whether it had the data's dtype or float32.
class NormGrad : public NormBase {
  enum { kDy, kSaved, kMean, kRstd, kGamma, kBeta, kBias, kDtotal, kSeed };
  enum { kDx, kDresidual, kDgamma, kDbeta, kDbias };
  enum class Residual { kNone, kSame, kFloat32 };

  Status Configure(const Attributes& attributes) override {
    TFBS_RETURN_IF_ERROR(NormBase::Configure(attributes));
    return attributes.GetChoice("residual", {"none", "same", "float32"}, residual_);
  }

  Status InferOutputs(const Tensors& in, Tensors& out) const override {
    const Tensor& dy = in[kDy];
    Shape parameters, statistics;
    TFBS_RETURN_IF_ERROR(Split("dy", dy, parameters, statistics));
    const DType total = residual_ == Residual::kFloat32 ? DType::kFloat32 : dy.dtype;
    TFBS_RETURN_IF_ERROR(CheckLike("saved", in[kSaved], from_output_ ? dy.dtype : total, dy.shape));
    TFBS_RETURN_IF_ERROR(CheckLike("dtotal", in[kDtotal], total, dy.shape));
    if (static_cast<bool>(in[kMean]) != (spec_.kind == NormKind::kLayer && !from_output_)) {
      return InvalidArgument("mean must be given exactly for a layer norm with save='input'");
    }
    TFBS_RETURN_IF_ERROR(CheckLike("mean", in[kMean], DType::kFloat32, statistics));
    TFBS_RETURN_IF_ERROR(CheckLike("rstd", in[kRstd], DType::kFloat32, statistics));
    TFBS_RETURN_IF_ERROR(CheckSeed(spec_.dropout, in[kSeed]));
    for (int i = 0; i < 3; ++i) {
      const char* name = schema().inputs[kGamma + i].name;
      TFBS_RETURN_IF_ERROR(CheckParameter(name, in[kGamma + i], dy.dtype, parameters));
      out[kDgamma + i] = Like(in[kGamma + i]);
    }
    out[kDx] = Like(dy);
    if (residual_ != Residual::kNone && (has_dropout() || total != dy.dtype)) {
      out[kDresidual] = {total, dy.shape};
    }
    return {};
  }

  Status CheckValues(const Tensors& in) const override {
    if (!from_output_ || in[kDy].size() == 0) return {};
    const int64_t features = in[kGamma] ? in[kGamma].size() : in[kBeta] ? in[kBeta].size() : 1;
    for (int64_t i = 0; i < features; ++i) {
      const float gain = (in[kGamma] ? FloatAt(in[kGamma], i) : 1) + spec_.gamma_offset;
      const float beta = in[kBeta] ? FloatAt(in[kBeta], i) : 0;
      if (!GainIsLost(gain, beta, in[kDy].dtype)) continue;
      return InvalidArgument("save='output' cannot recover feature ", i, " from y, as its gain is ",
                             gain, " beside a beta of ", beta, "; use save='input'");
    }
    return {};
  }

  bool MayPad(const Tensors& in, int input, int axis) const override {
    if (input == kMean || input == kRstd) return true;
    return (input == kDy || input == kSaved || input == kDtotal) && !Normalises(in[kDy], axis);
  }

  Problem Bind(const Tensors& in, const Tensors& out) const override {
    return NormGradArgs{Spec(in[kDy], in[kSeed]), from_output_,          in[kDy].in(),
                        in[kSaved].in(),          in[kMean].in(),        in[kRstd].in(),
                        in[kGamma].in(),          in[kBeta].in(),        in[kDtotal].in(),
                        out[kDx].out(),           out[kDresidual].out(), out[kDgamma].out(),
                        out[kDbeta].out(),        out[kDbias].out()};
  }

  Residual residual_;
};

AttributeMap WithNormDefaults(AttributeMap own) {
  own.insert({{"kind", std::string("layer")},
              {"axis", int64_t{-1}},
              {"num_axes", int64_t{1}},
              {"groups", int64_t{1}},
              {"gamma_offset", 0.0f},
              {"dropout", 0.0f},
              {"save", std::string("input")},
              {"activation", std::string("none")}});
  return own;
}

}  // namespace

OpSchema NormSchema() {
  return {"Norm",
          "norm",
          {{"x"},
           {"gamma", kOptional},
           {"beta", kOptional},
           {"bias", kOptional},
           {"residual", kOptional},
           {"seed", kOptional},
           {"smooth_scale", kOptional}},
          {{"y", kOptional},
           {"total", kOptional},
           {"mean", kOptional},
           {"rstd"},
           {"quantized", kOptional},
           {"scale", kOptional}},
          WithNormDefaults(
              {{"epsilon", 1e-5f}, {"quantize", std::string("none")}, {"keep_unquantized", true}}),
          MakeOp<Norm>,
          {{Norm::kX, Norm::kY}, {Norm::kResidual, Norm::kTotal}}};
}

OpSchema NormGradSchema() {
  return {"NormGrad",
          "norm gradient",
          {{"dy"},
           {"saved"},
           {"mean", kOptional},
           {"rstd"},
           {"gamma", kOptional},
           {"beta", kOptional},
           {"bias", kOptional},
           {"dtotal", kOptional},
           {"seed", kOptional}},
          {{"dx"},
           {"dresidual", kOptional},
           {"dgamma", kOptional},
           {"dbeta", kOptional},
           {"dbias", kOptional}},
          WithNormDefaults({{"residual", std::string("none")}}),
          MakeOp<NormGrad>};
}

}  // namespace tfbs
