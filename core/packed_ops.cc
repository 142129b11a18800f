// The ops on packed weights (a product and a convolution), and the grouped products, in which each
// group of rows has a weight matrix of its own.
#include "core/panels.h"
#include "core/schemas.h"
#include "core/window_op.h"

namespace tfbs {
namespace {

// With groups, the sizes must be an int64 vector and x must be a matrix.
Status CheckGroupShapes(const Tensor& sizes, const char* name, const Tensor& x) {
  if (!sizes) return {};
  TFBS_RETURN_IF_ERROR(CheckLike("group_sizes", sizes, DType::kInt64, {kUnknownSize}));
  return CheckShape(name, x, {kUnknownSize, kUnknownSize});
}

// Checks the values of the sizes, which are on the host.
Status CheckGroupSizes(const Tensor& sizes, int64_t rows) {
  for (int64_t group = 0, left = rows; sizes && group < sizes.size(); ++group) {
    const int64_t size = sizes.in().as<const int64_t>()[group];
    if (size < 0) return InvalidArgument("group_sizes[", group, "] is negative: ", size);
    if (size > left) {
      return InvalidArgument("group_sizes must sum to at most the ", rows,
                             " rows of x, and pass that at group ", group);
    }
    left -= size;
  }
  return {};
}

RowGroups Groups(const Tensor& sizes) { return {sizes.in(), sizes ? sizes.size() : 1}; }

// `shape`, with the axis of the groups in front if there are any.
Shape ForEachGroup(const Tensor& sizes, Shape shape) {
  if (sizes) shape.insert(shape.begin(), sizes.shape[0]);
  return shape;
}

// The layout of a grouped product's plain weights gives their sizes, as one block.
Status GetMatrixPlan(const Attributes& attributes, std::shared_ptr<const LayoutPlan>& plan) {
  TFBS_RETURN_IF_ERROR(GetPlan(attributes.plan(), plan));
  if (plan->weight_shape() == Shape{1, plan->inputs(), plan->outputs()}) return {};
  return InvalidArgument("the layout must be one block, of the whole matrix");
}

class PackedMatmul : public Op {
  // kXScales has the scale of each row of an x that is int8 already. Saved models call it "steps".
  enum { kX, kTiles, kScales, kBias, kXScales, kGroupSizes };

  Status Configure(const Attributes& attributes) override {
    TFBS_RETURN_IF_ERROR(attributes.GetActivation(activation_));
    int choice = 0;
    TFBS_RETURN_IF_ERROR(
        attributes.GetChoice("result", {"float32", "float16", "bfloat16"}, choice));
    result_ = DTypeFromName(attributes.Get<std::string>("result"));
    TFBS_RETURN_IF_ERROR(GetTiledPlan(attributes, plan_, tiles_));
    return ConfigureParts(attributes);
  }

  // "parts" has the widths of the results, of which the last "plain_parts" skip the activation.
  Status ConfigureParts(const Attributes& attributes) {
    widths_ = attributes.Get<std::vector<int64_t>>("parts");
    plain_parts_ = attributes.Get<int64_t>("plain_parts");
    const int64_t count = widths_.size();
    TFBS_RETURN_IF_ERROR(CheckRange("the number of parts", count, 0, ResultParts::kMost));
    TFBS_RETURN_IF_ERROR(CheckRange("plain_parts", plain_parts_, 0, count));
    int64_t left = plan_->outputs();
    bool fit = true;
    for (int64_t width : widths_) {
      fit = fit && width > 0 && width <= left && width % kTileSide == 0;
      left -= fit ? width : 0;
    }
    if (count == 0 || (fit && left == 0)) return {};
    return InvalidArgument("parts must be multiples of ", kTileSide, " that sum to the ",
                           plan_->outputs(), " outputs, got ", ToString(widths_));
  }

