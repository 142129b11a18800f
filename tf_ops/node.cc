#include "tf_ops/node.h"

#include "tensorflow/core/framework/types.h"

namespace tfbs::tf_ops {
namespace {

DType FromTensorFlow(tf::DataType type) {
  if (type == tf::DT_FLOAT) return DType::kFloat32;
  if (type == tf::DT_HALF) return DType::kFloat16;
  return DTypeFromName(tf::DataTypeString(type));  // the other names are NumPy's
}

// A value of another type reads as zero or empty.
void Read(const tf::AttrValue& from, bool& to) { to = from.b(); }
void Read(const tf::AttrValue& from, int64_t& to) { to = from.i(); }
void Read(const tf::AttrValue& from, float& to) { to = from.f(); }
void Read(const tf::AttrValue& from, std::string& to) { to = from.s(); }
void Read(const tf::AttrValue& from, std::vector<int64_t>& to) {
  to.assign(from.list().i().begin(), from.list().i().end());
}

}  // namespace

absl::Status ToTensorFlow(const Status& status) {
  switch (status.code()) {
    case Status::Code::kOk:
      return absl::OkStatus();
    case Status::Code::kInvalidArgument:
      return absl::InvalidArgumentError(status.message());
    case Status::Code::kUnimplemented:
      return absl::UnimplementedError(status.message());
    case Status::Code::kResourceExhausted:
      return absl::ResourceExhaustedError(status.message());
    default:
      return absl::InternalError(status.message());
  }
}

Status Node::Side::Read(const std::vector<OpSchema::Slot>& schema, const FindAttribute& find) {
  blanks.resize(schema.size());
  for (size_t i = 0; i < schema.size(); ++i) {
    const OpSchema::Slot& slot = schema[i];
    const tf::AttrValue* value = find(TypeAttribute(slot));
    const int count = !value ? 0 : slot.optional ? value->list().type_size() : 1;
    if (count == 0) continue;
    if (count > 1) return InvalidArgument(slot.name, " must be at most one tensor, got ", count);
    const tf::DataType type = slot.optional ? value->list().type(0) : value->type();
    blanks[i].dtype = FromTensorFlow(type);
    if (!blanks[i]) {
      return InvalidArgument(slot.name, " must have a dtype of the native kernels, such as ",
                             "float32, float16 or bfloat16, got ",
                             type == tf::DT_DOUBLE ? "float64" : tf::DataTypeString(type));
    }
    slots.push_back(i);
  }
  return {};
}

absl::Status Node::Read(const OpSchema& schema, const FindAttribute& find) {
  schema_ = &schema;
  Status status = inputs_.Read(schema.inputs, find);
  if (status.ok()) status = outputs_.Read(schema.outputs, find);
  return status.ok() ? absl::OkStatus() : ToTensorFlow(status.In(schema.label));
}

absl::Status Node::Create(const FindAttribute& find, EncodedPlan plan) {
  AttributeMap attributes = schema_->defaults;
  for (auto& [name, value] : attributes) {
    const tf::AttrValue* given = find(name);
    if (given) std::visit([given](auto& typed) { tf_ops::Read(*given, typed); }, value);
  }
  std::unique_ptr<Op> op;
  const Status status = Op::Create(*schema_, std::move(attributes), op, plan);
  op_ = std::move(op);
  return ToTensorFlow(status);
}

absl::Status Node::SetAttributes(std::string_view options, EncodedPlan plan) {
  tf::NameAttrList list;
  if (!list.ParseFromArray(options.data(), options.size())) {
    return absl::InvalidArgumentError("options must be a serialized NameAttrList");
  }
  const auto find = [&](const std::string& name) {
    const auto found = list.attr().find(name);
    return found == list.attr().end() ? nullptr : &found->second;
  };
  return Create(find, plan);
}

absl::Status Node::Init(const OpSchema& schema, const FindAttribute& find) {
  const absl::Status status = Read(schema, find);
  return status.ok() ? Create(find, {}) : status;
}

absl::Status Node::Init(const tf::NodeDef& definition) {
  const auto find = [&](const std::string& name) { return tf::AttrSlice(definition).Find(name); };
  for (const OpSchema& schema : OpSchemas()) {
    if (definition.op() == OpName(schema)) return Init(schema, find);
    if (definition.op() == EagerName(schema)) return Read(schema, find);
  }
  return ToTensorFlow(InvalidArgument("there is no op named ", definition.op()));
}

absl::Status Node::Infer(const Tensors& inputs, Tensors& outputs) const {
  const Status status = op_->Infer(inputs, outputs);
  if (!status.ok()) return ToTensorFlow(status);
  for (size_t i = 0; i < outputs.size(); ++i) {
    if (outputs[i].dtype == outputs_.blanks[i].dtype) continue;
    const OpSchema& schema = op_->schema();
    return ToTensorFlow(InvalidArgument(TypeAttribute(schema.outputs[i]), " must be ",
                                        outputs[i].dtype, " for these inputs, got ",
                                        outputs_.blanks[i].dtype)
                            .In(schema.label));
  }
  return absl::OkStatus();
}

}  // namespace tfbs::tf_ops
