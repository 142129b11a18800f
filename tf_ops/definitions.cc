// An op definition and a shape function for each schema.
#include <iomanip>

#include "tensorflow/core/framework/common_shape_fns.h"
#include "tensorflow/core/framework/op.h"
#include "tensorflow/core/framework/shape_inference.h"
#include "tf_ops/node.h"

namespace tfbs::tf_ops {
namespace {

using tf::shape_inference::DimensionHandle;
using tf::shape_inference::InferenceContext;

absl::Status InferShapes(const OpSchema& schema, InferenceContext* context) {
  const auto find = [context](const std::string& name) {
    const tf::AttrValue* value = nullptr;
    return context->GetAttr(name, &value).ok() ? value : nullptr;
  };
  Node node;
  TF_RETURN_IF_ERROR(node.Init(schema, find));
  Tensors inputs = node.blank_inputs(), outputs;
  UnknownSizes<DimensionHandle> unknown;
  for (int i = 0; i < context->num_inputs(); ++i) {
    const auto shape = context->input(i);
    if (!context->RankKnown(shape)) return tf::shape_inference::UnknownShape(context);
    for (int axis = 0; axis < context->Rank(shape); ++axis) {
      const DimensionHandle size = context->Dim(shape, axis);
      inputs[node.input_slots()[i]].shape.push_back(context->ValueKnown(size) ? context->Value(size)
                                                                              : unknown.Add(size));
    }
  }
  TF_RETURN_IF_ERROR(node.Infer(inputs, outputs));
  for (int i = 0; i < context->num_outputs(); ++i) {
    std::vector<DimensionHandle> sizes;
    for (int64_t size : outputs[node.output_slots()[i]].shape) {
      sizes.push_back(size < kUnknownSize ? unknown.Find(size) : context->MakeDim(size));
    }
    context->set_output(i, context->MakeShape(sizes));
  }
  return absl::OkStatus();
}

// An attribute's type and default, as OpDefBuilder reads them.
std::string Declare(bool value) { return Concat("bool = ", std::boolalpha, value); }
std::string Declare(int64_t value) { return Concat("int = ", value); }
std::string Declare(float value) { return Concat("float = ", std::setprecision(9), value); }
std::string Declare(const std::string& value) { return Concat("string = '", value, "'"); }
std::string Declare(const std::vector<int64_t>& values) {
  std::string items;
  for (int64_t value : values) items += Concat(items.empty() ? "" : ", ", value);
  return Concat("list(int) = [", items, "]");
}

absl::Status Define(const OpSchema& schema, bool eager, tf::OpRegistrationData* definition) {
  tf::OpDefBuilder builder(eager ? EagerName(schema) : OpName(schema));
  const auto declare_slot = [&](const OpSchema::Slot& slot) {
    builder.Attr(TypeAttribute(slot) + (slot.optional ? ": list(type) >= 0 = []" : ": type"));
    return Concat(slot.name, ": ", TypeAttribute(slot));
  };
  for (const OpSchema::Slot& slot : schema.inputs) builder.Input(declare_slot(slot));
  for (const OpSchema::Slot& slot : schema.outputs) builder.Output(declare_slot(slot));
  if (eager) {
    builder.Input("options: string");
    if (schema.plan_attribute()) builder.Input("plan: string");
    return builder.SetShapeFn(tf::shape_inference::UnknownShape).Finalize(definition);
  }
  for (const auto& [name, value] : schema.defaults) {
    builder.Attr(name + ": " + std::visit([](const auto& typed) { return Declare(typed); }, value));
  }
  builder.SetShapeFn([&schema](InferenceContext* context) { return InferShapes(schema, context); });
  return builder.Finalize(definition);
}

[[maybe_unused]] const bool kDefined = [] {
  for (const OpSchema& schema : OpSchemas()) {
    for (bool eager : {false, true}) {
      tf::OpRegistry::Global()->Register([&schema, eager](tf::OpRegistrationData* definition) {
        return Define(schema, eager, definition);
      });
    }
  }
  return true;
}();

}  // namespace
}  // namespace tfbs::tf_ops