  Status InferOutputs(const Tensors& in, Tensors& out) const override {
    const Tensor &x = in[kX], &sizes = in[kGroupSizes];
    if (sizes && !widths_.empty()) return InvalidArgument("a grouped product has no parts");
    TFBS_RETURN_IF_ERROR(CheckDType("x", x, in[kXScales] ? DType::kInt8 : result_));
    TFBS_RETURN_IF_ERROR(CheckFeatures("x", x, plan_->inputs(), "the weights' inputs"));
    TFBS_RETURN_IF_ERROR(CheckGroupShapes(sizes, "x", x));
    if (in[kXScales] && !in[kScales]) return InvalidArgument("an int8 x needs int8 weights");
    const Shape rows(x.shape.begin(), x.shape.end() - 1);
    const Shape outputs = ForEachGroup(sizes, {plan_->outputs()});
    TFBS_RETURN_IF_ERROR(CheckLike("steps", in[kXScales], DType::kFloat32, rows));
    TFBS_RETURN_IF_ERROR(CheckLike("the packed weights", in[kTiles],
                                   in[kScales] ? DType::kInt8 : result_,
                                   ForEachGroup(sizes, {tiles_, kTileSide, kTileSide})));
    TFBS_RETURN_IF_ERROR(CheckLike("scales", in[kScales], DType::kFloat32, outputs));
    TFBS_RETURN_IF_ERROR(CheckParameter("bias", in[kBias], result_, outputs));
    out[0] = {result_, x.shape};
    out[0].shape.back() = plan_->outputs();
    for (size_t i = 0; i < widths_.size(); ++i) {
      out[i] = out[0];
      out[i].shape.back() = widths_[i];
    }
    return {};
  }

  Status CheckValues(const Tensors& in) const override {
    return CheckGroupSizes(in[kGroupSizes], in[kX].rows());
  }

  bool MayPad(const Tensors& in, int input, int axis) const override {
    return (input == kX || input == kXScales) && axis < in[kX].rank() - 1;
  }

  Problem Bind(const Tensors& in, const Tensors& out) const override {
    MatmulArgs args{{plan_.get(), Packing::kTiles, false, in[kTiles].in(), {}, in[kScales].in()},
                    activation_,
                    in[kX].rows(),
                    in[kX].in(),
                    in[kBias].in(),
                    out[0].out(),
                    {},
                    in[kXScales].in(),
                    Groups(in[kGroupSizes])};
    args.parts.count = widths_.size();
    int64_t first = 0;
    for (int64_t i = 0; i < args.parts.count; ++i) {
      const bool is_plain = i >= args.parts.count - plain_parts_;
      args.parts.list[i] = {out[i].out(), first, widths_[i],
                            is_plain ? Activation::kNone : activation_};
      first += widths_[i];
    }
    return args;
  }

  std::shared_ptr<const LayoutPlan> plan_;
  std::vector<int64_t> widths_;
  int64_t tiles_, plain_parts_;
  DType result_;
  Activation activation_;
};

// The weights are those of the matrix [taps * channels, outputs].
class PackedConv : public WindowOp {
 public:
  enum { kX, kTiles, kScales, kBias, kResidual, kGains, kSlopes };

 private:
  Status Configure(const Attributes& attributes) override {
    TFBS_RETURN_IF_ERROR(activation_.Configure(attributes));
    TFBS_RETURN_IF_ERROR(ConfigureWindow(attributes));
    TFBS_RETURN_IF_ERROR(GetTaps(attributes, taps_));
    TFBS_RETURN_IF_ERROR(GetTiledPlan(attributes, plan_, tiles_));
    const int64_t taps = Product(taps_, 0, rank());
    channels_ = plan_->inputs() / taps;
    if (channels_ * taps == plan_->inputs()) return {};
    return InvalidArgument("the weights' ", plan_->inputs(), " inputs must be a multiple of the ",
                           taps, " taps");
  }

