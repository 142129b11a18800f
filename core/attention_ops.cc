// The attention op and its gradient: their checks, their output shapes and their kernel arguments.
#include <algorithm>
#include <cmath>

#include "core/mask_plan.h"
#include "core/schemas.h"

namespace tfbs {
namespace {

constexpr int64_t kMaxHeads = 1 << 20;

// Checks that a size lies in a range, unless it is not known yet.
Status CheckSize(const char* what, int64_t size, int64_t low, int64_t high) {
  return size < 0 ? Status() : CheckRange(what, size, low, high);
}

bool Broadcasts(int64_t from, int64_t to) { return from == 1 || Compatible(from, to); }

class AttentionBase : public Op {
 protected:
  enum { kQuery, kKey, kValue, kKeyMask, kSegmentIds, kQueryOffset, kBias, kSeed, kShared };

  // `keep` is the index of the input "keep". It differs between the two ops, because saved models
  // require that a new input is added after the existing ones.
  explicit AttentionBase(int keep) : keep_(keep) {}

  Status Configure(const Attributes& attributes) override {
    scale_ = attributes.Get<float>("scale");
    scale_by_size_ = attributes.Get<bool>("scale_by_size");
    if (!std::isfinite(scale_)) return InvalidArgument("scale must be finite, got ", scale_);
    soft_cap_ = attributes.Get<float>("soft_cap");
    if (soft_cap_ != 0 && !(soft_cap_ >= 1e-30f && soft_cap_ <= 1e30f)) {
      return InvalidArgument("soft_cap must be from 1e-30 to 1e30, got ", soft_cap_);
    }
    TFBS_RETURN_IF_ERROR(attributes.GetDropout(dropout_));
    return GetPlan(attributes.plan(), mask_);
  }

  // Checks the shared inputs, and gives the forward op's outputs.
  Status Check(const Tensors& in, Tensor& output, Tensor& logsumexp) const {
    TFBS_RETURN_IF_ERROR(CheckFloat("query", in[kQuery]));
    for (int slot : {kQuery, kKey, kValue}) {
      if (in[slot].rank() == 4) continue;
      return InvalidArgument(schema().inputs[slot].name,
                             " must be [batch, length, heads, size], got shape ",
                             ToString(in[slot].shape));
    }
    const DType dtype = in[kQuery].dtype;
    const Shape &q = in[kQuery].shape, &k = in[kKey].shape, &v = in[kValue].shape;
    TFBS_RETURN_IF_ERROR(CheckLike("key", in[kKey], dtype, {q[0], k[1], k[2], q[3]}));
    TFBS_RETURN_IF_ERROR(CheckLike("value", in[kValue], dtype, {q[0], k[1], k[2], v[3]}));
    TFBS_RETURN_IF_ERROR(CheckSize("the head size of query", q[3], 1, kMaxHeadSize));
    TFBS_RETURN_IF_ERROR(CheckSize("the head size of value", v[3], 0, kMaxHeadSize));
    TFBS_RETURN_IF_ERROR(CheckSize("the number of heads of query", q[2], 1, kMaxHeads));
    TFBS_RETURN_IF_ERROR(CheckSize("the number of heads of key", k[2], 1, kMaxHeads));
    TFBS_RETURN_IF_ERROR(CheckSize("the length of query", q[1], 0, MaskPlan::kMaxLength));
    TFBS_RETURN_IF_ERROR(CheckSize("the length of key", k[1], 0, MaskPlan::kMaxLength));
    if (q[2] > 0 && k[2] > 0 && q[2] % k[2] != 0) {
      return InvalidArgument("the heads of key must divide the ", q[2], " heads of query, got ",
                             k[2]);
    }
    TFBS_RETURN_IF_ERROR(mask_->Check(q[2], q[1], k[1]));
    TFBS_RETURN_IF_ERROR(CheckLike("key_mask", in[kKeyMask], DType::kBool, {q[0], k[1]}));
    TFBS_RETURN_IF_ERROR(CheckLike("segment_ids", in[kSegmentIds], DType::kInt64, {q[0], k[1]}));
    TFBS_RETURN_IF_ERROR(CheckLike("query_offset", in[kQueryOffset], DType::kInt64,
                                   in[kQueryOffset].rank() ? Shape{q[0]} : Shape{}));
    TFBS_RETURN_IF_ERROR(CheckKeep(in[keep_], {q[0], q[2], q[1], k[1]}));
    TFBS_RETURN_IF_ERROR(CheckSeed(dropout_, in[kSeed]));
    const Shape scores{q[0], q[2], q[1], k[1]}, &bias = in[kBias].shape;
    if (in[kBias] &&
        (bias.size() > 4 || !std::equal(bias.rbegin(), bias.rend(), scores.rbegin(), Broadcasts))) {
      return InvalidArgument("bias must broadcast to [batch, heads, query length, key length], ",
                             ToString(scores), ", got shape ", ToString(bias));
    }
    output = {dtype, {q[0], q[1], q[2], v[3]}};
    logsumexp = {DType::kFloat32, {q[0], q[2], q[1], 2}};
    return CheckParameter("bias", in[kBias], dtype, bias);
  }

