// What all ops share: reading attributes, the list of schemas, and the checks round each op's own.
#include "core/op.h"

#include <algorithm>
#include <cmath>

#include "core/schemas.h"

namespace tfbs {
namespace {

// Keeps every byte offset, and every product of a size and a small factor, inside int64.
constexpr double kMaxElements = 1e15;

// Sizes of zero count as 1 here, because an empty input may still ask for a result of any size.
Status CheckSize(const char* name, const Tensor& tensor) {
  double elements = 1;
  for (int64_t size : tensor.shape) elements *= std::max<int64_t>(size, 1);
  if (elements <= kMaxElements) return {};
  return InvalidArgument(name, " is too large: shape ", ToString(tensor.shape));
}

}  // namespace

Status Attributes::FindChoice(std::string_view name, std::initializer_list<const char*> choices,
                              int& index) const {
  const std::string& value = Get<std::string>(name);
  index = std::find(choices.begin(), choices.end(), value) - choices.begin();
  if (index < static_cast<int>(choices.size())) return {};
  std::string expected;
  for (const char* choice : choices)
    expected += Concat(expected.empty() ? "'" : ", '", choice, "'");
  std::string shown = value.substr(0, 40);
  // Python cannot read an error that is not UTF-8.
  std::replace_if(shown.begin(), shown.end(), [](uint8_t c) { return c < 32 || c > 126; }, '?');
  return InvalidArgument(name, " must be one of ", expected, ", got '", shown, "'");
}

Status Attributes::GetActivation(Activation& activation, std::string_view name) const {
  return GetChoice(name, {"none", "relu", "gelu", "silu", "gelu_tanh", "relu6", "hard_swish"},
                   activation);
}

Status Attributes::GetEpsilon(float& epsilon) const {
  epsilon = Get<float>("epsilon");
  if (epsilon >= 0 && std::isfinite(epsilon)) return {};
  return InvalidArgument("epsilon must be finite and not negative, got ", epsilon);
}

Status Attributes::GetDropout(Dropout& dropout) const {
  const float rate = Get<float>("dropout");
  if (!(rate >= 0 && rate < 1)) return InvalidArgument("dropout must be in [0, 1), got ", rate);
  dropout.threshold = static_cast<uint32_t>(std::ceil(std::ldexp(rate, 32)));
  dropout.scale = 1 / (1 - rate);
  return {};
}

Status CheckSeed(const Dropout& dropout, const Tensor& seed) {
  if (dropout.threshold > 0 && !seed) return InvalidArgument("dropout needs a seed, got none");
  return CheckLike("seed", seed, DType::kInt64, {2});
}

const std::vector<OpSchema>& OpSchemas() {
  static const auto* schemas = new std::vector<OpSchema>{
      MatmulSchema(),
      SampledMatmulSchema(),
      EpilogueGradSchema(),
      L2NormalizeSchema(),
      L2NormalizeGradSchema(),
      NormSchema(),
      NormGradSchema(),
      ConvSchema(),
      ConvFilterGradSchema(),
      AttentionSchema(),
      AttentionGradSchema(),
      PackedMatmulSchema(),
      GroupedMatmulSchema(),
      GroupedMatmulGradSchema(),
      PackedConvSchema(),
      DepthwiseConvSchema(),
      ExpandedDepthwiseConvSchema(),
      PoolSchema(),
      ConcatSchema(),
      GroupNormSchema(),
      RecurrenceSchema(),
      ElementwiseSchema(),
  };
  return *schemas;
}

const char* OpSchema::plan_attribute() const {
  for (const auto& [name, value] : defaults) {
    if (value == kPlan) return name.c_str();
  }
  return nullptr;
}

const OpSchema* FindOpSchema(std::string_view name) {
  for (const OpSchema& schema : OpSchemas()) {
    if (name == schema.name) return &schema;
  }
  return nullptr;
}

Status Op::Create(const OpSchema& schema, AttributeMap attributes, std::unique_ptr<Op>& op,
                  EncodedPlan plan) {
  for (const auto& [name, value] : attributes) {
    const auto known = schema.defaults.find(name);
    if (known == schema.defaults.end() || known->second.index() != value.index()) {
      return InvalidArgument("attribute ", name, " is unknown or has the wrong type")
          .In(schema.label);
    }
  }
  attributes.insert(schema.defaults.begin(), schema.defaults.end());
  op = schema.make();
  op->schema_ = &schema;
  const char* name = schema.plan_attribute();
  if (name && plan.digest.empty()) plan.bytes = std::get<std::string>(attributes[name]);
  return op->Configure(Attributes(attributes, plan)).In(schema.label);
}

Status Op::Infer(const Tensors& inputs, Tensors& outputs) const {
  const auto infer = [&]() -> Status {
    if (inputs.size() != schema_->inputs.size()) {
      return InvalidArgument("expected ", schema_->inputs.size(), " inputs, got ", inputs.size());
    }
    for (size_t i = 0; i < inputs.size(); ++i) {
      const OpSchema::Slot& slot = schema_->inputs[i];
      if (!inputs[i] && !slot.optional) return InvalidArgument(slot.name, " is required");
      TFBS_RETURN_IF_ERROR(CheckSize(slot.name, inputs[i]));
    }
    outputs.assign(schema_->outputs.size(), {});
    TFBS_RETURN_IF_ERROR(InferOutputs(inputs, outputs));
    for (size_t i = 0; i < outputs.size(); ++i) {
      TFBS_RETURN_IF_ERROR(CheckSize(schema_->outputs[i].name, outputs[i]));
    }
    return {};
  };
  const Status status = infer();
  return status.ok() ? status : status.In(schema_->label);
}

}  // namespace tfbs