  Status InferOutputs(const Tensors& in, Tensors& out) const override {
    const Tensor& x = in[kX];
    const int64_t outputs = plan_->outputs();
    TFBS_RETURN_IF_ERROR(CheckImages("x", x, channels_, "the weights' inputs"));
    TFBS_RETURN_IF_ERROR(CheckLike("the packed weights", in[kTiles],
                                   in[kScales] ? DType::kInt8 : x.dtype,
                                   {tiles_, kTileSide, kTileSide}));
    TFBS_RETURN_IF_ERROR(CheckLike("scales", in[kScales], DType::kFloat32, {outputs}));
    TFBS_RETURN_IF_ERROR(CheckParameter("bias", in[kBias], x.dtype, {outputs}));
    TFBS_RETURN_IF_ERROR(CheckLike("gains", in[kGains], x.dtype, {x.shape[0], channels_}));
    TFBS_RETURN_IF_ERROR(activation_.CheckSlopes("slopes", in[kSlopes], outputs));
    TFBS_RETURN_IF_ERROR(InferResult(x, taps_, outputs, out[0]));
    return CheckLike("residual", in[kResidual], x.dtype, out[0].shape);
  }

  bool MayPad(const Tensors&, int input, int axis) const override {
    return (input == kX || input == kResidual || input == kGains) && axis == 0;
  }

  Problem Bind(const Tensors& in, const Tensors& out) const override {
    const Weights weights{plan_.get(), Packing::kTiles, false, in[kTiles].in(),
                          {},          in[kScales].in()};
    return PackedConvArgs{{weights,
                           activation_.without_slopes(),
                           out[0].rows(),
                           in[kX].in(),
                           in[kBias].in(),
                           out[0].out(),
                           {}},
                          Geometry(in[kX], taps_),
                          channels_,
                          in[kResidual].in(),
                          in[kGains].in(),
                          in[kSlopes].in()};
  }

  std::shared_ptr<const LayoutPlan> plan_;
  Shape taps_;
  int64_t tiles_, channels_;
  ConvActivation activation_;
};

class GroupedMatmul : public Op {
  enum { kX, kWeights, kGroupSizes, kBias };
  enum { kY, kPreactivation };

  Status Configure(const Attributes& attributes) override {
    transpose_ = attributes.Get<bool>("transpose");
    keep_preactivation_ = attributes.Get<bool>("keep_preactivation");
    TFBS_RETURN_IF_ERROR(attributes.GetActivation(activation_));
    return GetMatrixPlan(attributes, plan_);
  }

  Status InferOutputs(const Tensors& in, Tensors& out) const override {
    const BlockLines& lines = plan_->lines(transpose_);
    const Tensor &x = in[kX], &sizes = in[kGroupSizes];
    TFBS_RETURN_IF_ERROR(CheckFloat("x", x));
    TFBS_RETURN_IF_ERROR(CheckGroupShapes(sizes, "x", x));
    TFBS_RETURN_IF_ERROR(CheckFeatures("x", x, lines.inputs, "the weights' inputs"));
    TFBS_RETURN_IF_ERROR(CheckLike("weights", in[kWeights], x.dtype,
                                   ForEachGroup(sizes, {plan_->inputs(), plan_->outputs()})));
    TFBS_RETURN_IF_ERROR(
        CheckParameter("bias", in[kBias], x.dtype, ForEachGroup(sizes, {lines.outputs})));
    out[kY] = {x.dtype, {x.shape[0], lines.outputs}};
    if (keep_preactivation_) out[kPreactivation] = out[kY];
    return {};
  }

  Status CheckValues(const Tensors& in) const override {
    return CheckGroupSizes(in[kGroupSizes], in[kX].rows());
  }

  bool MayPad(const Tensors&, int input, int axis) const override {
    return input == kX && axis == 0;
  }