  Status CheckValues(const Tensors& in) const override {
    const int64_t* offsets = in[kQueryOffset].in().as<const int64_t>();
    for (int64_t i = 0; in[kQueryOffset] && i < in[kQueryOffset].size(); ++i) {
      TFBS_RETURN_IF_ERROR(mask_->CheckOffset(offsets[i], in[kQuery].shape[1]));
    }
    return {};
  }

  // Padded examples and queries have zero gradients, and the padding of key_mask hides padded keys.
  // A padded length would change what dropout and random blocks draw.
  bool MayPad(const Tensors& in, int input, int axis) const override {
    if (input == kSeed) return false;
    const int batch_axis = input == keep_ ? 1 : 0;  // the first axis of "keep" counts its terms
    const bool has_batch_axis = input != kBias || in[kBias].rank() == 4;
    if (has_batch_axis && axis == batch_axis) return true;
    if (!in[kKeyMask] || dropout_.threshold > 0 || mask_->draws_by_length()) return false;
    if (input == kBias || input == keep_) return axis >= in[input].rank() - 2;
    const std::string_view name = schema().inputs[input].name;
    const int length_axis = name == "logsumexp" || name == "dlogsumexp" ? 2 : 1;
    return axis == length_axis;
  }

  AttentionInputs Inputs(const Tensors& in) const {
    const Shape &q = in[kQuery].shape, &k = in[kKey].shape;
    AttentionInputs inputs{};
    inputs.mask = mask_.get();
    inputs.batch = q[0], inputs.query_length = q[1], inputs.heads = q[2], inputs.key_size = q[3];
    inputs.key_length = k[1], inputs.key_heads = k[2], inputs.value_size = in[kValue].shape[3];
    inputs.scale = scale_by_size_ ? scale_ / std::sqrt(static_cast<double>(q[3])) : scale_;
    inputs.query = in[kQuery].in(), inputs.key = in[kKey].in(), inputs.value = in[kValue].in();
    inputs.key_mask = in[kKeyMask].in(), inputs.segment_ids = in[kSegmentIds].in();
    inputs.query_offset = in[kQueryOffset].in(), inputs.bias = in[kBias].in();
    inputs.counts_padding = in[kKeyMask] && mask_->counts_padding();
    const Tensor& bias = in[kBias];
    for (int axis = 0; axis < bias.rank(); ++axis) {
      inputs.bias_strides[4 - bias.rank() + axis] =
          bias.shape[axis] == 1 ? 0 : Product(bias.shape, axis + 1, bias.rank());
    }
    inputs.soft_cap = soft_cap_;
    inputs.offset_by_example = in[kQueryOffset].rank() > 0;
    if (const Tensor& keep = in[keep_]) {
      const Shape& sizes = keep.shape;
      inputs.dynamic = {keep.in(),
                        mask_->dynamic_block(),
                        sizes[0],
                        sizes[1],
                        sizes[2],
                        static_cast<int32_t>(sizes[3]),
                        static_cast<int32_t>(sizes[4]),
                        inputs.query_length,
                        inputs.key_length,
                        nullptr,
                        nullptr};
    }
    inputs.dropout = dropout_;
    if (dropout_.threshold > 0) inputs.dropout.seed = in[kSeed].in();
    return inputs;
  }