  Problem Bind(const Tensors& in, const Tensors& out) const override {
    return MatmulArgs{{plan_.get(), Packing::kBlocks, transpose_, in[kWeights].in()},
                      activation_,
                      in[kX].rows(),
                      in[kX].in(),
                      in[kBias].in(),
                      out[kY].out(),
                      out[kPreactivation].out(),
                      {},
                      Groups(in[kGroupSizes])};
  }

  std::shared_ptr<const LayoutPlan> plan_;
  bool transpose_, keep_preactivation_;
  Activation activation_;
};

class GroupedMatmulGrad : public Op {
  enum { kA, kB, kGroupSizes };

  Status Configure(const Attributes& attributes) override {
    return GetMatrixPlan(attributes, plan_);
  }

  Status InferOutputs(const Tensors& in, Tensors& out) const override {
    const Tensor& a = in[kA];
    TFBS_RETURN_IF_ERROR(CheckFloat("a", a));
    TFBS_RETURN_IF_ERROR(CheckGroupShapes(in[kGroupSizes], "a", a));
    TFBS_RETURN_IF_ERROR(CheckFeatures("a", a, plan_->inputs(), "the weights' inputs"));
    TFBS_RETURN_IF_ERROR(CheckLike("b", in[kB], a.dtype, {a.shape[0], plan_->outputs()}));
    out[0] = {a.dtype, ForEachGroup(in[kGroupSizes], {plan_->inputs(), plan_->outputs()})};
    return {};
  }

  Status CheckValues(const Tensors& in) const override {
    return CheckGroupSizes(in[kGroupSizes], in[kA].rows());
  }

  bool MayPad(const Tensors&, int input, int axis) const override {
    return input != kGroupSizes && axis == 0;
  }

  Problem Bind(const Tensors& in, const Tensors& out) const override {
    return SampledMatmulArgs{plan_.get(), in[kA].rows(), in[kA].in(),
                             in[kB].in(), out[0].out(),  Groups(in[kGroupSizes])};
  }

  std::shared_ptr<const LayoutPlan> plan_;
};

}  // namespace

OpSchema PackedMatmulSchema() {
  return {"PackedMatmul",
          "matmul",
          {{"x"},
           {"tiles"},
           {"scales", kOptional},
           {"bias", kOptional},
           {"steps", kOptional},
           {"group_sizes", kOptional}},
          {{"y"}, {"second", kOptional}, {"third", kOptional}},
          {{"layout", kPlan},
           {"activation", std::string("none")},
           {"result", std::string("float32")},
           {"parts", std::vector<int64_t>()},
           {"plain_parts", int64_t{0}}},
          MakeOp<PackedMatmul>};
}

OpSchema PackedConvSchema() {
  return {"PackedConv",
          "conv",
          {{"x"},
           {"tiles"},
           {"scales", kOptional},
           {"bias", kOptional},
           {"residual", kOptional},
           {"gains", kOptional},
           {"slopes", kOptional}},
          {{"y"}},
          WindowOp::WithDefaults(
              {{"layout", kPlan}, {"taps", Shape{}}, {"activation", std::string("none")}}),
          MakeOp<PackedConv>,
          // The GPU writes y before it reads the residual.
          {{PackedConv::kResidual, 0, /*only_on_cpu=*/true}}};
}

OpSchema GroupedMatmulSchema() {
  return {"GroupedMatmul",
          "grouped_matmul",
          {{"x"}, {"weights"}, {"group_sizes"}, {"bias", kOptional}},
          {{"y"}, {"preactivation", kOptional}},
          {{"layout", kPlan},
           {"transpose", false},
           {"activation", std::string("none")},
           {"keep_preactivation", false}},
          MakeOp<GroupedMatmul>};
}

OpSchema GroupedMatmulGradSchema() {
  return {"GroupedMatmulGrad", "grouped_matmul gradient", {{"a"}, {"b"}, {"group_sizes"}},
          {{"weights"}},       {{"layout", kPlan}},       MakeOp<GroupedMatmulGrad>};
}

}  // namespace tfbs