 private:
  // Checks the tensors of the mask's Dynamic terms. `blocks` arrives as the shape of the scores,
  // and its last two sizes are then turned into numbers of blocks.
  Status CheckKeep(const Tensor& keep, Shape blocks) const {
    if (static_cast<bool>(keep) != (mask_->dynamic_terms() > 0)) {
      return InvalidArgument("keep must be given exactly when the mask has a Dynamic term");
    }
    TFBS_RETURN_IF_ERROR(
        CheckLike("keep", keep, DType::kBool, {mask_->dynamic_terms(), -1, -1, -1, -1}));
    for (int axis : {2, 3}) {
      blocks[axis] = blocks[axis] < 0 ? -1 : CeilDiv(blocks[axis], mask_->dynamic_block());
    }
    if (!keep || std::equal(keep.shape.begin() + 1, keep.shape.end(), blocks.begin(), Broadcasts)) {
      return {};
    }
    return InvalidArgument(
        "a tensor mask must broadcast to [batch, heads, query blocks, key blocks], ",
        ToString(blocks), " for blocks of ", mask_->dynamic_block(), ", got shape ",
        ToString({keep.shape.begin() + 1, keep.shape.end()}));
  }

  const int keep_;
  std::shared_ptr<const MaskPlan> mask_;
  float scale_, soft_cap_;
  bool scale_by_size_;
  Dropout dropout_;
};

class Attention : public AttentionBase {
 public:
  Attention() : AttentionBase(kShared) {}

 private:
  Status InferOutputs(const Tensors& in, Tensors& out) const override {
    return Check(in, out[0], out[1]);
  }

  Problem Bind(const Tensors& in, const Tensors& out) const override {
    return AttentionArgs{Inputs(in), out[0].out(), out[1].out()};
  }
};

class AttentionGrad : public AttentionBase {
 public:
  AttentionGrad() : AttentionBase(kKeep) {}

 private:
  enum { kDoutput = kShared, kOutput, kLogsumexp, kKeep, kDlogsumexp };

  Status Configure(const Attributes& attributes) override {
    bias_grad_ = attributes.Get<bool>("bias_grad");
    return AttentionBase::Configure(attributes);
  }

  Status InferOutputs(const Tensors& in, Tensors& out) const override {
    Tensor output, logsumexp;
    TFBS_RETURN_IF_ERROR(Check(in, output, logsumexp));
    TFBS_RETURN_IF_ERROR(CheckLike("doutput", in[kDoutput], output.dtype, output.shape));
    TFBS_RETURN_IF_ERROR(CheckLike("output", in[kOutput], output.dtype, output.shape));
    const Shape rows(logsumexp.shape.begin(), logsumexp.shape.end() - 1);
    TFBS_RETURN_IF_ERROR(CheckLike("dlogsumexp", in[kDlogsumexp], DType::kFloat32, rows));
    out = {Like(in[kQuery]), Like(in[kKey]), Like(in[kValue]),
           bias_grad_ ? Like(in[kBias]) : Tensor{}};
    return CheckLike("logsumexp", in[kLogsumexp], logsumexp.dtype, logsumexp.shape);
  }

  Problem Bind(const Tensors& in, const Tensors& out) const override {
    return AttentionGradArgs{Inputs(in),          in[kDoutput].in(), in[kOutput].in(),
                             in[kLogsumexp].in(), out[0].out(),      out[1].out(),
                             out[2].out(),        out[3].out(),      in[kBias].size(),
                             in[kDlogsumexp].in()};
  }

  bool bias_grad_;
};

// "scale_by_size" divides the scale by the square root of the head size.
OpSchema SharedSchema(const char* name, const char* label, std::unique_ptr<Op> (*make)()) {
  return {name,
          label,
          {{"query"},
           {"key"},
           {"value"},
           {"key_mask", kOptional},
           {"segment_ids", kOptional},
           {"query_offset", kOptional},
           {"bias", kOptional},
           {"seed", kOptional}},
          {},
          {{"mask", kPlan},
           {"scale", 1.0f},
           {"scale_by_size", true},
           {"dropout", 0.0f},
           {"soft_cap", 0.0f}},
          make};
}

}  // namespace

OpSchema AttentionSchema() {
  OpSchema schema = SharedSchema("Attention", "attention", MakeOp<Attention>);
  schema.inputs.push_back({"keep", kOptional});
  schema.outputs = {{"output"}, {"logsumexp"}};
  return schema;
}

OpSchema AttentionGradSchema() {
  OpSchema schema = SharedSchema("AttentionGrad", "attention gradient", MakeOp<AttentionGrad>);
  schema.inputs.insert(
      schema.inputs.end(),
      {{"doutput"}, {"output"}, {"logsumexp"}, {"keep", kOptional}, {"dlogsumexp", kOptional}});
  schema.outputs = {{"dquery"}, {"dkey"}, {"dvalue"}, {"dbias", kOptional}};
  schema.defaults["bias_grad"] = true;
  return schema;
}

}  // namespace tfbs
